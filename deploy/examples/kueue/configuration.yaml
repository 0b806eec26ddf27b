# Merge this into Kueue's own configuration, in the ConfigMap kueue-manager-config.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
resources:
  # It only has the kubelet call the agent. The prefix vramshare.io/ would turn the quotas off.
  excludeResourcePrefixes: [vramshare.io/share]
  # Kueue never admits a Job that asks for a resource which its queue does not cover. These hold for the whole cluster.
  transformations:
    # Write 1Mi if the chart has aliyunUnit=MiB.
    - {input: aliyun.com/gpu-mem, strategy: Replace, outputs: {vramshare.io/gpu-mem: 1Gi}}
    # For spellings.nvidia: the size of your cards, and an entry for each of your MIG profiles.
    - {input: nvidia.com/gpu, strategy: Replace, outputs: {vramshare.io/gpu-mem: 16Gi}}
    - {input: nvidia.com/mig-1g.5gb, strategy: Replace, outputs: {vramshare.io/gpu-mem: 5Gi}}
# A quota is a sum, so Kueue can admit a Job whose pods fit on no one card. This makes it give the quota back.
waitForPodsReady:
  timeout: 15m
