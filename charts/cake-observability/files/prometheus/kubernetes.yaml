scrape_configs:
  - job_name: cake
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: "cakecluster.io/cluster,app.kubernetes.io/component in (master,worker)"}]
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: http|probe}
      - &running {action: keep, source_labels: [__meta_kubernetes_pod_phase], regex: Running}
      - &namespace {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - &pod {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
      - {source_labels: [__meta_kubernetes_pod_label_cakecluster_io_cluster], target_label: cake_cluster}
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
        target_label: job
        replacement: cake-$1

  - job_name: cake-gateway
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: cakecluster.io/gateway}]
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: http}
      - *running
      - *namespace
      - *pod
      - {source_labels: [__meta_kubernetes_pod_label_cakecluster_io_gateway], target_label: cake_gateway}

  - job_name: cake-operator
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/name=cake-operator}]
    relabel_configs:
      - &metrics {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
      - *running
      - *namespace
      - *pod

  - job_name: exporters
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/name=cake-observability}]
    relabel_configs:
      - *metrics
      - *running
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: instance}
      - {source_labels: [__meta_kubernetes_pod_container_name], target_label: job}
