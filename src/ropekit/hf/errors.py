"""The exceptions that `ropekit.hf` raises when it cannot be sure of a right result."""


class PatchError(ValueError):
    """A model or its cache cannot be changed safely. The message says why, and both are left as they were."""


class AngleMismatch(PatchError):
    """A rotary module gives other angles than the model's config describes."""
