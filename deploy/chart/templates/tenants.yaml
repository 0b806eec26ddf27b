{{- /* An upgrade with --reuse-values has no such value. */ -}}
{{- if ne (toString .Values.tenantUsage) "false" -}}
# Anyone who is logged in may find the webhook, and ask it about the pods and namespaces whose UIDs they know.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare-tenant
  labels:
    {{- include "vramshare.labels" . | nindent 4 }}
rules:
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [vramshare], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vramshare-tenant
  labels:
    {{- include "vramshare.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vramshare-tenant}
subjects:
  - {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "system:authenticated"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-tenant") | nindent 2 }}
rules:
  # A question is sent with PUT. The webhook stores nothing of it, and takes reviews only by POST.
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:vramshare-webhook:https"], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-tenant") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vramshare-tenant}
subjects:
  - {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "system:authenticated"}
---
# The webhook asks the agents in turn.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-webhook-usage") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vramshare-viewer}
subjects:
  - {kind: ServiceAccount, name: vramshare-webhook, namespace: {{ .Release.Namespace }}}
{{- end }}
