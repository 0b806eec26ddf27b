{{- if .Values.criticalPodQuota -}}
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-critical-pods") | nindent 2 }}
spec:
  hard: {pods: 100k}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical, system-node-critical]}
{{- end }}
