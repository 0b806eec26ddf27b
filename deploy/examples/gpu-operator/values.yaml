# Values for the chart of NVIDIA's GPU Operator 26.7. vramshare's own chart then takes deploy/platforms/gpu-operator.yaml.
# To turn the plugin off by a node label instead would break the Operator's validator.
devicePlugin: {enabled: false}
# The NRI plugin removes the runtime class nvidia.
cdi: {nriPluginEnabled: false}
# The Operator does not see our pods as GPU pods, so its automatic upgrade would never drain them.
driver:
  upgradePolicy: {autoUpgrade: false}
  manager:
    env: [{name: ENABLE_AUTO_DRAIN, value: "true"}]
# A pool's nodes have our taint. Helm replaces a list, so these two repeat the Operator's own entries.
daemonsets:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: vramshare.io/pool, operator: Exists, effect: NoSchedule}
node-feature-discovery:
  worker:
    tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Equal, value: "", effect: NoSchedule}
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      - {key: vramshare.io/pool, operator: Exists, effect: NoSchedule}
