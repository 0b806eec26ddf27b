{{- $monitoring := .Values.monitoring -}}
{{- if and $monitoring.serviceMonitor.enabled $monitoring.podMonitor.enabled -}}
{{- fail "enable monitoring.serviceMonitor or monitoring.podMonitor: with both, every metric would count twice" -}}
{{- end -}}
{{- if $monitoring.serviceMonitor.enabled -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-metrics") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: vramshare
  ports:
    - {name: http, port: 8080, targetPort: http}
---
{{ end -}}
{{- if or $monitoring.serviceMonitor.enabled $monitoring.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: {{ ternary "PodMonitor" "ServiceMonitor" $monitoring.podMonitor.enabled }}
metadata:
  {{- include "vramshare.metadata" (list . "vramshare") | nindent 2 }}
    {{- with $monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vramshare
  {{ ternary "podMetricsEndpoints" "endpoints" $monitoring.podMonitor.enabled }}:
    - port: http
      interval: {{ $monitoring.interval }}
      # A metric's own `namespace` and `pod` name the sharing pod, and must win over the agent's.
      honorLabels: true
{{- end }}
