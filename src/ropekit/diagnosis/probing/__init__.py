"""`diagnose`: measures a RoPE by calling it with inputs of our choice."""
