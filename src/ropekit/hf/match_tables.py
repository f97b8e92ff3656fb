"""Finds the `Rope`, and the form of tables, that reproduce what a model's rotary module returns."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..rope import Rope
from .classes import stock_class
from .tables import FORMS, Source, Tables, arrange

# Near position 0 a float32 sine holds its frequency to a few parts in 1e7, however slow. Scalings that models compute
# in float32 lose two digits more.
_FREQUENCY_ERROR = 1e-4
_LAST = 7


def layer_types(module: nn.Module) -> Sequence[str | None]:
    kinds = getattr(module, "rope_type", None)
    typed = "layer_type" in inspect.signature(stock_class(module).forward).parameters and isinstance(kinds, dict)
    return list(kinds or ()) if typed else [None]


def match(
    module: nn.Module, config: Any, layer_type: str | None, ropes: Sequence[Rope], max_length: int | None
) -> Tables | None:
    for rope in ropes:
        own = _OwnTables(module, config, layer_type)
        if own.merges_axes and not rope.axes:
            continue
        rope = rope if own.merges_axes else replace(rope, axes=None)
        sources = [Source(Tables(rope, form, sign, False)) for form, sign in product(FORMS, (1, -1))]
        trained = sources[0].trained_length
        # Rising, because transformers remembers the longest.
        for length in (0, trained, trained + 1, 4 * trained) if trained else (0, max_length or 0):
            ids = own.position_ids(sources[0].axes, length)
            theirs = own(ids)
            sources = [source for source in sources if _agree(theirs, source, ids)]
            if not sources:
                break
        else:
            narrow = _parts(own(ids, torch.bfloat16))[0].dtype == torch.bfloat16
            return Tables(rope, sources[0].form, sources[0].sign, narrow)
    return None


class _OwnTables:
    """The model's own code, run on the CPU on a copy of its module: a call may change the module's frequencies."""

    def __init__(self, module: nn.Module, config: Any, layer_type: str | None) -> None:
        cls = stock_class(module)
        self.arguments = () if layer_type is None else (layer_type,)
        self.module = object.__new__(cls)
        vars(self.module).update(vars(module))
        built = {}
        with suppress(TypeError):  # a class that is not built from a config
            built = dict(cls(getattr(module, "config", config)).named_buffers())
        vars(self.module)["_buffers"] = {
            name: _unrounded(buffer, built.get(name)) for name, buffer in module.named_buffers(remove_duplicate=False)
        }
        self.merges_axes = self._shape((1, 2, 5)) == (2, 5)
        self.needs_axes = self._shape((2, 5)) is None

    def __call__(self, ids: Tensor, dtype: torch.dtype = torch.float32) -> Any:
        return type(self.module).forward(self.module, torch.zeros(1, 1, 1, dtype=dtype), ids, *self.arguments)

    def position_ids(self, axes: int, length: int) -> Tensor:
        """Small positions that differ by row and axis, and a last one that sets the length."""
        rows = axes or (3 if self.needs_axes else 1)
        ids = (torch.arange(rows)[:, None, None] * 3 + torch.arange(18).view(2, 9)) % (_LAST + 1)
        ids[..., -1] = max(length - 1, _LAST)
        return ids if axes or self.needs_axes else ids[0]

    def _shape(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        with suppress(RuntimeError, IndexError, ValueError):
            return tuple(_parts(self(torch.zeros(shape, dtype=torch.int64)))[0].shape[:-1])
        return None


def _unrounded(buffer: Tensor, built: Tensor | None) -> Tensor:
    """A copy of the buffer; or the one that its class builds, if this is that after a cast to half precision."""
    if built is None or built.shape != buffer.shape:
        return buffer.detach().to("cpu", copy=True)
    if buffer.is_meta:
        return built
    copy = buffer.detach().cpu().to(built.dtype, copy=True)
    was_cast = any(torch.equal(copy, copy.to(half).to(copy.dtype)) for half in (torch.bfloat16, torch.float16))
    return built if was_cast and torch.allclose(copy, built, rtol=2**-7, atol=2**-24) else copy


def _parts(tables: Any) -> tuple[Tensor, ...]:
    if isinstance(tables, Tensor):
        return (tables.real, tables.imag) if tables.is_complex() else (tables,)
    return tuple(tables)


def _agree(theirs: Any, source: Source, ids: Tensor) -> bool:
    ours = source(torch.zeros((), dtype=torch.float64), ids)
    if isinstance(theirs, Tensor) != isinstance(ours, Tensor):
        return False
    rope = source.short
    of_sin = _FREQUENCY_ERROR * _LAST * rope.attention_factor * torch.from_numpy(rope.frequencies()).abs() + 1e-11
    bounds = _parts(arrange(source.form, of_sin + 2e-6 * rope.attention_factor, of_sin))
    theirs, ours = _parts(theirs), _parts(ours)
    return [t.shape for t in theirs] == [t.shape for t in ours] and all(
        bool(((a - b).abs()[..., :-1, :] <= bound).all()) for a, b, bound in zip(theirs, ours, bounds, strict=True)
    )
