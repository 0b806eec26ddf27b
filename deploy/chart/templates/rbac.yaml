{{- $certManager := include "vramshare.usesCertManager" . -}}
{{- range list "vramshare-webhook" "vramshare-agent" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "vramshare.metadata" (list $ .) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ . }}
  labels:
    {{- include "vramshare.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ . }}}
subjects:
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare-webhook
  labels:
    {{- include "vramshare.labels" . | nindent 4 }}
rules:
  - apiGroups: [vramshare.io]
    resources: [gpunodes]
    verbs: [get, list, watch, update, delete]
  - apiGroups: [""]
    resources: [nodes, pods, namespaces, persistentvolumes, persistentvolumeclaims]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [resourcequotas, limitranges]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  # For the sizes of other projects' gangs.
  - {apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io, scheduling.volcano.sh], resources: [podgroups], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get]}
  # Labels and annotations go through the status too, so it needs no right to change a spec.
  - apiGroups: [""]
    resources: [nodes/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  {{- if not $certManager }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [vramshare]
    verbs: [get, list, watch, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare-agent
  labels:
    {{- include "vramshare.labels" . | nindent 4 }}
rules:
  - apiGroups: [vramshare.io]
    resources: [gpunodes]
    verbs: [get, list, watch, create, update]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch]
  # To leave alone the cards that NVIDIA's DRA driver offers.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  # For the label vramshare.io/memory-cap.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  {{- if .Values.openShift }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-webhook") | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [vramshare]
    verbs: [get, update]
  {{- if not $certManager }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [vramshare-webhook-self-issued]
    verbs: [get, list, watch, create, update, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-webhook") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vramshare-webhook}
subjects:
  - {kind: ServiceAccount, name: vramshare-webhook, namespace: {{ .Release.Namespace }}}
---
# These two are not bound to anyone. Bind them to the people who may see every namespace's shares, and their usage.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare-viewer
  labels:
    {{- include "vramshare.labels" . | nindent 4 }}
rules:
  - apiGroups: [vramshare.io]
    resources: [gpunodes]
    verbs: [get, list, watch]
  # What `explain` and `simulate` need beside the role `view`.
  - {apiGroups: [""], resources: [nodes, namespaces, persistentvolumes], verbs: [get, list]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-viewer") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [vramshare], verbs: [get]}
