# Rendered from deploy/chart by deploy/render.sh. Do not edit.
---
# Source: vramshare/templates/agent-policy.yaml
# RBAC cannot tell one agent from another, but a pod's token names its node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-agent
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [vramshare.io], apiVersions: ["*"], resources: [gpunodes]}
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username == "system:serviceaccount:vramshare-system:vramshare-agent"
  validations:
    - expression: |-
        has(request.userInfo.extra) && "authentication.kubernetes.io/node-name" in request.userInfo.extra &&
          object.metadata.name in request.userInfo.extra["authentication.kubernetes.io/node-name"]
      reason: Forbidden
      message: an agent may write only the GpuNode of the node that it runs on
---
# Source: vramshare/templates/agent-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-agent-pods
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/status]}
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username == "system:serviceaccount:vramshare-system:vramshare-agent"
  variables:
    - {name: before, expression: "has(oldObject.metadata.annotations) ? oldObject.metadata.annotations : {}"}
    - {name: after, expression: "has(object.metadata.annotations) ? object.metadata.annotations : {}"}
  validations:
    - expression: |-
        has(request.userInfo.extra) && "authentication.kubernetes.io/node-name" in request.userInfo.extra &&
          has(oldObject.spec.nodeName) &&
          oldObject.spec.nodeName in request.userInfo.extra["authentication.kubernetes.io/node-name"]
      reason: Forbidden
      message: an agent may write only to the pods of the node that it runs on
    - expression: |-
        object.status == oldObject.status &&
          object.metadata.?labels == oldObject.metadata.?labels &&
          object.metadata.?finalizers == oldObject.metadata.?finalizers &&
          [variables.before, variables.after].all(annotations, annotations.all(key,
            key.startsWith("vramshare.io/") || key.startsWith("ALIYUN_COM_GPU_MEM_") ||
              variables.before[?key] == variables.after[?key]))
      reason: Forbidden
      message: an agent may change only vramshare's annotations of a pod
---
# Source: vramshare/templates/agent-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-agent
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: vramshare-agent
  validationActions: [Deny]
---
# Source: vramshare/templates/agent-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-agent-pods
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: vramshare-agent-pods
  validationActions: [Deny]
