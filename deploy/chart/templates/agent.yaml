{{- $agent := .Values.agent -}}
{{- $stateDir := include "vramshare.stateDir" . -}}
{{- $byMounts := eq .Values.handover "volume-mounts" -}}
{{- $namesFiles := or .Values.passDeviceSpecs (eq .Values.handover "device-nodes") -}}
{{- if and $agent.hostNetwork .Values.webhook.hostNetwork (eq (int $agent.httpPort) (int .Values.webhook.httpPort)) -}}
{{- fail "agent.httpPort and webhook.httpPort are the same, and both are on the host's network: change one" -}}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "vramshare.metadata" (list . "vramshare-agent") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "vramshare.selector" "agent" | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ $agent.maxUnavailable }}
  template:
    {{- include "vramshare.podTemplate" (list . "agent") | nindent 4 }}
      terminationGracePeriodSeconds: 20
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      # NVML names processes by the host's PIDs. The watchdog's SIGKILL needs it too: PID 1 would ignore that.
      hostPID: true
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range list "vramshare.io/enabled" "gpushare" "SharedGPU" }}
              - matchExpressions:
                  - {key: {{ . }}, operator: In, values: ["true"]}
                  - {key: vramshare.io/paused, operator: NotIn, values: ["true"]}
                  {{- if ne . "vramshare.io/enabled" }}
                  - {key: vramshare.io/enabled, operator: NotIn, values: ["false"]}
                  {{- end }}
              {{- end }}
      containers:
        - name: agent
          {{- include "vramshare.image" . | nindent 10 }}
          command: [/usr/local/bin/vramshare-agent]
          args:
            - --http-listen=0.0.0.0:{{ $agent.httpPort }}
            - --aliyun-unit={{ .Values.aliyunUnit }}
            - --headroom={{ include "vramshare.headroom" . }}
            - --grace-seconds={{ include "vramshare.seconds" (list "enforcement.gracePeriod" .Values.enforcement.gracePeriod) }}
            - --recovery-seconds={{ include "vramshare.seconds" (list "agent.recoveryPeriod" $agent.recoveryPeriod) }}
            {{- /* An upgrade with --reuse-values has no such value. */}}
            {{- if kindIs "slice" $agent.ignoredXids }}
            - --ignored-xids{{ with $agent.ignoredXids }}={{ join "," . }}{{ end }}
            {{- end }}
            - {{ printf "--host-state-dir=%s" $stateDir | quote }}
            {{- if .Values.enforcement.memoryCap }}
            - --memory-cap
            {{- end }}
            {{- if .Values.enforcement.driverLimit }}
            - --driver-limit
            {{- end }}
            {{- if .Values.enforcement.computeShares }}
            - --compute-shares
            {{- end }}
            - --handover={{ .Values.handover }}
            {{- if hasPrefix "cdi" .Values.handover }}
            - --cdi-kind={{ .Values.cdiKind }}
            {{- else if eq .Values.handover "device-nodes" }}
            - --host-driver-dir={{ required "handover device-nodes needs deviceNodes.driverDir, the host's driver folder" .Values.deviceNodes.driverDir }}
            {{- end }}
            {{- if .Values.passDeviceSpecs }}
            - --pass-device-specs
            {{- end }}
            {{- if $namesFiles }}
            - --host-dev-dir={{ .Values.deviceNodes.devDir }}
            {{- /* A driver container mounts its root late, which only the mount of that root follows. */}}
            {{- if and $agent.driverRoot (hasPrefix (printf "%s/" $agent.driverRoot) .Values.deviceNodes.devDir) }}
            - --dev-dir=/driver-root{{ trimPrefix $agent.driverRoot .Values.deviceNodes.devDir }}
            {{- else }}
            - --dev-dir=/host-dev
            {{- end }}
            {{- end }}
            {{- if $agent.driverRoot }}
            - --driver-root=/driver-root
            {{- end }}
            {{- if .Values.migration.enabled }}
            - --adopt
            {{- end }}
            {{- /* An upgrade with --reuse-values has no such value. */}}
            {{- with .Values.billing }}
            {{- range $model, $price := .prices }}
            - {{ printf "--price=%s=%v" $model $price | quote }}
            {{- end }}
            {{- with .podLabels }}
            - --bill-labels={{ join "," . }}
            {{- end }}
            {{- with .maxAccounts }}
            - --max-accounts={{ int . }}
            {{- end }}
            {{- end }}
            - --log-format={{ .Values.log.format }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: RUST_LOG
              value: {{ include "vramshare.logLevel" . }}
            # These two ask the nvidia runtime for every card, for NVML, and for CUDA, with which the memory cap is proved.
            - {name: NVIDIA_VISIBLE_DEVICES, value: {{ ternary "runtime.nvidia.com/gpu=all" "all" (eq .Values.handover "jit-cdi") }}}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- if $agent.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $agent.httpPort }}}
          {{- include "vramshare.probes" . | nindent 10 }}
          resources:
            {{- toYaml $agent.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # The kubelet's sockets belong to root.
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if or $agent.privileged $agent.mig }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/vramshare}
            {{- if $agent.driverRoot }}
            # A driver container may mount its files there after the agent has started.
            - {name: driver-root, mountPath: /driver-root, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- if $namesFiles }}
            # To see which of the driver's device files exist.
            - {name: dev, mountPath: /host-dev, readOnly: true}
            {{- end }}
            {{- if $byMounts }}
            # A runtime that ignores NVIDIA_VISIBLE_DEVICES takes the same request as a mount.
            - {name: all-cards, mountPath: /var/run/nvidia-container-devices/all, readOnly: true}
            {{- end }}
      volumes:
        - name: device-plugins
          hostPath: {path: {{ quote $agent.devicePluginDir }}, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ quote $agent.podResourcesDir }}, type: Directory}
        - name: state
          hostPath: {path: {{ quote $stateDir }}, type: DirectoryOrCreate}
        {{- with $agent.driverRoot }}
        - name: driver-root
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $namesFiles }}
        - name: dev
          hostPath: {path: {{ quote .Values.deviceNodes.devDir }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $byMounts }}
        - name: all-cards
          hostPath: {path: /dev/null}
        {{- end }}
