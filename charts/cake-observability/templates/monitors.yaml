{{- /* The chart's own scrape jobs and rules, as Prometheus Operator resources. */ -}}
{{- if .Values.podMonitor.enabled }}
{{- $roles := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "master" "worker") }}
{{- $selectors := dict
  "cake" (dict "matchExpressions" (list (dict "key" "cakecluster.io/cluster" "operator" "Exists") $roles))
  "cake-gateway" (dict "matchExpressions" (list (dict "key" "cakecluster.io/gateway" "operator" "Exists")))
  "cake-operator" (dict "matchLabels" (dict "app.kubernetes.io/name" "cake-operator"))
  "exporters" (dict "matchLabels" (dict "app.kubernetes.io/name" "cake-observability")) }}
{{- range (.Files.Get "files/prometheus/kubernetes.yaml" | fromYaml).scrape_configs }}
{{- $job := . }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .job_name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $.Values.podMonitor.labels }}
spec:
  namespaceSelector: {any: true}
  selector: {{ get $selectors .job_name | toJson }}
  podMetricsEndpoints:
    {{- range splitList "|" (first .relabel_configs).regex }}
    - port: {{ . }}
      relabelings:
        - {targetLabel: job, replacement: {{ $job.job_name }} }
        {{- range rest $job.relabel_configs }}
        - {{ toJson . | replace "source_labels" "sourceLabels" | replace "target_label" "targetLabel" }}
        {{- end }}
    {{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: cake
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec: {{- .Files.Get "files/prometheus/alerts.yaml" | nindent 2 }}
{{- end }}
