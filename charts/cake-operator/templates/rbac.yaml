# The operator reads no Secret and writes to no node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "cake-operator.fullname" . | quote }}
  labels:
    {{- include "cake-operator.labels" . | nindent 4 }}
rules:
  - apiGroups: [cakecluster.io]
    resources: [cakeclusters, cakegateways, cakejobs]
    verbs: [list, watch]
  - apiGroups: [cakecluster.io]
    resources: [cakeclusters/status, cakegateways/status, cakejobs/status]
    verbs: [patch]
  # For a CakeJob's ttlSecondsAfterFinished.
  - apiGroups: [cakecluster.io]
    resources: [cakejobs]
    verbs: [delete]

  # The planner's inputs.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, resourceclaims]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    resourceNames: [nvidia]
    verbs: [list, watch]

  # What these resources own. `get` shows whether a name is taken by something else.
  - apiGroups: [""]
    resources: [configmaps, persistentvolumeclaims, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [get, list, watch, create, patch, delete]

  # Each cluster's or gateway's key is written once and never read back.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]

  # Any pod may hold a GPU. `patch` makes a master or a gateway see its new ConfigMap at once, and
  # labels the masters that serve. `delete` replaces a stuck worker, or a master on a dead node.
  # `create` is only for dry runs, which show whether a new pod would be admitted.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]

  # Only an Event tells why a pod was refused or a volume did not mount.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "cake-operator.fullname" . | quote }}
  labels:
    {{- include "cake-operator.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "cake-operator.fullname" . | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "cake-operator.fullname" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
---
# Only the operator that holds this Lease reconciles. RBAC cannot limit `create` to one name.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "cake-operator.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cake-operator.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [cake-operator]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "cake-operator.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cake-operator.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "cake-operator.fullname" . | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "cake-operator.fullname" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
