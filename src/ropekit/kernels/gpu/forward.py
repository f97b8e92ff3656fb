"""The Triton function that normalises, rotates and writes a run of one operand's heads."""

import triton
import triton.language as tl

from .arrays import at, divide, from_bits, load_pairs, narrow, store_pairs, widen

NORM, ADD_ONE, ACROSS_HEADS = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
"""The bits of `NORM_FLAGS`."""


@triton.jit
def process_heads(
    x: tl.tensor, x_head_stride: tl.tensor, out: tl.tensor, out_head_stride: tl.tensor,
    heads: tl.tensor, block: tl.tensor, end: tl.tensor, live: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    rotates: tl.tensor, weight_ptr: tl.tensor, weight_head_stride: tl.tensor, eps_bits: tl.tensor, scale: tl.tensor,
    HEAD_DIM: tl.constexpr, START: tl.constexpr, PAIRS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_ENDS: tl.constexpr,
    NORM_FLAGS: tl.constexpr, FLOAT8: tl.constexpr, INPLACE: tl.constexpr,
    ALIGN: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`x` and `out` point to each token's first head. It takes the blocks of `HEADS` heads from `block` up to `end`."""
    REAL: tl.constexpr = cos.dtype
    if ACROSS_HEADS & NORM_FLAGS:  # the launch gives such a program every head, which it then finds in its cache
        total = sum_of_squares(x, x_head_stride, heads, live, HEAD_DIM, REAL, ALIGN, HEADS, WIDTH)
        factor = inverse_rms(total, heads * HEAD_DIM, eps_bits)
    block, end = tl.maximum(block, 0), tl.minimum(end, tl.cdiv(heads, HEADS))
    while block < end:
        head = block * HEADS + tl.arange(0, HEADS)[None, :, None]
        inside = live & (head < heads)
        source, target = (
            at(x, 0, 0, head, 0, 0, x_head_stride, ALIGN),
            at(out, 0, 0, head, 0, 0, out_head_stride, ALIGN),
        )
        weights, r = None, None
        if weight_ptr is not None:
            weights = at(weight_ptr, live.to(tl.int64) * 0, 0, head, 0, 0, weight_head_stride, ALIGN)
        if PAIRS > 0:
            first, second = load_pairs(source + START, inside, PAIRS, BLOCKS, BLOCK_ENDS, WIDTH)
            a, b = first.to(REAL), second.to(REAL)
        if ACROSS_HEADS & NORM_FLAGS:
            r = factor
        elif NORM_FLAGS:
            total = still_squares(source, inside, 0, START, REAL, WIDTH)
            total += still_squares(source, inside, START + 2 * PAIRS, HEAD_DIM, REAL, WIDTH)
            if PAIRS > 0:
                total += tl.sum(a * a + b * b, 2, keep_dims=True)
            r = inverse_rms(total, HEAD_DIM, eps_bits)
        if PAIRS > 0:
            if NORM_FLAGS:
                a, b = a * r, b * r
            if weight_ptr is not None:
                of_a, of_b = load_pairs(weights + START, inside, PAIRS, BLOCKS, BLOCK_ENDS, WIDTH)
                a, b = a * as_factor(of_a, NORM_FLAGS, REAL), b * as_factor(of_b, NORM_FLAGS, REAL)
            if NORM_FLAGS or FLOAT8:
                first, second = narrow(a, out, scale, FLOAT8), narrow(b, out, scale, FLOAT8)
            first = tl.where(rotates, narrow(a * cos - b * sin, out, scale, FLOAT8), first)
            second = tl.where(rotates, narrow(a * sin + b * cos, out, scale, FLOAT8), second)
            store_pairs(target + START, inside, first, second, PAIRS, BLOCKS, BLOCK_ENDS, WIDTH)
        if NORM_FLAGS or not INPLACE:
            pass_still(source, target, inside, r, weights, scale, 0, START, NORM_FLAGS, FLOAT8, REAL, WIDTH)
            pass_still(
                source, target, inside, r, weights, scale, START + 2 * PAIRS, HEAD_DIM, NORM_FLAGS, FLOAT8, REAL, WIDTH
            )
        block += 1


@triton.jit
def pass_still(
    source: tl.tensor, target: tl.tensor, inside: tl.tensor, r: tl.tensor, weights: tl.tensor, scale: tl.tensor,
    FIRST: tl.constexpr, END: tl.constexpr, NORM_FLAGS: tl.constexpr, FLOAT8: tl.constexpr, REAL: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the features from `FIRST` up to `END`, which do not rotate."""
    for start in range(FIRST, END, WIDTH):
        feature = start + tl.arange(0, WIDTH)[None, None, :]
        mask = inside & (feature < END)
        values = tl.load(source + feature, mask, 0)
        if NORM_FLAGS:
            values = values.to(REAL) * r
        if weights is not None:
            values *= as_factor(tl.load(weights + feature, mask, 0), NORM_FLAGS, REAL)
        if NORM_FLAGS or FLOAT8:
            values = narrow(values.to(REAL), target, scale, FLOAT8)
        tl.store(target + feature, values, mask)


@triton.jit
def as_factor(weight: tl.tensor, NORM_FLAGS: tl.constexpr, REAL: tl.constexpr) -> tl.tensor:
    if ADD_ONE & NORM_FLAGS:  # in the wider of the two dtypes
        weight = 1 + (weight if weight.dtype == tl.float64 else widen(weight, REAL))
    return widen(weight, REAL)


@triton.jit
def inverse_rms(total: tl.tensor, count: tl.tensor, eps_bits: tl.tensor) -> tl.tensor:
    mean = divide(total, tl.zeros((1, 1, 1), total.dtype) + count) + from_bits(eps_bits, total.dtype)
    return divide(tl.full((1, 1, 1), 1, total.dtype), tl.sqrt(mean) if total.dtype == tl.float64 else tl.sqrt_rn(mean))


@triton.jit
def still_squares(
    source: tl.tensor,
    inside: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    REAL: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Each head's sum of squares over the features from `FIRST` up to `END`."""
    total = tl.zeros(inside.shape, REAL)
    for start in range(FIRST, END, WIDTH):
        feature = start + tl.arange(0, WIDTH)[None, None, :]
        values = tl.load(source + feature, inside & (feature < END), 0).to(REAL)
        total += tl.sum(values * values, 2, keep_dims=True)
    return total


@triton.jit
def sum_of_squares(
    x: tl.tensor, head_stride: tl.tensor, heads: tl.tensor, live: tl.tensor, HEAD_DIM: tl.constexpr, REAL: tl.constexpr,
    ALIGN: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Over all of each token's heads."""
    total = tl.zeros((live.shape[0], HEADS, 1), REAL)
    first = heads * 0
    while first < heads:
        head = first + tl.arange(0, HEADS)[None, :, None]
        total += still_squares(
            at(x, 0, 0, head, 0, 0, head_stride, ALIGN), live & (head < heads), 0, HEAD_DIM, REAL, WIDTH
        )
        first += HEADS
    return tl.sum(total, 1, keep_dims=True)
