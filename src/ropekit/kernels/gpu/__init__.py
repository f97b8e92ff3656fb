"""The Triton kernel, for CUDA and ROCm. `launch` runs on the host, and the other modules on the device."""
