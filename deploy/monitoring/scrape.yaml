# For a Prometheus without the Operator: add this job to its configuration.
scrape_configs:
  - job_name: vramshare
    # A metric's own `namespace` and `pod` name the sharing pod, and must win over any target's.
    honor_labels: true
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [vramshare-system]}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name, __meta_kubernetes_pod_container_port_name]
        regex: vramshare;http
        action: keep
