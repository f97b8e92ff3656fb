"""The Triton kernel. A program makes cos and sin for a tile of tokens and pairs, and turns many heads with them.

Tiles are `(tokens, heads, pairs)`. In that order Triton spreads its threads over tokens and pairs, and gives each
thread every head, so no two threads compute the same angle. All indices are 64-bit.
"""

import math

import triton
import triton.language as tl

from ...plan import REST_BITS

_REST_SCALE = tl.constexpr(2.0 ** (64 - REST_BITS))
_TAU = tl.constexpr(math.tau)
_NAN = tl.constexpr(0x7FC00000)

INTEGERS = (
    *("tokens", "length", "head_blocks", "offset", "sequences", "offsets_step", "boundaries_step"),
    *(f"{array}_{axis}" for array in ("q", "qo", "k", "ko", "a", "b") for axis in "bsh"),
    *("q_heads", "k_heads"),
)


@triton.jit(do_not_specialize=INTEGERS)
def rotate(
    q: tl.tensor, qo: tl.tensor, q_heads: tl.int64,
    q_b: tl.int64, q_s: tl.int64, q_h: tl.int64, qo_b: tl.int64, qo_s: tl.int64, qo_h: tl.int64,
    k: tl.tensor, ko: tl.tensor, k_heads: tl.int64,
    k_b: tl.int64, k_s: tl.int64, k_h: tl.int64, ko_b: tl.int64, ko_s: tl.int64, ko_h: tl.int64,
    a: tl.tensor, a_b: tl.int64, a_s: tl.int64, a_h: tl.int64,  # positions, or cos
    b: tl.tensor, b_b: tl.int64, b_s: tl.int64, b_h: tl.int64,  # sin
    phases: tl.tensor, offset: tl.int64, offsets: tl.tensor, offsets_step: tl.int64,
    boundaries: tl.tensor, boundaries_step: tl.int64, sequences: tl.int64,
    tokens: tl.int64, length: tl.int64, head_blocks: tl.int64,
    HEAD_DIM: tl.constexpr, START: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, INPLACE: tl.constexpr,
    SIGN: tl.constexpr, MAGNITUDE: tl.constexpr, PER_AXIS: tl.constexpr, PER_HEAD: tl.constexpr, REAL: tl.constexpr,
    UNIT: tl.constexpr, TABLE_UNIT: tl.constexpr, HEADS: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates `q` into `qo` and `k` into `ko`.

    Strides count `UNIT` (for tables, `TABLE_UNIT`) elements, which proves to the compiler that wide loads are
    aligned. The grid is (token tiles, groups of `head_blocks` blocks of heads, pair tiles). Absent arrays are None.
    """
    index = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    live = index < tokens
    row, token = index // length, index % length
    first_pair = tl.program_id(2) * WIDTH
    pair = first_pair + tl.arange(0, WIDTH)[None, None, :]
    wanted = live & (pair < PAIRS)

    turned = live
    if b is None:
        sequence, whole = row, token
        if boundaries is not None:
            sequence = _find_sequence(boundaries, boundaries_step, sequences, token)
            turned = live & (sequence < sequences)
            whole = token - tl.load(boundaries + sequence * boundaries_step)
        start = offset
        if offsets is not None:
            start = offset + tl.load(offsets + sequence * offsets_step, turned, 0).to(tl.int64)
        if a is None:
            cos, sin = _angles(phases, pair, whole, start, PAIRS, MAGNITUDE, REAL)
        elif PER_AXIS:
            axis = tl.load(phases + 4 * pair + 3, pair < PAIRS, 0)
            place = tl.load(a + row * a_b + token * a_s + axis * a_h, wanted, 0)
            cos, sin = _angles(phases, pair, place, start, PAIRS, MAGNITUDE, REAL)
        else:
            cos, sin = _angles(
                phases, pair, tl.load(a + row * a_b + token * a_s, live, 0), start, PAIRS, MAGNITUDE, REAL
            )
    else:
        a += (row * a_b + token * a_s) * TABLE_UNIT + pair
        b += (row * b_b + token * b_s) * TABLE_UNIT + pair
        if not PER_HEAD:
            cos, sin = tl.load(a, wanted, 0), tl.load(b, wanted, 0) * SIGN

    q_blocks = (q_heads + HEADS - 1) // HEADS
    block = tl.program_id(1) * head_blocks
    end = tl.minimum(block + head_blocks, q_blocks + (k_heads + HEADS - 1) // HEADS)
    while block < end:
        in_q = block < q_blocks
        head = tl.where(in_q, block, block - q_blocks) * HEADS + tl.arange(0, HEADS)[None, :, None]
        inside = live & (head < tl.where(in_q, q_heads, k_heads))
        if PER_HEAD:
            cos = tl.load(a + head * a_h * TABLE_UNIT, inside & wanted, 0)
            sin = tl.load(b + head * b_h * TABLE_UNIT, inside & wanted, 0) * SIGN
        if in_q:
            x = q + (row * q_b + token * q_s + head * q_h) * UNIT
            y = qo + (row * qo_b + token * qo_s + head * qo_h) * UNIT
            _turn(x, y, inside, turned, cos, sin, first_pair, HEAD_DIM, START, PAIRS, ADJACENT, INPLACE, WIDTH)
        else:
            x = k + (row * k_b + token * k_s + head * k_h) * UNIT
            y = ko + (row * ko_b + token * ko_s + head * ko_h) * UNIT
            _turn(x, y, inside, turned, cos, sin, first_pair, HEAD_DIM, START, PAIRS, ADJACENT, INPLACE, WIDTH)
        block += 1


@triton.jit
def _find_sequence(boundaries: tl.tensor, step: tl.tensor, sequences: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The index of the last boundary at or before each token. It lies in 0 .. sequences whatever they hold."""
    low = token * 0
    span = sequences + 1
    while span > 1:
        half = span // 2
        low = tl.where(tl.load(boundaries + (low + half) * step) <= token, low + half, low)
        span -= half
    return low


@triton.jit
def _angles(
    phases: tl.tensor,
    pair: tl.tensor,
    place: tl.tensor,
    start: tl.tensor,
    PAIRS: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    REAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """cos and sin at the position `place + start`. `phases` is `(pairs, 4)`: the fields of `plan.Phases`."""
    phases += 4 * pair
    magnitude = tl.full((1, 1, 1), MAGNITUDE, REAL)
    turns = tl.load(phases, pair < PAIRS, 0).to(tl.uint64)
    if place.dtype.is_floating():
        has_angle = tl.abs(place) < 2.0**62
        magnitude = tl.where(has_angle, magnitude, tl.full((1, 1, 1), _NAN, tl.int32).to(tl.float32, bitcast=True))
        place = tl.where(has_angle, place, 0.0)
        whole = place.to(tl.int64)
        rest = place - whole.to(place.dtype)
        phase = (whole + start).to(tl.uint64) * turns
        if REAL == tl.float64:
            more = rest * tl.load(phases + 1, pair < PAIRS, 0).to(tl.float64, bitcast=True)
            phase += ((more - tl.floor(more)) * 2.0**62).to(tl.int64).to(tl.uint64) << 2
        else:
            rest_turns = tl.load(phases + 2, pair < PAIRS, 0).to(tl.uint64)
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


@triton.jit
def _turn(
    x: tl.tensor, y: tl.tensor, inside: tl.tensor, turned: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    first_pair: tl.tensor, HEAD_DIM: tl.constexpr, START: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr,
    INPLACE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`x` and `y` point to heads. Tokens that are not `turned`, and features outside the pairs, are copied."""
    if ADJACENT:
        feature = 2 * first_pair + tl.arange(0, 2 * WIDTH)[None, None, :]
        mask = inside & (feature < 2 * PAIRS)
        both = tl.load(x + START + feature, mask, 0)
        first, second = tl.split(tl.reshape(both, (x.shape[0], x.shape[1], WIDTH, 2)))
    else:
        feature = first_pair + tl.arange(0, WIDTH)[None, None, :]
        mask = inside & (feature < PAIRS)
        first, second = tl.load(x + START + feature, mask, 0), tl.load(x + START + PAIRS + feature, mask, 0)
    wide_first, wide_second = first.to(cos.dtype), second.to(cos.dtype)
    first = tl.where(turned, (wide_first * cos - wide_second * sin).to(first.dtype), first)
    second = tl.where(turned, (wide_first * sin + wide_second * cos).to(second.dtype), second)
    if ADJACENT:
        tl.store(y + START + feature, tl.reshape(tl.join(first, second), both.shape), mask)
    else:
        tl.store(y + START + feature, first, mask)
        tl.store(y + START + PAIRS + feature, second, mask)
    if not INPLACE:
        once = inside & (tl.zeros((1, 1, 1), tl.int32) == first_pair)  # some interpreters mistype a scalar mask
        _copy(x, y, once, 0, START, WIDTH)
        _copy(x, y, once, START + 2 * PAIRS, HEAD_DIM, WIDTH)


@triton.jit
def _copy(
    x: tl.tensor, y: tl.tensor, inside: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    for start in range(FIRST, END, WIDTH):
        feature = start + tl.arange(0, WIDTH)[None, None, :]
        tl.store(y + feature, tl.load(x + feature, inside & (feature < END)), inside & (feature < END))
