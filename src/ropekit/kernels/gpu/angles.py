"""Triton functions that give cos and sin for a tile of tokens, from positions or from the caller's tables."""

import math

import triton
import triton.language as tl

from ...core.plan import REST_BITS
from .arrays import at, from_bits, widen

_REST_SCALE = tl.constexpr(2.0 ** (64 - REST_BITS))
_TAU = tl.constexpr(math.tau)
_NAN = tl.constexpr(0x7FC00000)


@triton.jit
def tile_of_tokens(tokens: tl.tensor, length: tl.tensor, TOKENS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's batch rows and tokens, and which of them exist."""
    index = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    return index // length, index % length, index < tokens


@triton.jit
def cos_sin(
    row: tl.tensor, token: tl.tensor, live: tl.tensor,
    phases_ptr: tl.tensor, magnitude_bits: tl.tensor, offset: tl.tensor,
    positions_ptr: tl.tensor, positions_row_stride: tl.tensor, positions_token_stride: tl.tensor,
    positions_axis_stride: tl.tensor, offsets_ptr: tl.tensor, offsets_stride: tl.tensor,
    boundaries_ptr: tl.tensor, boundaries_stride: tl.tensor, boundaries_count: tl.tensor,
    PAIRS: tl.constexpr, PER_AXIS: tl.constexpr, REAL: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """cos and sin, and which tokens are not padding. `phases_ptr` is `(pairs, 4)`: the fields of `phases.Phases`."""
    pair = tl.arange(0, WIDTH)[None, None, :]
    rotates, sequence, place = live, row, token
    if boundaries_ptr is not None:
        sequence = _find_sequence(boundaries_ptr, boundaries_stride, boundaries_count, token)
        rotates = live & (sequence < boundaries_count - 1)
        place = token - tl.load(at(boundaries_ptr, sequence, 0, 0, boundaries_stride, 0, 0, 1))
    start = offset
    if offsets_ptr is not None:
        start = offset + tl.load(at(offsets_ptr, sequence, 0, 0, offsets_stride, 0, 0, 1), rotates, 0).to(tl.int64)
    if positions_ptr is not None:
        axis, wanted = 0, live
        if PER_AXIS:
            axis, wanted = tl.load(phases_ptr + 4 * pair + 3, pair < PAIRS, 0), live & (pair < PAIRS)
        cells = at(
            positions_ptr, row, token, axis, positions_row_stride, positions_token_stride, positions_axis_stride, 1
        )
        place = tl.load(cells, wanted, 0)
    cos, sin = _at_positions(phases_ptr + 4 * pair, pair < PAIRS, place, start, from_bits(magnitude_bits, REAL), REAL)
    return cos, sin, rotates


@triton.jit
def load_table(
    ptr: tl.tensor, row: tl.tensor, token: tl.tensor, head: tl.tensor, inside: tl.tensor,
    row_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, pair_stride: tl.tensor,
    PAIRS: tl.constexpr, TABLE_ALIGN: tl.constexpr, REAL: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`pair_stride` is None if the columns lie side by side."""
    pair = tl.arange(0, WIDTH)[None, None, :]
    rows = at(ptr, row, token, head, row_stride, token_stride, head_stride, TABLE_ALIGN)
    cells = rows + pair if pair_stride is None else at(rows, pair, 0, 0, pair_stride, 0, 0, 1)
    return widen(tl.load(cells, inside & (pair < PAIRS), 0), REAL)


@triton.jit
def _find_sequence(boundaries_ptr: tl.tensor, stride: tl.tensor, count: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The index of the last boundary at or before each token. It lies in 0 .. count - 1 whatever they hold."""
    low = token * 0
    span = count
    while span > 1:
        half = span // 2
        low = tl.where(tl.load(at(boundaries_ptr, low + half, 0, 0, stride, 0, 0, 1)) <= token, low + half, low)
        span -= half
    return low


@triton.jit
def _at_positions(
    phases: tl.tensor, exists: tl.tensor, place: tl.tensor, start: tl.tensor, magnitude: tl.tensor, REAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """cos and sin at the position `place + start`."""
    turns = tl.load(phases, exists, 0).to(tl.uint64)
    if place.dtype.is_floating():
        has_angle = tl.abs(place) < 2.0**62
        magnitude = tl.where(has_angle, magnitude, tl.full((1, 1, 1), _NAN, tl.int32).to(tl.float32, bitcast=True))
        place = tl.where(has_angle, place, 0.0)
        whole = place.to(tl.int64)
        rest = place - whole.to(place.dtype)
        phase = (whole + start).to(tl.uint64) * turns
        if REAL == tl.float64:
            more = rest * tl.load(phases + 1, exists, 0).to(tl.float64, bitcast=True)
            phase += ((more - tl.floor(more)) * 2.0**62).to(tl.int64).to(tl.uint64) << 2
        else:
            rest_turns = tl.load(phases + 2, exists, 0).to(tl.uint64)
            phase += (rest * _REST_SCALE).to(tl.int64).to(tl.uint64) * rest_turns
    else:
        phase = (place.to(tl.int64) + start).to(tl.uint64) * turns

    # Taylor series serve within an eighth of a turn of the nearest quarter. The device's own sine is either coarse
    # or has a float64 path.
    top = (phase >> 32).to(tl.uint32)
    if REAL == tl.float64:
        angle = (phase << 2).to(tl.int64, bitcast=True).to(REAL) * tl.full((1, 1, 1), _TAU / 2**66, REAL)
    else:
        angle = (top << 2).to(tl.int32, bitcast=True).to(REAL) * (_TAU / 2**34)
    square = angle * angle
    cos = tl.full(angle.shape, 1, REAL)
    sin = cos
    for n in tl.static_range(14 if REAL == tl.float64 else 8, 0, -2):
        cos = 1 - cos * (square * tl.full((1, 1, 1), 1 / (n * (n - 1)), REAL))
        sin = 1 - sin * (square * tl.full((1, 1, 1), 1 / (n * (n + 1)), REAL))
    sin *= angle
    quarters = ((top >> 29) + 1) >> 1
    odd = (quarters & 1) != 0
    magnitude = tl.where((quarters & 2) != 0, -magnitude, magnitude)
    return tl.where(odd, -sin, cos) * magnitude, tl.where(odd, cos, sin) * magnitude
