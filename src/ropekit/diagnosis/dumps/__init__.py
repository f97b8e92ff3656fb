"""`diagnose_arrays`: measures a RoPE from its input and output in one call, whatever those were."""
