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
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-agent
  labels:
    app.kubernetes.io/name: vramshare
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: vramshare-agent
  validationActions: [Deny]
