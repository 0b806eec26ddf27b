# EKS with the AL2023 NVIDIA image, where nvidia is the default runtime.
sharingTolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
