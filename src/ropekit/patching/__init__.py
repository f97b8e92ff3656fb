"""What `ropekit.hf` and `ropekit.diffusers` share. It needs PyTorch, but neither of their libraries."""
