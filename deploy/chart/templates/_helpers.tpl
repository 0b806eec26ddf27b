{{/* Names are fixed, whatever the release is called: a cluster has one ledger, so it has one install. */}}

{{- define "vramshare.labels" -}}
app.kubernetes.io/name: vramshare
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes the component: webhook or agent. */}}
{{- define "vramshare.selector" -}}
app.kubernetes.io/name: vramshare
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ NAME): the metadata of an object in the release's namespace. */}}
{{- define "vramshare.metadata" -}}
{{- $root := first . -}}
name: {{ last . }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "vramshare.labels" $root | nindent 2 }}
{{- end }}

{{- define "vramshare.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes (list $ COMPONENT): the head of a pod template, as far as both programs share it. */}}
{{- define "vramshare.podTemplate" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
metadata:
  labels:
    {{- include "vramshare.selector" (last .) | nindent 4 }}
    {{- with $values.podLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $values.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  serviceAccountName: vramshare-{{ last . }}
  {{- if $values.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  {{- with $root.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $key := list "priorityClassName" "nodeSelector" "tolerations" }}
  {{- if get $values $key }}
  {{- pick $values $key | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
{{- end }}

{{/* OpenShift chooses the IDs itself, and refuses others. */}}
{{- define "vramshare.nonRoot" -}}
runAsNonRoot: true
{{- if not .Values.openShift }}
runAsUser: 65532
runAsGroup: 65532
{{- end }}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "vramshare.probes" -}}
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 5
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 9
{{- end }}

{{/* Takes (list NAME VALUE): 0, or a time such as "90s", "5m" or "1h". */}}
{{- define "vramshare.seconds" -}}
{{- $time := toString (last .) -}}
{{- $unit := regexFind "[smh]$" $time -}}
{{- if and (not $unit) (ne $time "0") -}}
{{- fail (printf "%s is %s: add a unit, as in %ss or %sm" (first .) $time $time $time) -}}
{{- end -}}
{{- $seconds := mul (regexFind "^[0-9]+" $time) (get (dict "" 1 "s" 1 "m" 60 "h" 3600) $unit) -}}
{{- if and (has (first .) (list "queue.claimAfter" "autoscaling.consolidateAfter")) (gt $seconds 3600000) -}}
{{- fail (printf "%s is %s: write at most 1000h" (first .) $time) -}}
{{- end -}}
{{- $seconds -}}
{{- end }}

{{/* Takes (list NAME VALUE): a size, which must have a unit. */}}
{{- define "vramshare.size" -}}
{{- $size := toString (last .) -}}
{{- if regexMatch "^[1-9][0-9]*$" $size -}}
{{- fail (printf "%s is %s: add a unit, as in %sMi or %sGi" (first .) $size $size $size) -}}
{{- end -}}
{{- $size -}}
{{- end }}

{{- define "vramshare.headroom" -}}
{{- $size := include "vramshare.size" (list "headroom" .Values.headroom) -}}
{{- $bytes := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- if gt (mulf (regexFind "^[0-9.]+" $size) (get $bytes (regexFind "[A-Za-z]*$" $size))) 34359738368.0 -}}
{{- fail (printf "headroom is %s, and is kept back on every card: write at most 32Gi, such as 256Mi" $size) -}}
{{- end -}}
{{- $size -}}
{{- end }}

{{/* The agent writes and removes files there as root, so it must be a folder of its own. */}}
{{- define "vramshare.stateDir" -}}
{{- $folder := clean .Values.agent.stateDir -}}
{{- $system := regexMatch "^/(home|mnt|opt|root|run|srv|tmp|var|var/(lib|log|run|tmp))?$|^/(bin|boot|dev|etc|lib|lib64|proc|sbin|sys|usr)(/|$)" $folder -}}
{{- $kubelets := list .Values.agent.devicePluginDir .Values.agent.podResourcesDir (dir (clean .Values.agent.devicePluginDir)) -}}
{{- if or (and $system (not (contains "vramshare" $folder))) (has $folder $kubelets) -}}
{{- fail (printf "agent.stateDir is %s, which others use: give the agent a folder of its own, such as /var/lib/vramshare" $folder) -}}
{{- end -}}
{{- $folder -}}
{{- end }}

{{- define "vramshare.logLevel" -}}
{{- range splitList "," .Values.log.level -}}
{{- /* A bare word that is no level would be taken for a module, and have no effect. */ -}}
{{- if not (regexMatch "(^|=)((?i:off|error|warn|info|debug|trace)|warning|[0-5])$|^[^=]*(_|::|[[])[^=]*$|[]}]$" .) -}}
{{- fail (printf "log.level has %q: write error, warn, info, debug or trace, or MODULE=LEVEL" .) -}}
{{- end -}}
{{- end -}}
{{- quote .Values.log.level -}}
{{- end }}

{{/* Not empty when cert-manager issues the certificate. */}}
{{- define "vramshare.usesCertManager" -}}
{{- $installed := .Capabilities.APIVersions.Has "cert-manager.io/v1" -}}
{{- if or (eq .Values.tls.mode "cert-manager") (and (eq .Values.tls.mode "auto") $installed) }}true{{ end -}}
{{- end }}

{{/*
CEL that is true when `p`, a pod or a pod template, asks to share a card. It runs in the API server for
every pod, and an error there would refuse the pod, so no field is read without a check that it exists.
Takes the spellings to add to those that are always read, and "exact". With that, a zero does not count, and nor does a
field that only refines a request. An outage then touches no pod that has inherited those.
*/}}
{{- define "vramshare.asksToShare" -}}
{{- $resources := list "aliyun.com/gpu-mem" "aliyun.com/gpu-count" -}}
{{- if .hami -}}
{{- $resources = concat $resources (list "nvidia.com/gpumem" "nvidia.com/gpumem-percentage" "nvidia.com/gpucores") -}}
{{- end -}}
{{- if .nvidia }}{{ $resources = append $resources "nvidia.com/gpu" }}{{ end -}}
{{- $zero := "^0+([.]0*)?%?$" -}}
has(p.metadata) && (
  has(p.metadata.labels) && p.metadata.labels.exists(key,
    (key.startsWith("vramshare.io/") || key.startsWith("sharedgpu/"))
    {{- if .exact }} &&
      !key.matches("^(vramshare.io/enabled|sharedgpu/(gpu_model|priority|group_(name|headcount|threshold)))$") &&
      !p.metadata.labels[key].matches("{{ $zero }}")
    {{- end }}) ||
  has(p.metadata.annotations) && p.metadata.annotations.exists(key,
    (key.startsWith("vramshare.io/")
    {{- if .kai }} || key in ["gpu-fraction", "gpu-memory"] || key.startsWith("nvidia.com/container."){{ end }})
    {{- if .exact }} &&
      !key.matches("^vramshare.io/(containers|(avoid-)?(models|uuids)|policy|isolated|latency|group(-size|-allows)?|compute(-limit)?)$") &&
      !p.metadata.annotations[key].matches("{{ $zero }}")
    {{- end }})) ||
has(p.spec) && ["containers", "initContainers"].exists(list,
  list in p.spec && p.spec[list] != null && p.spec[list].exists(c,
    has(c.resources) && ["limits", "requests"].exists(side,
      side in c.resources && c.resources[side].exists(key,
        (key.startsWith("vramshare.io/") || key in {{ toJson $resources }}
          {{- if .nvidia }} || key.startsWith("nvidia.com/mig-"){{ end }}) && c.resources[side][key] != "0"))))
{{- end }}
