# 2 GiB of any card, and from 30% to 60% of its time.
apiVersion: v1
kind: Pod
metadata:
  name: compute
  annotations:
    vramshare.io/compute: "30%"
    vramshare.io/compute-limit: "60%"
spec:
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
      resources:
        limits:
          vramshare.io/gpu-mem: 2Gi
