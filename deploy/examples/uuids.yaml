# 1 GiB of any card but one. vramshare.io/uuids lists the cards to use.
apiVersion: v1
kind: Pod
metadata:
  name: uuids
  annotations:
    vramshare.io/avoid-uuids: GPU-00000000-0000-0000-0000-000000000000
spec:
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
      resources:
        limits:
          vramshare.io/gpu-mem: 1Gi
