# 2 GiB on each of two cards, the best-connected pair that has room, and not on an A100.
apiVersion: v1
kind: Pod
metadata:
  name: several-cards
  annotations:
    vramshare.io/cards: "2"
    vramshare.io/avoid-models: A100
spec:
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
      resources:
        limits:
          vramshare.io/gpu-mem: 2Gi
