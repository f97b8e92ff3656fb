"""The CPU kernel's own words of a job: a header, and a block for each operand."""

from collections.abc import Sequence

from ...core.plan import PADDING, Phases, magnitude
from .. import REAL_SIZE
from .. import job as j
from ..spec import ArraySpec, Spec

(
    LOOP,  # the address of the compiled outer loop
    PAIRS,
    ROW_SIZE,  # the bytes of one token's cos and sin in the buffer
    TILE,  # how many tokens' rows are made at a time
    OPERANDS_END,  # the index past the last operand's block
    TABLE_HEADS,  # 1 unless the caller's tables differ by head
    SIGN,
    COORDINATES,  # 0 without positions; 1 where one position serves every pair
    TURNS,  # this and the next two: the addresses of the plan's phases
    REST_TURNS,
    AXES,
    MAGNITUDE,  # the bits of a float64
    PLACES,  # from here to WEIGHT_GRAD_ROWS: the index of a port's block, or 0
    OFFSETS,
    BOUNDARIES,
    COS,
    SIN,
    SLOTS,
    POOL,
    WEIGHT_GRAD_ROWS,
    LENGTH,  # this and the next two are filled in for each call
    TOKENS,  # through all batch rows
    SPAN,  # how many tokens add to one row of the weights' gradients; 0 without them
    FIRST_OPERAND,
) = range(j.HEADER_WORDS, j.HEADER_WORDS + 24)

(
    ROTATE,  # the address of the compiled inner loop
    PASS_ON,  # and of the one for padding, which does not rotate
    EPS,  # this and the next: the bits of a float64
    SCALE,
    X,  # from here on: the index of a port's block, or 0
    OUT,
    WEIGHT,
    SCALE_ARRAY,
    NORMALISED,
    WEIGHT_GRAD,
    OPERAND_WORDS,
) = range(11)

_BUFFER_BYTES = 65536
"""A tile's rows take at most this. A buffer that fits the L1 cache is slower head by head, since its runs are short."""


def row_size(pairs: int, dtype: str) -> int:
    return 2 * REAL_SIZE[dtype] * max(pairs + -pairs % PADDING, PADDING)


def operand_at(index: int) -> int:
    return FIRST_OPERAND + OPERAND_WORDS * index


def build(spec: Spec, form: j.Format, phases: Phases, loop: int, inner: Sequence[tuple[int, int]]) -> list[int]:
    """`loop` is the address for `LOOP`, and `inner` holds those for each operand's `ROTATE` and `PASS_ON`."""
    sources = spec.sources
    header = {
        LOOP: loop,
        PAIRS: spec.pairs,
        ROW_SIZE: row_size(spec.pairs, spec.dtype),
        TILE: max(_BUFFER_BYTES // row_size(spec.pairs, spec.dtype), 1),
        OPERANDS_END: operand_at(len(spec.operands)),
        TABLE_HEADS: sources.cos.shape[2] if spec.has_tables_by_head else 1,
        SIGN: spec.plan.sign,
        COORDINATES: sources.coords.shape[-1] if sources.coords else int(spec.places is not None),
        TURNS: phases.whole.ctypes.data,
        REST_TURNS: phases.rest.ctypes.data,
        AXES: phases.axes.ctypes.data,
        MAGNITUDE: j.float_bits(magnitude(spec.plan)),
        PLACES: form.block(spec.places),
        OFFSETS: form.block(sources.offset),
        BOUNDARIES: form.block(sources.cu_seqlens),
        COS: form.block(sources.cos),
        SIN: form.block(sources.sin),
        SLOTS: form.block(spec.slots),
        POOL: form.block(spec.slots and spec.operands[-1].out),
        WEIGHT_GRAD_ROWS: max(form.block(operand.weight_grad) for operand in spec.operands),
    }
    words = [header.get(index, 0) for index in range(j.HEADER_WORDS, FIRST_OPERAND)]
    for operand, addresses in zip(spec.operands, inner, strict=True):
        norm, (scale, scale_array) = (
            operand.norm,
            (1.0, operand.scale) if isinstance(operand.scale, ArraySpec) else (operand.scale, None),
        )
        ports = (
            operand.x,
            operand.out,
            norm.weight if norm else None,
            scale_array,
            operand.normalised,
            operand.weight_grad,
        )
        words += *addresses, j.float_bits(norm.eps if norm else 0), j.float_bits(scale), *map(form.block, ports)
    return words
