"""The fused GPU kernel's launch. Tile sizes follow from the shapes, so no call waits for autotuning."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from ...layout import ITEMSIZE, TABLES, Array
from ...plan import Plan, phases
from .. import REAL_SIZE, Call, Operand, Source, Strides
from . import kernel

WARPS = 4
_TILE = 1024
"""Tokens times pairs: a 128-bit load of half precision for each thread."""
_PROGRAMS = 1024
"""Heads are spread over more programs until there are about this many: eight for each multiprocessor of an H100."""


def phase_table(plan: Plan) -> NDArray[np.int64]:
    """What the kernel reads as `phases`."""
    return np.stack([field.view(np.int64) for field in phases(plan.text)], axis=1)


class Launch:
    """Runs calls of one `Call`'s shapes, with one launch for every two operands."""

    def __init__(self, call: Call, table: Array) -> None:
        """`table` is `phase_table`, on the device."""
        self._call = call
        self._launches = [
            _fixed_arguments(call, call.operands[i : i + 2], table) for i in range(0, len(call.operands), 2)
        ]

    def __call__(self, offset: int, arrays: Sequence[Array]) -> None:
        """`arrays`: the inputs, the sources and the outputs."""
        for grid, arguments in self.launches(offset, arrays):
            kernel.rotate[grid](**arguments, num_warps=WARPS)

    def launches(self, offset: int, arrays: Sequence[Array]) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
        count = len(self._call.operands)
        xs, ys = arrays[:count], arrays[-count:]
        sources = dict(zip(self._call.sources, arrays[count:-count], strict=True))
        for i, (grid, fixed) in zip(range(0, count, 2), self._launches, strict=True):
            other = min(i + 1, count - 1)  # a lone operand stands in as k, with no heads
            if 0 not in grid:
                yield (
                    grid,
                    {
                        **fixed,
                        "q": xs[i],
                        "qo": ys[i],
                        "k": xs[other],
                        "ko": ys[other],
                        "a": sources.get("positions", sources.get("cos")),
                        "b": sources.get("sin"),
                        "offset": offset,
                        "offsets": sources.get("offset"),
                        "boundaries": sources.get("cu_seqlens"),
                    },
                )


def _fixed_arguments(call: Call, operands: Sequence[Operand], table: Array) -> tuple[tuple[int, ...], dict[str, Any]]:
    q, k = (*operands, Operand(0, (0, 0, 0), (0, 0, 0)))[:2]
    size = ITEMSIZE[call.dtype]
    strides = {"q": q.source, "qo": q.target, "k": k.source, "ko": k.target}
    unit = _unit(*strides.values())
    elements = {name: [stride // unit for stride in steps] for name, steps in strides.items()}

    def steps(slot: str) -> list[int]:
        source = call.sources.get(slot, Source("int64"))
        return [stride // (table_unit if slot in TABLES else ITEMSIZE[source.dtype]) for stride in source.strides]

    table_unit = _unit(*(call.sources[name].strides for name in TABLES if name in call.sources))
    elements |= {"a": steps("cos" if "cos" in call.sources else "positions"), "b": steps("sin")}

    heads = 8 // size  # eight wide loads in flight for each thread
    width = min(max(triton.next_power_of_2(call.pairs), 16), 128)
    tokens = call.batch * call.length
    token_tiles = triton.cdiv(tokens, _TILE // width)
    blocks = triton.cdiv(q.heads, heads) + triton.cdiv(k.heads, heads)
    head_blocks = max(triton.cdiv(blocks, triton.cdiv(_PROGRAMS, max(token_tiles, 1))), 1)
    return (token_tiles, triton.cdiv(blocks, head_blocks), max(triton.cdiv(call.pairs, width), 1)), {
        **{f"{name}_{axis}": n for name, three in elements.items() for axis, n in zip("bsh", three, strict=True)},
        "q_heads": q.heads,
        "k_heads": k.heads,
        "phases": table,
        "offsets_step": steps("offset")[1],
        "boundaries_step": steps("cu_seqlens")[1],
        "sequences": call.sequences,
        "tokens": tokens,
        "length": call.length,
        "head_blocks": head_blocks,
        "HEAD_DIM": call.head_dim,
        "START": call.plan.start,
        "PAIRS": call.pairs,
        "ADJACENT": call.plan.pairing == "adjacent",
        "INPLACE": call.inplace,
        "SIGN": call.plan.sign if "cos" in call.sources else 1,  # phases carry their own
        "MAGNITUDE": call.plan.magnitude,
        "PER_AXIS": steps("positions")[2] != 0,
        "PER_HEAD": call.table_heads > 1,
        "REAL": tl.float64 if size == 8 else tl.float32,
        "UNIT": unit // size,
        "TABLE_UNIT": table_unit // REAL_SIZE[call.dtype],
        "HEADS": heads,
        "TOKENS": _TILE // width,
        "WIDTH": width,
    }


def _unit(*strides: Strides) -> int:
    """The most bytes, up to one wide load, that divide every stride."""
    return math.gcd(16, *(stride for three in strides for stride in three))
