{{- /*
Helm never upgrades a chart's crds/ folder, so the CRDs are a template. Deleting a CRD would delete
every resource of its kind, hence the policy. files/ holds symbolic links to the repository's crds/.

Helm refuses an object that another release left behind. Such a CRD is used as it is if it equals
ours. One that differs would drop the fields that it lacks, so the user must hand it over.
*/ -}}
{{- if .Values.crds.install }}
{{- $outdated := list }}
{{- range $file := list "cakegateways.yaml" "cakejobs.yaml" "cakeclusters.yaml" }}
{{- $crd := $.Files.Get (print "files/" $file) | fromYaml }}
{{- if not $crd.spec }}
{{- fail (printf "files/%s does not hold the CRD. It is a symbolic link: clone with `git clone -c core.symlinks=true`, or copy crds/%s over it." $file $file) }}
{{- end }}
{{- $kept := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- if or (not $kept) (eq (include "cake-operator.owner" $kept) (print $.Release.Namespace "/" $.Release.Name)) }}
{{- $labels := include "cake-operator.labels" $ | fromYaml }}
{{- $keep := dict "helm.sh/resource-policy" "keep" }}
---
{{ merge $crd (dict "metadata" (dict "labels" $labels "annotations" $keep)) | toYaml }}
{{- else if ne (toJson $kept.spec.versions) (toJson $crd.spec.versions) }}
{{- $outdated = append $outdated $crd.metadata.name }}
{{- end }}
{{- end }}
{{- with $outdated }}
{{- $names := join " " . }}
{{- fail (printf "the CRDs that exist differ from this chart's, and this release does not own them. Hand them over, which keeps their resources, and try again:\n  kubectl annotate --overwrite crd %s meta.helm.sh/release-name=%s meta.helm.sh/release-namespace=%s\n  kubectl label --overwrite crd %s app.kubernetes.io/managed-by=Helm\nIf they were installed without Helm, Helm 4 also needs --force-conflicts." $names $.Release.Name $.Release.Namespace $names) }}
{{- end }}
{{- end }}
