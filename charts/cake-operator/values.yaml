# The operator's image. An empty tag means the chart's appVersion.
image:
  repository: cake-operator
  tag: ""
  pullPolicy: IfNotPresent

# The image of masters, workers and gateways whose spec names none. Running ones keep their image.
runtimeImage:
  repository: cake-runtime
  tag: ""
  pullPolicy: IfNotPresent

crds:
  # Install and upgrade the CakeCluster, CakeGateway and CakeJob CRDs. They are kept on uninstall.
  install: true

# Replaces the name of the Deployment, its ServiceAccount and its roles.
fullnameOverride: ""

# All that follows applies to the operator's own pod. A CakeCluster's pods are set in its spec.
telemetry:
  # A collector for its traces, metrics and logs. Port 4317 means gRPC, and any other HTTP.
  otlpEndpoint: ""
  # [none] leaves out the span of each reconcile.
  spanGroups: []
  runId: ""
  userId: ""
metrics:
  # Where Prometheus finds /metrics.
  port: 9090
# More variables, such as OTEL_EXPORTER_OTLP_HEADERS from a Secret. They override `telemetry`.
env: []
resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 512Mi
imagePullSecrets: []
podAnnotations: {}
podLabels: {}
# Unset, the pod runs as user and group 65532. Any value replaces those: on OpenShift, write {}.
podSecurityContext: null
priorityClassName: ""
nodeSelector: {}
# No lost node is replanned while the operator's own node is dead. So the operator is evicted sooner
# than the usual five minutes, and prefers a node without a GPU.
tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions:
            - {key: nvidia.com/gpu.memory, operator: DoesNotExist}
