"""Exact cos and sin tables, in the form in which a model's rotary module returns its own."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..patching.columns import arrange
from ..rope import Rope
from ..scaling import DynamicNTK, LongRope

_UNROUNDED = "_ropekit_unrounded"


class Tables(NamedTuple):
    """What one rotary module returns for one type of layer. Pickles hold the fields in this order."""

    rope: Rope
    form: str
    """One of `columns.FORMS`."""
    sign: int
    """Multiplies sin. A model that rotates backwards may negate sin here, or in the function that applies it."""
    follows_dtype: bool
    """Whether the tables take the dtype of half-precision hidden states, instead of staying float32."""


def unrounded(table: Tensor) -> Tensor:
    """The float32 table that a half-precision one was rounded from; or itself, if it was copied or edited since."""
    if not hasattr(table, _UNROUNDED):
        return table
    counts_edits = not torch.compiler.is_compiling() and not table.is_inference()
    return table if counts_edits and table._version else getattr(table, _UNROUNDED)


def rounded(table: Tensor, dtype: torch.dtype) -> Tensor:
    """A stock layer needs tables in the model's dtype, and the kernel wants float32. So the one carries the other."""
    half = table.to(dtype)
    setattr(half, _UNROUNDED, table)
    return half


class TableMaker:
    """Stands in for a rotary module's `forward`.

    It holds no tensor, so casting or moving the model does not affect it. It never reads a position on the host, so
    `torch.compile` and CUDA graphs can capture it.
    """

    def __init__(self, tables: Tables) -> None:
        rope, self.form, self.sign, self.follows_dtype = tables
        scaling = rope.scaling
        self.axes = len(rope.axes.pairs) if rope.axes else 0
        self.axis_of_pair = rope.axes._coordinates() if rope.axes else (0,)
        self.trained_length = scaling.trained_length if isinstance(scaling, DynamicNTK | LongRope) else 0
        self.short = rope.for_length(1)
        self.long = rope.for_length(self.trained_length + 1) if isinstance(scaling, LongRope) else None
        self.ntk_per_token = scaling.factor / scaling.trained_length if isinstance(scaling, DynamicNTK) else 0.0
        self.unscaled = tuple(replace(rope, scaling=None).frequencies().tolist()) if self.ntk_per_token else ()

    def __call__(self, x: Tensor, position_ids: Tensor) -> Any:
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        positions = position_ids.to(x.device)
        if self.axes:
            positions = positions.expand(self.axes, -1, -1).movedim(0, -1)
        if self.ntk_per_token:
            cos, sin = self._dynamic_ntk(positions, dtype)
        else:
            cos, sin = self._fixed(self.short, positions, dtype)
        if self.long is not None:
            is_long = positions.max() >= self.trained_length
            long_cos, long_sin = self._fixed(self.long, positions, dtype)
            cos, sin = torch.where(is_long, long_cos, cos), torch.where(is_long, long_sin, sin)
        tables = arrange(self.form, cos, sin if self.sign > 0 else -sin)
        if self.follows_dtype and x.dtype != dtype:
            return rounded(tables[0], x.dtype), rounded(tables[1], x.dtype)
        return tables

    def _fixed(self, rope: Rope, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return rope.cos_sin(coords=positions, dtype=dtype) if self.axes else rope.cos_sin(positions, dtype=dtype)

    def _dynamic_ntk(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`DynamicNTK.for_length` computed on the device, since each length has its own frequencies.

        In float64 the angles are good to 1e-6 up to 2**31. Apple's GPUs lack float64, so there the CPU does it.
        """
        wide = (positions.cpu() if positions.is_mps else positions).double()
        factor = 1 + (wide.max() + 1 - self.trained_length).clamp(min=0) * self.ntk_per_token
        unscaled = wide.new_tensor(self.unscaled)
        frequencies = unscaled / factor ** torch.linspace(0, 1, len(unscaled), dtype=wide.dtype, device=wide.device)
        angles = (wide[..., list(self.axis_of_pair)] if self.axes else wide[..., None]) * frequencies
        return angles.cos().to(dtype).to(positions.device), angles.sin().to(dtype).to(positions.device)
