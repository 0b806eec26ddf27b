# Written for KAI Scheduler: 2000 MiB. Needs the chart value spellings.kai=true.
apiVersion: v1
kind: Pod
metadata:
  name: kai
  annotations:
    gpu-memory: "2000"
spec:
  schedulerName: kai-scheduler
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
