"""Moved to `find`."""

from .find import TextModel, pretrained

__all__ = ["TextModel", "pretrained"]
