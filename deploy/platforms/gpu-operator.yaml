# Nodes that NVIDIA's GPU Operator sets up, installed with cdi.enabled=false and its device plugin off on them.
# The nvidia runtime knows where the Operator put the driver, so the agent needs no driverRoot.
runtimeClassName: nvidia
sharingTolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
