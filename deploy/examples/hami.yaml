# Written for HAMi: 3000 MiB on each of two T4s. Needs the chart value spellings.hami=true.
apiVersion: v1
kind: Pod
metadata:
  name: hami
  annotations:
    nvidia.com/use-gputype: t4
spec:
  schedulerName: hami-scheduler
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
      resources:
        limits:
          nvidia.com/gpu: 2
          nvidia.com/gpumem: 3000
