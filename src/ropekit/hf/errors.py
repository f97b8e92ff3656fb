"""The exceptions that `ropekit.hf` raises when it cannot be sure of a right result."""

from ..patching.report import PatchError

__all__ = ["AngleMismatch", "PatchError"]


class AngleMismatch(PatchError):
    """A rotary module gives other angles than the model's config describes."""
