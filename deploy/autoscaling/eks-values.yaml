# T4 nodes on EKS, up to a g4dn.12xlarge. Karpenter expects 174.7Gi on that, before DaemonSets.
autoscaling:
  pools:
    - {name: t4, nodeSelector: {gpu-pool: t4}, model: Tesla T4, cardMemory: 14Gi, cards: 4, cpu: 46, memory: 170Gi}
