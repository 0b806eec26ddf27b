# Set prometheus.url to your own. A pod with several cards counts by its busiest.
prometheus: {url: http://prometheus-operated.monitoring.svc, port: 9090}
rules:
  default: false
  custom:
    - seriesQuery: vramshare_pod_utilization_ratio
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
