{{- $hooks := list
  (dict "name" "pods" "path" "/mutate" "pods" true "optedIn" true)
  (dict "name" "workloads" "path" "/workloads" "pods" false "optedIn" true) -}}
{{- if and .Values.requireOptIn (not .Values.migration.enabled) -}}
{{- $hooks = concat $hooks (list
  (dict "name" "guard" "path" "/guard" "pods" true "optedIn" false "system" "NotIn")
  (dict "name" "system-guard" "path" "/guard" "pods" true "optedIn" false "system" "In")
  (dict "name" "workloads-guard" "path" "/workloads/guard" "pods" false "optedIn" false)) -}}
{{- end -}}
{{- $annotations := deepCopy .Values.webhook.configurationAnnotations -}}
{{- if include "vramshare.usesCertManager" . -}}
{{- $_ := set $annotations "cert-manager.io/inject-ca-from" (printf "%s/vramshare-webhook" .Release.Namespace) -}}
{{- end -}}
# No caBundle here: the webhook or cert-manager sets it, and an upgrade leaves alone what it does not name.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: vramshare
  labels:
    {{- include "vramshare.labels" . | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
webhooks:
  {{- range $hooks }}
  {{- /* Outside the opted-in namespaces, HAMi's and KAI's fields may still be meant for HAMi and KAI. */}}
  {{- $spellings := ternary $.Values.spellings dict .optedIn }}
  {{- /* HAMi's users ask for nvidia.com/gpu alone too. The hooks that fail open can tell them if nothing serves it. */}}
  {{- if and $spellings.hami (not .pods) }}{{ $spellings = set (deepCopy $spellings) "nvidia" true }}{{ end }}
  {{- $asksToShare := include "vramshare.asksToShare" (set (deepCopy $spellings) "exact" .pods) }}
  - name: {{ .name }}.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: {{ $.Release.Namespace }}
        path: {{ .path }}
    namespaceSelector:
      matchExpressions:
        - key: vramshare.io/enabled
          operator: {{ ternary "In" "NotIn" .optedIn }}
          values: ["true"]
        {{- with .system }}
        - {key: kubernetes.io/metadata.name, operator: {{ . }}, values: [kube-system]}
        {{- end }}
    {{- if .pods }}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    {{- if eq (toString .system) "In" }}
    # Nothing of ours may hold up a pod of kube-system.
    failurePolicy: Ignore
    timeoutSeconds: 2
    {{- else }}
    failurePolicy: Fail
    timeoutSeconds: 10
    {{- end }}
    {{- if .optedIn }}
    sideEffects: NoneOnDryRun
    reinvocationPolicy: IfNeeded
    {{- else }}
    sideEffects: None
    {{- end }}
    matchConditions:
      - name: asks-to-share
        expression: |-
          [object].exists(p,
            {{- $asksToShare | nindent 12 }})
    {{- else }}
    rules:
      - operations: [CREATE, UPDATE]
        apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments, statefulsets, daemonsets]
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs]}
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
    matchConditions:
      - name: asks-to-share
        expression: |-
          [has(object.spec.jobTemplate) ? object.spec.jobTemplate.spec.template : object.spec.template].exists(p,
            {{- $asksToShare | nindent 12 }})
    {{- end }}
  {{- end }}
  # A pod that asks for no GPU would get every card of its node from a CUDA image, and would stay Pending if it names a
  # scheduler that is gone. This hook fails open, so that an outage stops no such pod.
  - name: no-share.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: {{ .Release.Namespace }}
        path: /scheduler
    namespaceSelector:
      matchExpressions:
        - {key: vramshare.io/enabled, operator: In, values: ["true"]}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ quote .Release.Namespace }}]}
    # The first hook has seen to these pods, and a selector costs the API server far less than a match condition.
    objectSelector:
      matchExpressions:
        - {key: vramshare.io/reservation, operator: DoesNotExist}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
    # Another webhook may add a container, or a device.
    reinvocationPolicy: IfNeeded
  # A second apply of a pod's file must not undo what these hooks wrote, and a debugging container must get no card.
  - name: updates.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: {{ .Release.Namespace }}
        path: /updates
    namespaceSelector:
      matchExpressions:
        - {key: vramshare.io/enabled, operator: In, values: ["true"]}
    rules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, pods/ephemeralcontainers]}
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
    matchConditions:
      - name: changes-the-spec-or-the-request
        expression: |-
          object.spec != oldObject.spec ||
          has(oldObject.metadata.labels) && "vramshare.io/reservation" in oldObject.metadata.labels && (
            ["labels", "annotations"].exists(map,
              map in object.metadata && object.metadata[map].exists(key,
                key.matches("^(vramshare.io/|sharedgpu/|nvidia.com/|hami.io/|gpu-)") &&
                !key.matches("/(gpu-uuid|gpu-index|reserved-node)$") &&
                !(map in oldObject.metadata && key in oldObject.metadata[map] &&
                  oldObject.metadata[map][key] == object.metadata[map][key]))))
  {{- $bindings := dict "bindings" "In" }}
  {{- if .Values.migration.enabled }}{{ $_ := set $bindings "migration-bindings" "NotIn" }}{{ end }}
  {{- range $name, $operator := $bindings }}
  {{- range $queued := list false true }}
  {{- if $queued }}
  # Only a few pods are sent to a node at once. The hook above labels the binds that must wait longer for their turn.
  {{- else }}
  # The kubelet fails a pod for good that reaches it while its agent is down, or that has lost its reservation.
  # A Binding does not say whether its pod shares, so this hook sees them all, and fails open.
  {{- end }}
  - name: {{ ternary "queued-" "" $queued }}{{ $name }}.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: {{ $.Release.Namespace }}
        path: /bindings{{ ternary "/queued" "" $queued }}
    namespaceSelector:
      matchExpressions:
        - {key: vramshare.io/enabled, operator: {{ $operator }}, values: ["true"]}
        {{- if eq $operator "NotIn" }}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ quote $.Release.Namespace }}]}
        {{- end }}
    {{- if $queued }}
    objectSelector:
      matchExpressions:
        - {key: vramshare.io/queued, operator: Exists}
    {{- end }}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods/binding]}
    failurePolicy: {{ ternary "Fail" "Ignore" $queued }}
    timeoutSeconds: {{ ternary 8 2 $queued }}
    sideEffects: None
  {{- end }}
  {{- end }}
