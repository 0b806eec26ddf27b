# 4 GiB of any card.
apiVersion: v1
kind: Pod
metadata:
  name: memory
spec:
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
      resources:
        limits:
          vramshare.io/gpu-mem: 4Gi
