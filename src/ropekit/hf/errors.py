"""The refusal."""


class PatchError(ValueError):
    """A model cannot be patched, or restored, for certain. It is left as it was."""
