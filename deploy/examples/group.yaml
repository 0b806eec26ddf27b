# Two workers of 1 GiB each that start together, on two cards of one model, or not at all.
apiVersion: batch/v1
kind: Job
metadata:
  name: group
spec:
  completions: 2
  parallelism: 2
  template:
    metadata:
      annotations:
        vramshare.io/group: training
        vramshare.io/group-size: "2"
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: localhost/workload:dev
          command: [sleep, "3600"]
          resources:
            limits:
              vramshare.io/gpu-mem: 1Gi
