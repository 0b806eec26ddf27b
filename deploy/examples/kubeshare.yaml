# Written for KubeShare 2.0: half a T4. The limit is on compute.
apiVersion: v1
kind: Pod
metadata:
  name: kubeshare
  labels:
    sharedgpu/gpu_request: "0.5"
    sharedgpu/gpu_limit: "1.0"
    sharedgpu/gpu_model: Tesla-T4
spec:
  schedulerName: kubeshare-scheduler
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
