# 1 GiB of the emptiest card. Write pack for the fullest.
apiVersion: v1
kind: Pod
metadata:
  name: spread
  annotations:
    vramshare.io/policy: spread
spec:
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
      resources:
        limits:
          vramshare.io/gpu-mem: 1Gi
