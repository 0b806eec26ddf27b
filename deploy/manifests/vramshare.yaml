# Rendered from deploy/chart by deploy/render.sh. Do not edit.
---
# Source: vramshare/templates/webhook.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vramshare-webhook
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: vramshare
      app.kubernetes.io/component: webhook
---
# Source: vramshare/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vramshare-webhook
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
---
# Source: vramshare/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vramshare-agent
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
---
# Source: vramshare/templates/tls.yaml
# The webhook fills this in. It is listed here so that an uninstall removes it.
apiVersion: v1
kind: Secret
metadata:
  name: vramshare-webhook-self-issued
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
---
# Source: vramshare/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare-webhook
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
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
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [vramshare]
    verbs: [get, list, watch, patch]
---
# Source: vramshare/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare-agent
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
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
---
# Source: vramshare/templates/rbac.yaml
# These two are not bound to anyone. Bind them to the people who may see every namespace's shares, and their usage.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare-viewer
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [vramshare.io]
    resources: [gpunodes]
    verbs: [get, list, watch]
  # What `explain` and `simulate` need beside the role `view`.
  - {apiGroups: [""], resources: [nodes, namespaces, persistentvolumes], verbs: [get, list]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list]}
---
# Source: vramshare/templates/tenants.yaml
# Anyone who is logged in may find the webhook, and ask it about the pods and namespaces whose UIDs they know.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare-tenant
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [vramshare], verbs: [get]}
---
# Source: vramshare/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vramshare-webhook
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vramshare-webhook}
subjects:
  - {kind: ServiceAccount, name: vramshare-webhook, namespace: vramshare-system}
---
# Source: vramshare/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vramshare-agent
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vramshare-agent}
subjects:
  - {kind: ServiceAccount, name: vramshare-agent, namespace: vramshare-system}
---
# Source: vramshare/templates/tenants.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vramshare-tenant
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vramshare-tenant}
subjects:
  - {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "system:authenticated"}
---
# Source: vramshare/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vramshare-webhook
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [vramshare]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [vramshare-webhook-self-issued]
    verbs: [get, list, watch, create, update, patch]
---
# Source: vramshare/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vramshare-viewer
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [vramshare], verbs: [get]}
---
# Source: vramshare/templates/tenants.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vramshare-tenant
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
rules:
  # A question is sent with PUT. The webhook stores nothing of it, and takes reviews only by POST.
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:vramshare-webhook:https"], verbs: [get, update]}
---
# Source: vramshare/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vramshare-webhook
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vramshare-webhook}
subjects:
  - {kind: ServiceAccount, name: vramshare-webhook, namespace: vramshare-system}
---
# Source: vramshare/templates/tenants.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vramshare-tenant
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vramshare-tenant}
subjects:
  - {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "system:authenticated"}
---
# Source: vramshare/templates/tenants.yaml
# The webhook asks the agents in turn.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vramshare-webhook-usage
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vramshare-viewer}
subjects:
  - {kind: ServiceAccount, name: vramshare-webhook, namespace: vramshare-system}
---
# Source: vramshare/templates/webhook.yaml
apiVersion: v1
kind: Service
metadata:
  name: vramshare-webhook
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/component: webhook
  ports:
    - {name: https, port: 443, targetPort: https}
---
# Source: vramshare/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vramshare-agent
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vramshare
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vramshare
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: vramshare-agent
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      terminationGracePeriodSeconds: 20
      # NVML names processes by the host's PIDs. The watchdog's SIGKILL needs it too: PID 1 would ignore that.
      hostPID: true
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: vramshare.io/enabled, operator: In, values: ["true"]}
                  - {key: vramshare.io/paused, operator: NotIn, values: ["true"]}
              - matchExpressions:
                  - {key: gpushare, operator: In, values: ["true"]}
                  - {key: vramshare.io/paused, operator: NotIn, values: ["true"]}
                  - {key: vramshare.io/enabled, operator: NotIn, values: ["false"]}
              - matchExpressions:
                  - {key: SharedGPU, operator: In, values: ["true"]}
                  - {key: vramshare.io/paused, operator: NotIn, values: ["true"]}
                  - {key: vramshare.io/enabled, operator: NotIn, values: ["false"]}
      containers:
        - name: agent
          image: "localhost/vramshare:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/vramshare-agent]
          args:
            - --http-listen=0.0.0.0:8080
            - --aliyun-unit=GiB
            - --headroom=0
            - --grace-seconds=60
            - --recovery-seconds=300
            - --ignored-xids=13,31,43,45,68,109
            - "--host-state-dir=/var/lib/vramshare"
            - --memory-cap
            - --compute-shares
            - --handover=env
            - --max-accounts=200
            - --log-format=text
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: RUST_LOG
              value: "info"
            # These two ask the nvidia runtime for every card, for NVML, and for CUDA, with which the memory cap is proved.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          ports:
            - {name: http, containerPort: 8080}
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
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # The kubelet's sockets belong to root.
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/vramshare}
      volumes:
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: state
          hostPath: {path: "/var/lib/vramshare", type: DirectoryOrCreate}
---
# Source: vramshare/templates/webhook.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vramshare-webhook
  namespace: vramshare-system
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: vramshare
      app.kubernetes.io/component: webhook
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vramshare
        app.kubernetes.io/component: webhook
    spec:
      serviceAccountName: vramshare-webhook
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: vramshare
              app.kubernetes.io/component: webhook
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: vramshare
              app.kubernetes.io/component: webhook
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: webhook
          image: "localhost/vramshare:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/vramshare-webhook]
          args:
            - --listen=0.0.0.0:8443
            - --http-listen=0.0.0.0:8080
            - --replicas=2
            - --scheduler-name=default-scheduler
            - --aliyun-unit=GiB
            - --policy=fragmentation
            - --agent-http-port=8080
            - --enforcement=protect
            - --memory-cap
            - --compute-shares
            - --claim-after=300s
            - --evict-from-failed-cards=replaceable
            - --drain-seconds=5
            - --log-format=text
            - --tls-lifetime=8760h
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: RUST_LOG
              value: "info"
          ports:
            - {name: https, containerPort: 8443}
            - {name: http, containerPort: 8080}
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
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
# Source: vramshare/templates/flow-schema.yaml
# A create holds its seat in the API server until its reservation is written. At the level that operators' accounts share, a
# burst of their creates would leave that write none.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: vramshare-webhook
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
spec:
  priorityLevelConfiguration: {name: workload-high}
  matchingPrecedence: 1000
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: vramshare-webhook, namespace: vramshare-system}
      resourceRules:
        - {apiGroups: [vramshare.io], resources: [gpunodes], verbs: [get, update], clusterScope: true}
        - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], namespaces: ["vramshare-system"]}
---
# Source: vramshare/templates/webhook-configuration.yaml
# No caBundle here: the webhook or cert-manager sets it, and an upgrade leaves alone what it does not name.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: vramshare
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
webhooks:
  - name: pods.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: vramshare-system
        path: /mutate
    namespaceSelector:
      matchExpressions:
        - key: vramshare.io/enabled
          operator: In
          values: ["true"]
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    failurePolicy: Fail
    timeoutSeconds: 10
    sideEffects: NoneOnDryRun
    reinvocationPolicy: IfNeeded
    matchConditions:
      - name: asks-to-share
        expression: |-
          [object].exists(p,
            has(p.metadata) && (
              has(p.metadata.labels) && p.metadata.labels.exists(key,
                (key.startsWith("vramshare.io/") || key.startsWith("sharedgpu/")) &&
                  !key.matches("^(vramshare.io/enabled|sharedgpu/(gpu_model|priority|group_(name|headcount|threshold)))$") &&
                  !p.metadata.labels[key].matches("^0+([.]0*)?%?$")) ||
              has(p.metadata.annotations) && p.metadata.annotations.exists(key,
                (key.startsWith("vramshare.io/")) &&
                  !key.matches("^vramshare.io/(containers|(avoid-)?(models|uuids)|policy|isolated|latency|group(-size|-allows)?|compute(-limit)?)$") &&
                  !p.metadata.annotations[key].matches("^0+([.]0*)?%?$"))) ||
            has(p.spec) && ["containers", "initContainers"].exists(list,
              list in p.spec && p.spec[list] != null && p.spec[list].exists(c,
                has(c.resources) && ["limits", "requests"].exists(side,
                  side in c.resources && c.resources[side].exists(key,
                    (key.startsWith("vramshare.io/") || key in ["aliyun.com/gpu-mem","aliyun.com/gpu-count"]) && c.resources[side][key] != "0")))))
  - name: workloads.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: vramshare-system
        path: /workloads
    namespaceSelector:
      matchExpressions:
        - key: vramshare.io/enabled
          operator: In
          values: ["true"]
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
            has(p.metadata) && (
              has(p.metadata.labels) && p.metadata.labels.exists(key,
                (key.startsWith("vramshare.io/") || key.startsWith("sharedgpu/"))) ||
              has(p.metadata.annotations) && p.metadata.annotations.exists(key,
                (key.startsWith("vramshare.io/")))) ||
            has(p.spec) && ["containers", "initContainers"].exists(list,
              list in p.spec && p.spec[list] != null && p.spec[list].exists(c,
                has(c.resources) && ["limits", "requests"].exists(side,
                  side in c.resources && c.resources[side].exists(key,
                    (key.startsWith("vramshare.io/") || key in ["aliyun.com/gpu-mem","aliyun.com/gpu-count"]) && c.resources[side][key] != "0")))))
  - name: guard.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: vramshare-system
        path: /guard
    namespaceSelector:
      matchExpressions:
        - key: vramshare.io/enabled
          operator: NotIn
          values: ["true"]
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    failurePolicy: Fail
    timeoutSeconds: 10
    sideEffects: None
    matchConditions:
      - name: asks-to-share
        expression: |-
          [object].exists(p,
            has(p.metadata) && (
              has(p.metadata.labels) && p.metadata.labels.exists(key,
                (key.startsWith("vramshare.io/") || key.startsWith("sharedgpu/")) &&
                  !key.matches("^(vramshare.io/enabled|sharedgpu/(gpu_model|priority|group_(name|headcount|threshold)))$") &&
                  !p.metadata.labels[key].matches("^0+([.]0*)?%?$")) ||
              has(p.metadata.annotations) && p.metadata.annotations.exists(key,
                (key.startsWith("vramshare.io/")) &&
                  !key.matches("^vramshare.io/(containers|(avoid-)?(models|uuids)|policy|isolated|latency|group(-size|-allows)?|compute(-limit)?)$") &&
                  !p.metadata.annotations[key].matches("^0+([.]0*)?%?$"))) ||
            has(p.spec) && ["containers", "initContainers"].exists(list,
              list in p.spec && p.spec[list] != null && p.spec[list].exists(c,
                has(c.resources) && ["limits", "requests"].exists(side,
                  side in c.resources && c.resources[side].exists(key,
                    (key.startsWith("vramshare.io/") || key in ["aliyun.com/gpu-mem","aliyun.com/gpu-count"]) && c.resources[side][key] != "0")))))
  - name: system-guard.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: vramshare-system
        path: /guard
    namespaceSelector:
      matchExpressions:
        - key: vramshare.io/enabled
          operator: NotIn
          values: ["true"]
        - {key: kubernetes.io/metadata.name, operator: In, values: [kube-system]}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    # Nothing of ours may hold up a pod of kube-system.
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
    matchConditions:
      - name: asks-to-share
        expression: |-
          [object].exists(p,
            has(p.metadata) && (
              has(p.metadata.labels) && p.metadata.labels.exists(key,
                (key.startsWith("vramshare.io/") || key.startsWith("sharedgpu/")) &&
                  !key.matches("^(vramshare.io/enabled|sharedgpu/(gpu_model|priority|group_(name|headcount|threshold)))$") &&
                  !p.metadata.labels[key].matches("^0+([.]0*)?%?$")) ||
              has(p.metadata.annotations) && p.metadata.annotations.exists(key,
                (key.startsWith("vramshare.io/")) &&
                  !key.matches("^vramshare.io/(containers|(avoid-)?(models|uuids)|policy|isolated|latency|group(-size|-allows)?|compute(-limit)?)$") &&
                  !p.metadata.annotations[key].matches("^0+([.]0*)?%?$"))) ||
            has(p.spec) && ["containers", "initContainers"].exists(list,
              list in p.spec && p.spec[list] != null && p.spec[list].exists(c,
                has(c.resources) && ["limits", "requests"].exists(side,
                  side in c.resources && c.resources[side].exists(key,
                    (key.startsWith("vramshare.io/") || key in ["aliyun.com/gpu-mem","aliyun.com/gpu-count"]) && c.resources[side][key] != "0")))))
  - name: workloads-guard.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: vramshare-system
        path: /workloads/guard
    namespaceSelector:
      matchExpressions:
        - key: vramshare.io/enabled
          operator: NotIn
          values: ["true"]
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
            has(p.metadata) && (
              has(p.metadata.labels) && p.metadata.labels.exists(key,
                (key.startsWith("vramshare.io/") || key.startsWith("sharedgpu/"))) ||
              has(p.metadata.annotations) && p.metadata.annotations.exists(key,
                (key.startsWith("vramshare.io/")))) ||
            has(p.spec) && ["containers", "initContainers"].exists(list,
              list in p.spec && p.spec[list] != null && p.spec[list].exists(c,
                has(c.resources) && ["limits", "requests"].exists(side,
                  side in c.resources && c.resources[side].exists(key,
                    (key.startsWith("vramshare.io/") || key in ["aliyun.com/gpu-mem","aliyun.com/gpu-count"]) && c.resources[side][key] != "0")))))
  # A pod that asks for no GPU would get every card of its node from a CUDA image, and would stay Pending if it names a
  # scheduler that is gone. This hook fails open, so that an outage stops no such pod.
  - name: no-share.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: vramshare-system
        path: /scheduler
    namespaceSelector:
      matchExpressions:
        - {key: vramshare.io/enabled, operator: In, values: ["true"]}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: ["vramshare-system"]}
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
        namespace: vramshare-system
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
  # The kubelet fails a pod for good that reaches it while its agent is down, or that has lost its reservation.
  # A Binding does not say whether its pod shares, so this hook sees them all, and fails open.
  - name: bindings.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: vramshare-system
        path: /bindings
    namespaceSelector:
      matchExpressions:
        - {key: vramshare.io/enabled, operator: In, values: ["true"]}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods/binding]}
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
  # Only a few pods are sent to a node at once. The hook above labels the binds that must wait longer for their turn.
  - name: queued-bindings.vramshare.io
    admissionReviewVersions: [v1]
    clientConfig:
      service:
        name: vramshare-webhook
        namespace: vramshare-system
        path: /bindings/queued
    namespaceSelector:
      matchExpressions:
        - {key: vramshare.io/enabled, operator: In, values: ["true"]}
    objectSelector:
      matchExpressions:
        - {key: vramshare.io/queued, operator: Exists}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods/binding]}
    failurePolicy: Fail
    timeoutSeconds: 8
    sideEffects: None
