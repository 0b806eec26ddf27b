apiVersion: v2
name: vramshare
description: Share NVIDIA GPUs between pods by memory, with the cluster's own scheduler
type: application
version: 0.1.0
appVersion: 0.1.0
# The suffix admits versions such as v1.31.2-eks-7f9249a.
kubeVersion: ">=1.29.0-0"
keywords: [gpu, nvidia, gpu-sharing, device-plugin]
