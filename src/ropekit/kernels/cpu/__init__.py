"""The fused CPU kernel, compiled by Numba on first use and kept on disk."""
