# `kubectl apply -k deploy`: the chart's defaults, without Helm. For Kubernetes 1.30 and later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - chart/crds/gpunodes.yaml
  - manifests/namespace.yaml
  - manifests/vramshare.yaml
  - manifests/agent-policy.yaml
images:
  - name: localhost/vramshare
    # Put your image here.
    newName: localhost/vramshare
