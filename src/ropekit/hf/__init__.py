"""Exact angles and the fused kernel for one transformers model."""

from .classes import revive as _revive  # noqa: F401 (pickles of patched models name it)
from .errors import PatchError
from .patching import Report, patch, unpatch

__all__ = ["PatchError", "Report", "patch", "unpatch"]
