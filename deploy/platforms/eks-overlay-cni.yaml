# Add to an EKS file when the CNI (Calico, Cilium) gives pods addresses that the control plane cannot reach.
# The nodes' security group must let the control plane reach these three ports.
webhook:
  hostNetwork: true
  port: 9843
  httpPort: 9844
agent:
  # The CLI reads usage from the agents through the API server.
  hostNetwork: true
  httpPort: 9845
