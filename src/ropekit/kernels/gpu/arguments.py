"""Where each argument of the Triton kernels comes from, by its name."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import triton
import triton.language as tl

from ...core.layout import ITEMSIZE
from ...core.plan import magnitude
from .. import REAL_SIZE
from .. import job as j
from ..spec import ArraySpec, Operand, Spec
from .arrays import E4M3, E5M2
from .backward import BACKWARD_RUNS
from .forward import ACROSS_HEADS, ADD_ONE, NORM

_TILE = 1024
"""Tokens times pairs: a 128-bit load of half precision for each thread."""
_FLOAT8 = {"float8_e4m3fn": E4M3.value, "float8_e5m2": E5M2.value}


def tile(head_dim: int, pairs: int | None = None) -> tuple[int, int]:
    """The tokens and the width of a tile. Without `pairs`, it is wide enough for any slice of the head."""
    width = max(triton.next_power_of_2(-(-head_dim // 2) if pairs is None else pairs), 16)
    return max(_TILE // width, 1), width


class Arguments:
    """For one launch, on q, or q and k, or q, k and v."""

    def __init__(self, spec: Spec, form: j.Format, operands: Sequence[Operand]) -> None:
        self._spec, self._format = spec, form
        self.arrays: dict[str, int] = {}
        """Indices into the call's arrays."""
        self.words = {"offset": form.offset_at, "length": form.block(operands[0].x) + j.SIZE + j.S}
        """Indices into the job."""
        self.fixed: dict[str, Any] = {}
        self.strides: list[int] = []
        """The indices of the strides that `ALIGN` must divide. It must divide `flat_weight_strides` too."""
        self.flat_weight_strides: list[int] = []
        self.table_strides: list[int] = []
        """The same for `TABLE_ALIGN`."""
        self.pair_strides: list[tuple[int, int]] = []
        """For cos and sin: the index of the stride between columns, and the size of a column."""

        norms = [operand.norm for operand in operands if operand.norm]
        backward = any(operand.normalised for operand in operands)
        self.is_plain = not (norms or spec.slots or spec.sources.cos)
        self.has_float8 = any(operand.out.dtype in _FLOAT8 for operand in operands)
        self.runs = 1 if any(norm.across_heads for norm in norms) else BACKWARD_RUNS.value if backward else None
        """Among how many programs a token's heads are shared, if that is not free to choose."""
        for name, operand in zip("qkv", operands, strict=False):
            self._add_operand(name, operand)
        self._add_sources()
        self._add_shape(operands[0], bool(norms), backward)
        if spec.slots:
            self._add_array("slots", spec.slots, ("row", "token"))
            pool = form.block(operands[1].out) + j.SIZE
            self.words |= {"pages": pool + j.B, "page_size": pool + j.S}
            self.fixed["V_HEAD_DIM"] = operands[2].x.shape[-1]

    def _add_array(
        self, name: str, port: ArraySpec | None, axes: Sequence[str] = ("row", "token", "head")
    ) -> list[int]:
        """Returns the indices of its strides. `axes` names those along b, s and h; an empty name skips one."""
        if port is None:
            return []
        self.arrays[f"{name}_ptr"] = self._spec.arrays.index(port)
        at = self._format.block(port) + j.STRIDE
        strides = {f"{name}_{axis}_stride": at + i for i, axis in enumerate(axes) if axis}
        self.words |= strides
        return list(strides.values())

    def _add_operand(self, name: str, operand: Operand) -> None:
        for suffix, port in (("", operand.x), ("_out", operand.out), ("_input", operand.normalised)):
            self.strides += self._add_array(name + suffix, port)
        self.words[f"{name}_heads"] = self._format.block(operand.x) + j.SIZE + j.H
        self.fixed[f"{name.upper()}_FLOAT8"] = _FLOAT8.get(operand.out.dtype, 0)
        if isinstance(operand.scale, ArraySpec):
            self._add_array(f"{name}_scale", operand.scale, ())
        else:
            self.fixed[f"{name}_scale_bits"] = self._bits(operand.scale)
        if norm := operand.norm:
            flags = NORM.value + ADD_ONE.value * norm.add_one + ACROSS_HEADS.value * norm.across_heads
            self.fixed |= {f"{name.upper()}_NORM": flags, f"{name}_eps_bits": self._bits(norm.eps)}
            self.strides += self._add_array(
                f"{name}_weight", norm.weight, () if norm.across_heads else ("", "", "head")
            )
            self._add_array(f"{name}_weight_grad", operand.weight_grad, ())
            if norm.weight:
                self.fixed[f"{name.upper()}_WEIGHT_BY_HEAD"] = norm.across_heads or "h" in norm.weight.layout
            if norm.weight and norm.across_heads:
                self.flat_weight_strides.append(operand.x.shape[-1] * ITEMSIZE[norm.weight.dtype])
                self.fixed[f"{name}_weight_head_stride"] = self.flat_weight_strides[-1]

    def _add_sources(self) -> None:
        spec, sources = self._spec, self._spec.sources
        self._add_array("positions", spec.places, ("row", "token", "axis"))
        for name, port in (("offsets", sources.offset), ("boundaries", sources.cu_seqlens)):
            if port:
                self._add_array(name, port, ())
                self.words[f"{name}_stride"] = self._format.block(port) + j.STRIDE + j.S
                self.words[f"{name}_count"] = self._format.block(port) + j.SIZE + j.S
        for name, port in (("cos", sources.cos), ("sin", sources.sin)):
            if port:
                self.table_strides += self._add_array(name, port)
                self.pair_strides.append((self._format.block(port) + j.STRIDE + j.D, ITEMSIZE[port.dtype]))
        self.fixed |= {
            "magnitude_bits": self._bits(magnitude(spec.plan)),
            "PER_AXIS": sources.coords is not None,
            "SIGN": spec.plan.sign if sources.cos else 1,  # phases carry their own
            "TABLES_BY_HEAD": spec.has_tables_by_head,
        }

    def _add_shape(self, q: Operand, has_norm: bool, backward: bool) -> None:
        plan, pairs, size = self._spec.plan, self._spec.pairs, ITEMSIZE[self._spec.dtype]
        tokens, width = tile(q.x.shape[-1], None if backward else pairs)
        ends = [*accumulate(plan.blocks(pairs))] or [0]
        # Eight wide loads in flight for each thread; fewer where a norm or float8 needs the registers.
        heads = max(
            8 // size // (4 if backward or self.has_float8 else 2 if has_norm else 1) // max(width // _TILE, 1), 1
        )
        self.fixed |= {
            "HEAD_DIM": q.x.shape[-1],
            "START": plan.start,
            "PAIRS": pairs,
            "BLOCKS": 0 if plan.pairing == "adjacent" else len(ends),
            "BLOCK_ENDS": sum(end << 16 * i for i, end in enumerate(ends)),
            "INPLACE": q.out is q.x,
            "REAL": tl.float64 if size == 8 else tl.float32,
            "TOKENS": tokens,
            "HEADS": heads,
            "WIDTH": width,
        }

    def _bits(self, value: float) -> int:
        """As the float that the kernel computes in."""
        if REAL_SIZE[self._spec.dtype] == 8:
            return j.float_bits(value)
        bits: int = np.float32(value).view(np.int32).item()
        return bits
