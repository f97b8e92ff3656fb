"""Importing this registers the operator `ropekit::rotate`, which `torch.export.load` needs for a saved program."""

from .backends.torch import operator  # noqa: F401

__all__: list[str] = []
