{{- $autoscaling := .Values.autoscaling | default dict -}}
{{- $names := list -}}
{{- range $autoscaling.pools -}}
{{- if has .name $names }}{{ fail (printf "autoscaling.pools has two pools named %s: rename one" .name) }}{{ end -}}
{{- if not (or .fixed (and .cpu .memory)) }}{{ fail (printf "autoscaling.pools: give the pool %s the cpu and memory of its largest node" .name) }}{{ end -}}
{{- $names = append $names .name -}}
{{- end -}}
{{- if and $autoscaling.consolidate (not $names) -}}
{{- fail "autoscaling.consolidate empties the nodes of autoscaling.pools: declare a pool" -}}
{{- end -}}
{{- if $names -}}
# The pods that ask autoscalers for nodes. The webhook may create pods only here, where none has any privilege.
apiVersion: v1
kind: Namespace
metadata:
  name: vramshare-placeholders
  labels:
    {{- include "vramshare.labels" . | nindent 4 }}
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vramshare-webhook
  namespace: vramshare-placeholders
  labels:
    {{- include "vramshare.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  # Autoscalers say there that a pool cannot grow.
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vramshare-webhook
  namespace: vramshare-placeholders
  labels:
    {{- include "vramshare.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vramshare-webhook}
subjects:
  - {kind: ServiceAccount, name: vramshare-webhook, namespace: {{ .Release.Namespace }}}
{{- end }}
