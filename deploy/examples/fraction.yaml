# A quarter of a T4, whatever its size.
apiVersion: v1
kind: Pod
metadata:
  name: fraction
  annotations:
    vramshare.io/fraction: "0.25"
    vramshare.io/models: T4
spec:
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
