"""Exact cos and sin, in the form in which a model's rotary module returns its own."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rope import Rope
from ..scaling import DynamicNTK, LongRope

FORMS = ("halves", "neighbours", "once", "swapped", "complex")
"""`(cos, sin)` with the pairs' columns as `abab`, `aabb` or `ab`; `(sin, cos)` as `ab`; or `cos + i sin`."""


class Tables(NamedTuple):
    """What one rotary module returns for one kind of layer. Pickles hold the fields in this order."""

    rope: Rope
    form: str
    sign: int
    """Multiplies sin. Some models keep their direction in the tables, others in the function that applies them."""
    narrow: bool
    """Whether the tables take the dtype of half-precision hidden states."""


def arrange(form: str, cos: Tensor, sin: Tensor) -> Any:
    if form == "halves":
        return torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
    if form == "neighbours":
        return cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    if form == "complex":
        return torch.complex(cos, sin)
    return (sin, cos) if form == "swapped" else (cos, sin)


class Source:
    """Makes the tables. It holds no tensor, so casts and moves pass it by, and never reads a position on the host."""

    def __init__(self, tables: Tables) -> None:
        rope, self.form, self.sign, self.narrow = tables
        self.axes = len(rope.axes.pairs) if rope.axes else 0
        self.short = rope.for_length(1)
        scaling = rope.scaling
        self.trained_length = scaling.trained_length if isinstance(scaling, DynamicNTK | LongRope) else 0
        self.long = rope.for_length(self.trained_length + 1) if isinstance(scaling, LongRope) else None
        self.growth = scaling.factor / scaling.trained_length if isinstance(scaling, DynamicNTK) else None
        self.frequencies = tuple(replace(rope, scaling=None).frequencies().tolist()) if self.growth else ()
        self.coordinates = rope.axes._coordinates() if rope.axes else (0,)

    def __call__(self, x: Tensor, position_ids: Tensor) -> Any:
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        places = position_ids.to(x.device)
        if self.axes:
            places = places.expand(self.axes, -1, -1).movedim(0, -1)
        cos, sin = self._dynamic(places, dtype) if self.growth else self._fixed(self.short, places, dtype)
        if self.long is not None:
            past = places.max() >= self.trained_length
            long_cos, long_sin = self._fixed(self.long, places, dtype)
            cos, sin = torch.where(past, long_cos, cos), torch.where(past, long_sin, sin)
        if self.sign < 0:
            sin = -sin
        if self.narrow:
            cos, sin = cos.to(x.dtype), sin.to(x.dtype)
        return arrange(self.form, cos, sin)

    def _fixed(self, rope: Rope, places: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return rope.cos_sin(coords=places, dtype=dtype) if self.axes else rope.cos_sin(places, dtype=dtype)

    def _dynamic(self, places: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`DynamicNTK.for_length` on the device. Each length has its own frequencies, so no phases can be made ahead.

        In float64 the angles are good to 1e-6 up to 2**31. Apple's GPUs lack float64, so there the CPU does it.
        """
        wide = (places.cpu() if places.is_mps else places).double()
        factor = 1 + (wide.max() + 1 - self.trained_length).clamp(min=0) * (self.growth or 0.0)
        plain = wide.new_tensor(self.frequencies)
        frequencies = plain / factor ** torch.linspace(0, 1, len(plain), dtype=wide.dtype, device=wide.device)
        angles = (wide[..., list(self.coordinates)] if self.axes else wide[..., None]) * frequencies
        return angles.cos().to(dtype).to(places.device), angles.sin().to(dtype).to(places.device)
