"""Saves the copy with which a processor joins its text and image tokens.

The kernel writes each stream's queries into its part of one buffer. When the processor then calls `torch.cat` on those
parts, it gets the buffer.
"""

from typing import Any

import torch
from torch import Tensor

LEAST_SIZE = 2**16
"""With fewer numbers than this, the copy is quicker than the Python that would save it."""


class _Part(Tensor):
    """A run of tokens of `whole`, from `start`. Every function but that `torch.cat` takes it as a plain tensor."""

    whole: Tensor
    start: int

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.cat and len(args) == 1 and kwargs == {"dim": 1} and len(args[0]) == 2:
            first, second = args[0]
            if type(first) is type(second) is cls and first.whole is second.whole and first.start < second.start:
                return first.whole
        return Tensor.__torch_function__(function, (), args, kwargs)


def part(tokens: Tensor, whole: Tensor, start: int) -> Tensor:
    """Marks `tokens` as one of the two views that make up `whole`."""
    marked: _Part = tokens.as_subclass(_Part)
    marked.whole, marked.start = whole, start
    return marked
