image:
  # Released charts name the released image. From a checkout, name the one that you built.
  repository: localhost/vramshare
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # For example [{name: my-registry}].
  pullSecrets: []

# How a card is chosen: fragmentation, pack or spread.
policy: fragmentation
# The scheduler for sharing pods that name none, the default one or a legacy one.
schedulerName: default-scheduler
# Further names of schedulers that no longer exist.
legacySchedulerNames: []
# What 1 of aliyun.com/gpu-mem means: GiB or MiB.
aliyunUnit: GiB
# The largest card that you may add outside autoscaling.pools, such as 80Gi. Requests up to that size wait and are not refused.
largestCard: ""
# Memory kept back on every card for processes outside any share, such as 256Mi. At most 32Gi.
headroom: "0"
# Refuse sharing pods in namespaces that lack the label vramshare.io/enabled=true.
requireOptIn: true
# Let whoever may read a namespace run `top`, `explain` and `status` for it.
tenantUsage: true

migration:
  # Let such pods through, and have the agents book them where a card has room.
  enabled: false

# Also read requests written for these projects. Leave them off while the project itself is installed.
spellings:
  hami: false
  kai: false
  # nvidia.com/gpu and nvidia.com/mig-… get whole cards and slices of ours, in the namespaces that have opted in.
  nvidia: false

autoscaling:
  # The pools of GPU nodes, in the order in which they are grown. docs/capacity.md has a recipe for each autoscaler.
  # - name: t4
  #   nodeSelector: {gpu-pool: t4}
  #   model: Tesla T4
  #   cardMemory: 14Gi    # what one card can hand out
  #   cards: 4            # these three are of the largest node, less what DaemonSets take
  #   cpu: 46
  #   memory: 170Gi
  #   resources: {}       # others that pods request, such as {ephemeral-storage: 80Gi}
  #   labels: {}          # other labels of its nodes that pods select
  #   fixed: false        # true: no autoscaler grows it
  pools: []
  # Empty thinly used nodes, by evicting pods whose replacements have room on other nodes.
  consolidate: false
  # For how long a node's pods must have run before that.
  consolidateAfter: 5m

enforcement:
  # Each container sees its share as the card's size, and is refused more, on every node that has proved the cap.
  # A namespace's label vramshare.io/memory-cap overrides it: true, false or required.
  memoryCap: true
  # Also have NVIDIA's toolkit set the driver's own limit, from driver 615. Where the toolkit cannot, no capped container
  # starts, so check each kind of node with `kubectl vramshare doctor --run-pod --node NODE`.
  driverLimit: false
  # Pods get the shares of their cards' time that they ask for, on every node that has proved that a limit holds.
  computeShares: true
  # What happens to a pod that uses a card beyond a booking. A namespace's label vramshare.io/enforcement overrides it.
  # protect: it is evicted once that cuts into memory that another pod has booked.
  # evict: it is also evicted after gracePeriod. warn: it is only named.
  policy: protect
  # For how long such use may go unnamed while it harms nobody.
  gracePeriod: 60s

queue:
  # Evict pods of lower priority for a pod that waits.
  preemption: true
  # How long a pod waits before it claims cards, which then drain for it. 0: never.
  claimAfter: 5m
# Which pods are evicted from a card that has failed. replaceable: those that a controller starts again elsewhere.
# true: bare pods and DaemonSets' too. false: none.
evictFromFailedCards: replaceable

# How a container gets its card: env, jit-cdi, volume-mounts, cdi, cdi-annotations or device-nodes.
handover: env
# cdi and cdi-annotations: the kind in the node's CDI spec, which must name the cards by UUID.
cdiKind: nvidia.com/gpu
# Also name the device files to the kubelet. Below NVIDIA's toolkit 1.18, a reload of systemd otherwise takes the cards
# from running pods.
passDeviceSpecs: false
# The host's folders.
deviceNodes:
  # device-nodes: mounted at /usr/local/nvidia.
  driverDir: ""
  # device-nodes and passDeviceSpecs: where nvidiactl is.
  devDir: /dev
# For sharing pods and the agent, where nvidia is not the default runtime.
runtimeClassName: ""
# Added to every sharing pod, for the taints of GPU nodes.
sharingTolerations: []

tls:
  # auto: cert-manager where it is installed, otherwise self-issued.
  mode: auto
  # The certificate is renewed after two thirds of this.
  lifetime: 8760h
  # cert-manager: your own issuer, such as {kind: ClusterIssuer, name: company-ca}. It must fill in ca.crt.
  issuerRef: {}

log:
  # text or json.
  format: text
  # error, warn, info, debug or trace, and then any MODULE=LEVEL, with commas between.
  level: info

webhook:
  replicas: 2
  # For clusters whose API server cannot reach pod addresses. Both ports must then be free on the nodes.
  hostNetwork: false
  port: 8443
  httpPort: 8080
  # How long a stopping replica keeps serving while the API server learns that it is going.
  drainSeconds: 5
  priorityClassName: system-cluster-critical
  # No memory limit: its caches grow with the cluster.
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  # On the MutatingWebhookConfiguration.
  configurationAnnotations: {}

agent:
  # A host folder that holds libnvidia-ml.so.1. Empty: the nvidia runtime supplies the library.
  driverRoot: ""
  # Needed where no runtime gives an unprivileged container the cards' device files.
  privileged: false
  # Give the agent the right to see MIG slices. That makes it privileged.
  mig: false
  # How long a card must stay quiet after a fatal Xid before it takes pods again.
  recoveryPeriod: 5m
  # The Xids that withdraw no card. A program causes these, as with a bad address.
  ignoredXids: [13, 31, 43, 45, 68, 109]
  devicePluginDir: /var/lib/kubelet/device-plugins
  podResourcesDir: /var/lib/kubelet/pod-resources
  # The agent's record of the pods that it started, and the files that enforce shares, which fail where it is mounted noexec.
  stateDir: /var/lib/vramshare
  hostNetwork: false
  httpPort: 8080
  # Confine each agent to its own node's ledger and to our annotations on that node's pods, on Kubernetes 1.30 and later.
  confine: true
  # How many agents an upgrade replaces at once.
  maxUnavailable: 10%
  priorityClassName: system-node-critical
  resources:
    requests:
      cpu: 20m
      memory: 64Mi
  nodeSelector:
    kubernetes.io/os: linux
  # It runs only on labelled nodes, so it tolerates whatever taints those have.
  tolerations:
    - operator: Exists
  podLabels: {}
  podAnnotations: {}

# GKE admits pods of the system priority classes only under a quota that names them.
criticalPodQuota: false
# Grant the agent the SCC `privileged`, and let OpenShift choose the webhook's user.
openShift: false

# Admit only the API server and scrapers to vramshare's pods, and let those reach only the API server's ports and DNS.
networkPolicy:
  enabled: false
  # Both are lists of NetworkPolicy peers, such as {ipBlock: {cidr: 10.0.0.0/28}}. Empty: any address.
  apiServer: []
  scrapers: []
  apiServerPorts: [443, 6443]

billing:
  # What one card of each model costs for an hour, in any currency, such as {T4: 0.35, A100: 3.20}.
  prices: {}
  # The pod labels that divide the bill, beside the namespace and the model, such as [user, cost-centre].
  podLabels: []
  # How many combinations of those one node tells apart. Further ones get the value "(other)".
  maxAccounts: 200

# For the Prometheus Operator. Either monitor covers both programs.
monitoring:
  serviceMonitor:
    enabled: false
  podMonitor:
    enabled: false
  interval: 30s
  # Labels that your Prometheus selects monitors and rules by.
  labels: {}
  # The alert rules, as a PrometheusRule.
  rules:
    enabled: false
    # Where the folder docs can be read, for each alert's link to its remedy. Released charts name their own.
    docsUrl: ""
  # The Grafana dashboard, as a ConfigMap with the labels that Grafana's sidecar looks for.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
