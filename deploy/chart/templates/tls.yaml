{{- $lifetime := include "vramshare.seconds" (list "tls.lifetime" .Values.tls.lifetime) | int64 -}}
{{- if not (include "vramshare.usesCertManager" .) -}}
{{- if lt $lifetime 30 }}{{ fail "tls.lifetime must be 30s or more" }}{{ end -}}
{{- if .Values.tls.issuerRef }}{{ fail "tls.issuerRef needs cert-manager: install it and set tls.mode=cert-manager" }}{{ end -}}
# The webhook fills this in. It is listed here so that an uninstall removes it.
apiVersion: v1
kind: Secret
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-webhook-self-issued") | nindent 2 }}
{{- else -}}
{{- /* The CA is renewed with 29200h left, and no certificate may outlive the copy of it that is injected. */ -}}
{{- if or (lt $lifetime 3600) (gt $lifetime (mul 26280 3600)) -}}
{{- fail "with cert-manager, tls.lifetime must be from 1h to 26280h" -}}
{{- end -}}
{{- if not .Values.tls.issuerRef -}}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
# The kubelet mounts a renewed certificate a minute or so after its CA is injected. A CA that keeps its
# key and its name across renewals vouches for the old certificate and the new one alike.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: vramshare CA
  duration: 87600h0m0s
  secretName: vramshare-ca
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: vramshare-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-ca") | nindent 2 }}
spec:
  ca: {secretName: vramshare-ca}
---
{{ end -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-webhook") | nindent 2 }}
spec:
  dnsNames: [vramshare-webhook.{{ .Release.Namespace }}.svc]
  usages: [digital signature, server auth]
  duration: {{ duration $lifetime }}
  secretName: vramshare-webhook-tls
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef:
    {{- .Values.tls.issuerRef | default (dict "kind" "Issuer" "name" "vramshare-ca") | toYaml | nindent 4 }}
{{- end }}
