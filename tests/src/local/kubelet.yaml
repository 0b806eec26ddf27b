apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
tlsCertFile: /etc/kubernetes/kubelet.crt
tlsPrivateKeyFile: /etc/kubernetes/kubelet.key
authentication:
  x509: { clientCAFile: /etc/kubernetes/ca.crt }

# Leave the host's cgroups, firewall, swap and disks alone.
featureGates: { KubeletInUserNamespace: true }
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: { memory.available: "0%" }
imageGCHighThresholdPercent: 100
oomScoreAdj: 0
resolvConf: ""
# Nothing answers there, but with no address the kubelet warns about every pod.
clusterDNS: [10.96.0.10]
volumePluginDir: /var/lib/kubelet/volume-plugins

# Quicker than the defaults, so that tests wait less for a plugin's devices and for changed Secrets.
nodeStatusUpdateFrequency: 2s
nodeStatusReportFrequency: 5m
syncFrequency: 15s
kubeAPIQPS: 500
kubeAPIBurst: 1000
