# k3s and RKE2 with the driver and the NVIDIA container toolkit on the host. runc stays the default runtime.
runtimeClassName: nvidia
