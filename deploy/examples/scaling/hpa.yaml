# 400m is 40% of a whole card's time. Keep it below what one replica can get beside its neighbours.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: web}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  minReplicas: 1
  maxReplicas: 6
  metrics:
    - type: Pods
      pods:
        metric: {name: vramshare_pod_utilization_ratio}
        target: {type: AverageValue, averageValue: 400m}
