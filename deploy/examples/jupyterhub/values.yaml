# These are values for JupyterHub's Helm chart. Label its namespace vramshare.io/enabled=true.
hub:
  # A server that waits five minutes for GPU memory counts as a failure, and by default five in a row restart the hub.
  consecutiveFailureLimit: 0
singleuser:
  profileList:
    - display_name: GPU
      description: You get 2 GiB of GPU memory, and up to 12 GiB while it is free.
      default: true
      kubespawner_override:
        # Only the guarantee is booked, so many notebooks fit on one card.
        extra_resource_guarantees:
          vramshare.io/gpu-mem: 2Gi
        # The rest is borrowed. A pod that a PodDisruptionBudget selects may not borrow, so give these pods none.
        extra_resource_limits:
          vramshare.io/gpu-mem: 12Gi
    - display_name: No GPU
