"""Finds the `Rope`, and the form of tables, that reproduce what a model's rotary module returns."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..patching.columns import FORMS, arrange
from ..patching.origin import is_from
from ..rope import Rope
from .classes import stock_class
from .tables import TableMaker, Tables

# The relative error that a stock module's float32 angles may have. Scalings that blend two frequencies lose about two
# digits. The fastest pair is never blended, and its tighter bound shows a long position that is off by only one.
ANGLE_ERROR = 1e-4
_FASTEST_ANGLE_ERROR = 2e-6
_LAST_SMALL_POSITION = 7
_MAX_TOKENS = 2**18


def layer_types(module: nn.Module) -> Sequence[str | None]:
    """The values that the module's `layer_type` argument takes, or only None if it has no such argument."""
    types = getattr(module, "rope_type", None)
    typed = "layer_type" in inspect.signature(stock_class(module).forward).parameters and isinstance(types, dict)
    return list(types or ()) if typed else [None]


def match(
    module: nn.Module, config: Any, layer_type: str | None, ropes: Sequence[Rope], max_length: int | None
) -> Tables | None:
    """The first of `ropes` that gives the module's tables in short and in long calls, or None."""
    for rope in ropes:
        stock = _StockModule(module, config, layer_type)
        if stock.merges_axes and not rope.axes:
            continue
        if tables := _match_rope(stock, rope if stock.merges_axes else replace(rope, axes=None), max_length or 0):
            return tables
    return None


def is_rounded(frequencies: Tensor, exact: Tensor) -> bool:
    """Whether `frequencies` are what a cast to half precision, such as `model.bfloat16()`, leaves of `exact`."""
    was_cast = any(torch.equal(frequencies, frequencies.to(half).to(exact)) for half in (torch.bfloat16, torch.float16))
    return was_cast and torch.allclose(frequencies, exact, rtol=2**-7, atol=2**-24)


def cpu_copy(module: nn.Module, config: Any) -> Any:
    """A stock copy of a rotary module on the CPU. A call may change `inv_freq`, so the module itself is never run."""
    cls = stock_class(module)
    copy = object.__new__(cls)
    config = deepcopy(getattr(module, "config", config))  # transformers fills in a config's missing keys
    vars(copy).update(vars(module), config=config)
    built = {}
    with suppress(TypeError):  # a class that is not built from a config
        built = dict(cls(config).named_buffers())
    vars(copy)["_buffers"] = {
        name: _uncast(buffer, built.get(name)) for name, buffer in module.named_buffers(remove_duplicate=False)
    }
    return copy


class _StockModule:
    """Runs the model's own code for one type of layer."""

    def __init__(self, module: nn.Module, config: Any, layer_type: str | None) -> None:
        self.is_custom = not is_from("transformers", stock_class(module))
        self.arguments = () if layer_type is None else (layer_type,)
        self.module = cpu_copy(module, config)
        # M-RoPE modules take position_ids as (axes, batch, tokens). Most merge the axes into one table.
        self.merges_axes = self._table_shape((1, 2, 5)) == (2, 5)
        self.needs_axes = self._table_shape((2, 5)) is None

    def __call__(self, ids: Tensor, dtype: torch.dtype = torch.float32) -> Any:
        x = torch.zeros(*ids.shape[-2:], 1, dtype=dtype)
        return type(self.module).forward(self.module, x, ids, *self.arguments)

    def position_ids(self, axes: int, length: int) -> Tensor:
        """A sample of the positions below `length`: small ones that differ by row and axis, then ever larger ones."""
        rows = axes or (3 if self.needs_axes else 1)
        small = (torch.arange(rows)[:, None, None] * 3 + torch.arange(18).view(2, 9)) % (_LAST_SMALL_POSITION + 1)
        large = (length * torch.logspace(-15, 0, 16, base=2**0.5, dtype=torch.float64)).long()
        ids = torch.cat([small, large.expand(rows, 2, -1)], -1).clamp(max=length - 1)
        return ids if axes or self.needs_axes else ids[0]

    def in_full_call(self, ids: Tensor, length: int) -> tuple[Tensor, ...]:
        """The tables for the first row of `ids`, taken from the end of a call that really has `length` tokens."""
        filler = torch.arange(max(min(length, _MAX_TOKENS) - ids.shape[-1], 0)).expand(*ids.shape[:-2], 1, -1)
        tables = _parts(self(torch.cat([filler, ids[..., :1, :]], -1)))
        return tuple(table[..., filler.shape[-1] :, :] for table in tables)

    def _table_shape(self, ids_shape: tuple[int, ...]) -> tuple[int, ...] | None:
        with suppress(RuntimeError, IndexError, ValueError):
            return tuple(_parts(self(torch.zeros(ids_shape, dtype=torch.int64)))[0].shape[:-1])
        return None


def _match_rope(stock: _StockModule, rope: Rope, max_length: int) -> Tables | None:
    makers = [TableMaker(Tables(rope, form, sign, False)) for form, sign in product(FORMS, (1, -1))]
    axes, trained = makers[0].axes, makers[0].trained_length
    far = min(8 * max(trained, max_length, 2**14), 2**24)
    # Short lengths first: transformers' dynamic NTK keeps the frequencies of its longest call.
    for length in sorted({2, trained, trained + 1, max_length, 2 * max_length, far} - {0, 1}):
        ids = stock.position_ids(axes, length)
        try:
            theirs = stock(ids)
        except IndexError:
            if length > max(max_length, 2):  # a precomputed table, such as GPT-J's, has ended
                break
            raise
        fixed = rope.for_length(length)
        makers = [maker for maker in makers if _same_form(theirs, maker) and _agree(_parts(theirs), maker, fixed, ids)]
        if not makers:
            return None
        # transformers' own modules look at the positions alone. Other code may also count the tokens.
        if stock.is_custom and not _agree(stock.in_full_call(ids, length), makers[0], fixed, ids[..., :1, :]):
            return None
    follows_dtype = _parts(stock(stock.position_ids(axes, 2), torch.bfloat16))[0].dtype == torch.bfloat16
    return Tables(rope, makers[0].form, makers[0].sign, follows_dtype)


def _uncast(buffer: Tensor, built: Tensor | None) -> Tensor:
    """A CPU copy of the buffer; or the newly `built` one, if the buffer has no data or was only rounded by a cast."""
    if built is None or built.shape != buffer.shape:
        return buffer.detach().to("cpu", copy=True)
    if buffer.is_meta:
        return built
    copy = buffer.detach().cpu().to(built.dtype, copy=True)
    return built if is_rounded(copy, built) else copy


def _parts(tables: Any) -> tuple[Tensor, ...]:
    """The real tensors in a rotary module's result."""
    if isinstance(tables, Tensor):
        return (tables.real, tables.imag) if tables.is_complex() else (tables,)
    return tuple(tables)


def _same_form(theirs: Any, maker: TableMaker) -> bool:
    return isinstance(theirs, Tensor) == (maker.form == "complex")


def _agree(theirs: tuple[Tensor, ...], maker: TableMaker, rope: Rope, ids: Tensor) -> bool:
    """Whether the stock tables are the exact ones, but for float32's error, which grows with the angle."""
    ours = _parts(maker(torch.zeros((), dtype=torch.float64), ids))
    if [table.shape for table in theirs] != [table.shape for table in ours]:
        return False
    frequencies = torch.from_numpy(rope.frequencies()).abs()
    relative = torch.full_like(frequencies, ANGLE_ERROR)
    relative[0] = _FASTEST_ANGLE_ERROR
    positions = (ids.amax(0) if maker.axes else ids).clamp(min=_LAST_SMALL_POSITION)
    # A small angle's sine is as precise as the angle. Its cosine is near 1, so it has a rounding error besides.
    sin_bound = rope.attention_factor * positions[..., None] * frequencies * relative + 1e-11
    bounds = _parts(arrange(maker.form, sin_bound + 2e-6 * rope.attention_factor, sin_bound))
    return all(bool(((a - b).abs() <= bound).all()) for a, b, bound in zip(theirs, ours, bounds, strict=True))
