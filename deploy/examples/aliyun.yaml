# Written for Aliyun gpushare: 3 of the unit that the chart value aliyunUnit names.
apiVersion: v1
kind: Pod
metadata:
  name: aliyun
spec:
  schedulerName: gpushare-scheduler
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
      resources:
        limits:
          aliyun.com/gpu-mem: 3
