{{- /*
Kubernetes adds these rules to its own roles. Neither lets a user write a status, because the
statuses are the ledger of every namespace's GPUs.
*/ -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ print (include "cake-operator.fullname" .) "-view" | quote }}
  labels:
    {{- include "cake-operator.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [cakecluster.io]
    resources: [cakeclusters, cakegateways, cakejobs]
    verbs: [get, list, watch]
  - apiGroups: [cakecluster.io]
    resources: [cakeclusters/scale, cakeclusters/status, cakegateways/scale, cakegateways/status, cakejobs/status]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ print (include "cake-operator.fullname" .) "-edit" | quote }}
  labels:
    {{- include "cake-operator.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [cakecluster.io]
    resources: [cakeclusters, cakegateways, cakejobs]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [cakecluster.io]
    resources: [cakeclusters/scale, cakegateways/scale]
    verbs: [update, patch]
