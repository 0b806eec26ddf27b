apiVersion: v1
kind: Namespace
metadata:
  name: vramshare-system
  labels:
    # The agent uses host folders and the host's PIDs.
    pod-security.kubernetes.io/enforce: privileged
