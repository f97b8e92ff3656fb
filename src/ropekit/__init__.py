"""Rotary Position Embedding: exact at any position, as fast as a copy, and read from any model's config."""

from . import axes, scaling
from .configs.description import ConfigError
from .rope import Rope, rotate

__all__ = ["ConfigError", "Rope", "axes", "rotate", "scaling"]
