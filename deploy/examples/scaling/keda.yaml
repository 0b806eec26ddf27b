# Use this instead of the HPA, with your own address and namespace. KEDA divides the sum by the threshold to get the replicas.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: web}
spec:
  scaleTargetRef: {name: web}
  minReplicaCount: 1
  maxReplicaCount: 6
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: avg_over_time(sum(max by (pod) (vramshare_pod_utilization_ratio{namespace="default",pod=~"web-[^-]+-[^-]+"}))[1m:10s])
        threshold: "0.4"
        ignoreNullValues: "false"
