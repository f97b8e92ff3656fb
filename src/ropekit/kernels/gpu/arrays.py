"""Triton functions that address, read and write a tile of heads.

Tiles are `(tokens, heads, pairs)`. In that order Triton spreads its threads over tokens and pairs, and gives each
thread every head, so no two threads compute the same angle. All indices are 64-bit.
"""

import triton
import triton.language as tl

E4M3, E5M2 = tl.constexpr(1), tl.constexpr(2)
"""The values of `FLOAT8` for a float8 cache. It is 0 for other outputs."""


@triton.jit
def at(
    ptr: tl.tensor, row: tl.tensor, token: tl.tensor, head: tl.tensor,
    row_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, ALIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Strides are in bytes. Counting in `ALIGN` bytes, which divide them all, proves that wide loads are aligned."""
    BITS: tl.constexpr = ptr.dtype.element_ty.primitive_bitwidth
    SIZE: tl.constexpr = BITS // 8
    # No more than 8 elements, or float8 would be spread over the threads differently from its 16-bit source.
    UNIT: tl.constexpr = SIZE if SIZE > ALIGN else ALIGN if SIZE * 8 > ALIGN else SIZE * 8
    units = row * (row_stride // UNIT) + token * (token_stride // UNIT) + head * (head_stride // UNIT)
    return ptr + units * (UNIT // SIZE)


@triton.jit
def from_bits(bits: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """A float argument. It travels as an integer, since Triton would round a Python float to float32."""
    bits = tl.zeros((1, 1, 1), tl.int64) + bits
    return (bits if REAL == tl.float64 else bits.to(tl.int32)).to(REAL, bitcast=True)


@triton.jit
def widen(values: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return (values if values.dtype == tl.float64 else values.to(tl.float32)).to(REAL)


@triton.jit
def _members(
    PAIRS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_ENDS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For pairing by halves: each pair's two features, counted from the first that rotates, and which pairs exist."""
    pair = tl.arange(0, WIDTH)[None, None, :]
    first, second = pair, pair + (BLOCK_ENDS & 0xFFFF)
    for block in tl.static_range(1, BLOCKS):
        is_later = pair >= (BLOCK_ENDS >> 16 * (block - 1) & 0xFFFF)
        first = tl.where(is_later, pair + (BLOCK_ENDS >> 16 * (block - 1) & 0xFFFF), first)
        second = tl.where(is_later, pair + (BLOCK_ENDS >> 16 * block & 0xFFFF), second)
    return first, second, pair < PAIRS


@triton.jit
def load_pairs(
    heads: tl.tensor, inside: tl.tensor, PAIRS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_ENDS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """`heads` points to each head's first rotating feature.

    `BLOCKS` is 0 for adjacent pairs. Otherwise it counts the blocks that are paired by halves, and `BLOCK_ENDS` has 16
    bits for each: the index of the pair after it.
    """
    if BLOCKS == 0:
        feature = tl.arange(0, 2 * WIDTH)[None, None, :]
        both = tl.load(heads + feature, inside & (feature < 2 * PAIRS), 0)
        a, b = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], WIDTH, 2)))
    else:
        first, second, exists = _members(PAIRS, BLOCKS, BLOCK_ENDS, WIDTH)
        a, b = tl.load(heads + first, inside & exists, 0), tl.load(heads + second, inside & exists, 0)
    return a, b


@triton.jit
def store_pairs(
    heads: tl.tensor, inside: tl.tensor, a: tl.tensor, b: tl.tensor, PAIRS: tl.constexpr, BLOCKS: tl.constexpr,
    BLOCK_ENDS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    if BLOCKS == 0:
        feature = tl.arange(0, 2 * WIDTH)[None, None, :]
        both = tl.reshape(tl.join(a, b), (a.shape[0], a.shape[1], 2 * WIDTH))
        tl.store(heads + feature, both, inside & (feature < 2 * PAIRS))
    else:
        first, second, exists = _members(PAIRS, BLOCKS, BLOCK_ENDS, WIDTH)
        tl.store(heads + first, a, inside & exists)
        tl.store(heads + second, b, inside & exists)


@triton.jit
def narrow(values: tl.tensor, out: tl.tensor, scale: tl.tensor, FLOAT8: tl.constexpr) -> tl.tensor:
    """Rounded to what `out` points to. float8 is made in integers, which serves devices that cannot convert to it."""
    if FLOAT8 == 0:
        result = values.to(out.dtype.element_ty)
    else:
        DIGITS: tl.constexpr = 3 if FLOAT8 == E4M3 else 2
        BIAS: tl.constexpr = 7 if FLOAT8 == E4M3 else 15
        LARGEST: tl.constexpr = 0x43E00000 if FLOAT8 == E4M3 else 0x47600000  # 448 or 57344, as float32
        bits = divide(values, scale).to(tl.float32).to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, LARGEST)
        normal = (size + (size >> 23 - DIGITS & 1) + ((1 << 22 - DIGITS) - 1 - (127 - BIAS << 23))) >> 23 - DIGITS
        # Adding a power of two whose last bit is float8's smallest step rounds a subnormal to a count of those steps.
        subnormal = (size.to(tl.float32, bitcast=True) + 2.0 ** (24 - BIAS - DIGITS)).to(tl.int32, bitcast=True)
        code = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7F, tl.where(size < (128 - BIAS << 23), subnormal, normal))
        result = (code | bits >> 24 & 0x80).to(tl.uint8)
    return result


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which Triton's float32 division is not."""
    a, b = tl.broadcast(a, b)
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)
