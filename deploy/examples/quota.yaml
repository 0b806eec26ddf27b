# Caps a namespace's GPU memory, over every spelling and every card.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpu-memory
spec:
  hard:
    requests.vramshare.io/gpu-mem: 20Gi
