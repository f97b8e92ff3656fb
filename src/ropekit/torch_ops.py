"""Importing this registers ropekit's operators, which `torch.export.load` needs for a saved program."""

from .backends.torch import operators  # noqa: F401

__all__: list[str] = []
