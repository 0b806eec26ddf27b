{{- if .Values.placement }}
{{- fail "placement has been removed, as every pod now runs where it is reserved: take it out of your values, or pass --set placement=null. If an autoscaler adds your GPU nodes, declare them in autoscaling.pools. CHANGELOG.md has both steps" }}
{{- end -}}
{{- $webhook := .Values.webhook -}}
{{- $certManager := include "vramshare.usesCertManager" . -}}
{{- if eq (int $webhook.port) (int $webhook.httpPort) -}}
{{- fail "webhook.port and webhook.httpPort are the same: change one" -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-webhook") | nindent 2 }}
spec:
  replicas: {{ $webhook.replicas }}
  selector:
    matchLabels:
      {{- include "vramshare.selector" "webhook" | nindent 6 }}
  strategy:
    {{- /* On the host's network a spare replica may find its ports taken on every node. */}}
    rollingUpdate:
      maxSurge: {{ ternary 0 1 $webhook.hostNetwork }}
      maxUnavailable: {{ ternary 1 0 $webhook.hostNetwork }}
  template:
    {{- include "vramshare.podTemplate" (list . "webhook") | nindent 4 }}
      terminationGracePeriodSeconds: {{ add $webhook.drainSeconds 25 }}
      {{- with $webhook.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "vramshare.selector" "webhook" | nindent 14 }}
        {{- end }}
      securityContext:
        {{- include "vramshare.nonRoot" . | nindent 8 }}
      containers:
        - name: webhook
          {{- include "vramshare.image" . | nindent 10 }}
          command: [/usr/local/bin/vramshare-webhook]
          args:
            - --listen=0.0.0.0:{{ $webhook.port }}
            - --http-listen=0.0.0.0:{{ $webhook.httpPort }}
            - --replicas={{ $webhook.replicas }}
            - --scheduler-name={{ .Values.schedulerName }}
            {{- range .Values.legacySchedulerNames }}
            - --legacy-scheduler-name={{ . }}
            {{- end }}
            - --aliyun-unit={{ .Values.aliyunUnit }}
            - --policy={{ .Values.policy }}
            {{- with .Values.largestCard }}
            - --largest-card={{ include "vramshare.size" (list "largestCard" .) }}
            {{- end }}
            {{- if .Values.spellings.hami }}
            - --read-hami
            {{- end }}
            {{- if .Values.spellings.kai }}
            - --read-kai
            {{- end }}
            - --agent-http-port={{ .Values.agent.httpPort }}
            {{- if .Values.spellings.nvidia }}
            - --read-nvidia
            {{- end }}
            {{- $autoscaling := .Values.autoscaling | default dict }}
            {{- range $autoscaling.pools }}
            - {{ printf "--pool=%s" (toJson .) | quote }}
            {{- end }}
            {{- if $autoscaling.consolidate }}
            - --consolidate-after={{ include "vramshare.seconds" (list "autoscaling.consolidateAfter" (dig "consolidateAfter" "5m" $autoscaling)) }}s
            {{- end }}
            {{- with .Values.runtimeClassName }}
            - --runtime-class={{ . }}
            {{- end }}
            {{- with .Values.sharingTolerations }}
            - {{ printf "--tolerations=%s" (toJson .) | quote }}
            {{- end }}
            - --enforcement={{ .Values.enforcement.policy }}
            {{- if .Values.enforcement.memoryCap }}
            - --memory-cap
            {{- end }}
            {{- if .Values.enforcement.computeShares }}
            - --compute-shares
            {{- end }}
            {{- /* An upgrade with --reuse-values has no such values. */}}
            {{- $queue := .Values.queue | default dict }}
            {{- if not (dig "preemption" true $queue) }}
            - --no-preemption
            {{- end }}
            - --claim-after={{ include "vramshare.seconds" (list "queue.claimAfter" (dig "claimAfter" "5m" $queue)) }}s
            - --evict-from-failed-cards={{ .Values.evictFromFailedCards | default false }}
            - --drain-seconds={{ $webhook.drainSeconds }}
            - --log-format={{ .Values.log.format }}
            {{- if $certManager }}
            - --tls-dir=/etc/vramshare/tls
            {{- else }}
            - --tls-lifetime={{ .Values.tls.lifetime }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: RUST_LOG
              value: {{ include "vramshare.logLevel" . }}
          ports:
            - {name: https, containerPort: {{ $webhook.port }}}
            - {name: http, containerPort: {{ $webhook.httpPort }}}
          {{- include "vramshare.probes" . | nindent 10 }}
          resources:
            {{- toYaml $webhook.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- if $certManager }}
          volumeMounts:
            - {name: tls, mountPath: /etc/vramshare/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: vramshare-webhook-tls}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-webhook") | nindent 2 }}
spec:
  selector:
    {{- include "vramshare.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-webhook") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "vramshare.selector" "webhook" | nindent 6 }}
