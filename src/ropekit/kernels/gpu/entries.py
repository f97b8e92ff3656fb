"""The two Triton kernels. A program makes cos and sin for a tile of tokens, and rotates many heads with them.

`rotate_kernel` is `fused_kernel` without the arguments that a plain call does not need, since each argument adds to
the host's time. The grid is (tiles of tokens, runs of `blocks_per_program` blocks of `HEADS` heads), where the blocks
of k follow those of q. Strides are in bytes, and the pointers of absent arrays are None.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from .angles import cos_sin, load_table, tile_of_tokens
from .arrays import at, from_bits, widen
from .backward import norm_gradients
from .forward import process_heads


def _kernel(function: Callable[..., None]) -> Any:
    """Triton would otherwise compile again whenever an integer became 1 or a multiple of 16."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is tl.int64])


@_kernel
def rotate_kernel(
    q_ptr: tl.tensor, q_row_stride: tl.int64, q_token_stride: tl.int64, q_head_stride: tl.int64, q_heads: tl.int64,
    q_out_ptr: tl.tensor, q_out_row_stride: tl.int64, q_out_token_stride: tl.int64, q_out_head_stride: tl.int64,
    k_ptr: tl.tensor, k_row_stride: tl.int64, k_token_stride: tl.int64, k_head_stride: tl.int64, k_heads: tl.int64,
    k_out_ptr: tl.tensor, k_out_row_stride: tl.int64, k_out_token_stride: tl.int64, k_out_head_stride: tl.int64,
    phases_ptr: tl.tensor, magnitude_bits: tl.int64, offset: tl.int64, positions_ptr: tl.tensor,
    positions_row_stride: tl.int64, positions_token_stride: tl.int64, positions_axis_stride: tl.int64,
    offsets_ptr: tl.tensor, offsets_stride: tl.int64, boundaries_ptr: tl.tensor, boundaries_stride: tl.int64,
    boundaries_count: tl.int64,
    tokens: tl.int64, length: tl.int64, blocks_per_program: tl.int64,
    HEAD_DIM: tl.constexpr, START: tl.constexpr, PAIRS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_ENDS: tl.constexpr,
    PER_AXIS: tl.constexpr, INPLACE: tl.constexpr, REAL: tl.constexpr, ALIGN: tl.constexpr, TOKENS: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, token, live = tile_of_tokens(tokens, length, TOKENS)
    cos, sin, rotates = cos_sin(
        row, token, live, phases_ptr, magnitude_bits, offset,
        positions_ptr, positions_row_stride, positions_token_stride, positions_axis_stride,
        offsets_ptr, offsets_stride, boundaries_ptr, boundaries_stride, boundaries_count,
        PAIRS, PER_AXIS, REAL, WIDTH,
    )  # fmt: skip
    block = tl.program_id(1) * blocks_per_program
    process_heads(
        at(q_ptr, row, token, 0, q_row_stride, q_token_stride, 0, ALIGN), q_head_stride,
        at(q_out_ptr, row, token, 0, q_out_row_stride, q_out_token_stride, 0, ALIGN), q_out_head_stride,
        q_heads, block, block + blocks_per_program, live, cos, sin, rotates, None, 0, 0, None,
        HEAD_DIM, START, PAIRS, BLOCKS, BLOCK_ENDS, 0, 0, INPLACE, ALIGN, HEADS, WIDTH,
    )  # fmt: skip
    if k_ptr is not None:
        block -= tl.cdiv(q_heads, HEADS)
        process_heads(
            at(k_ptr, row, token, 0, k_row_stride, k_token_stride, 0, ALIGN), k_head_stride,
            at(k_out_ptr, row, token, 0, k_out_row_stride, k_out_token_stride, 0, ALIGN), k_out_head_stride,
            k_heads, block, block + blocks_per_program, live, cos, sin, rotates, None, 0, 0, None,
            HEAD_DIM, START, PAIRS, BLOCKS, BLOCK_ENDS, 0, 0, INPLACE, ALIGN, HEADS, WIDTH,
        )  # fmt: skip


@_kernel
def fused_kernel(
    q_ptr: tl.tensor, q_row_stride: tl.int64, q_token_stride: tl.int64, q_head_stride: tl.int64, q_heads: tl.int64,
    q_out_ptr: tl.tensor, q_out_row_stride: tl.int64, q_out_token_stride: tl.int64, q_out_head_stride: tl.int64,
    q_weight_ptr: tl.tensor, q_weight_head_stride: tl.int64, q_eps_bits: tl.int64,
    q_input_ptr: tl.tensor, q_input_row_stride: tl.int64, q_input_token_stride: tl.int64, q_input_head_stride: tl.int64,
    q_weight_grad_ptr: tl.tensor,
    k_ptr: tl.tensor, k_row_stride: tl.int64, k_token_stride: tl.int64, k_head_stride: tl.int64, k_heads: tl.int64,
    k_out_ptr: tl.tensor, k_out_row_stride: tl.int64, k_out_token_stride: tl.int64, k_out_head_stride: tl.int64,
    k_weight_ptr: tl.tensor, k_weight_head_stride: tl.int64, k_eps_bits: tl.int64,
    k_input_ptr: tl.tensor, k_input_row_stride: tl.int64, k_input_token_stride: tl.int64, k_input_head_stride: tl.int64,
    k_weight_grad_ptr: tl.tensor,
    v_ptr: tl.tensor, v_row_stride: tl.int64, v_token_stride: tl.int64, v_head_stride: tl.int64, v_heads: tl.int64,
    v_out_ptr: tl.tensor, v_out_row_stride: tl.int64, v_out_token_stride: tl.int64, v_out_head_stride: tl.int64,
    slots_ptr: tl.tensor, slots_row_stride: tl.int64, slots_token_stride: tl.int64, pages: tl.int64,
    page_size: tl.int64,
    k_scale_ptr: tl.tensor, k_scale_bits: tl.int64, v_scale_ptr: tl.tensor, v_scale_bits: tl.int64,
    phases_ptr: tl.tensor, magnitude_bits: tl.int64, offset: tl.int64, positions_ptr: tl.tensor,
    positions_row_stride: tl.int64, positions_token_stride: tl.int64, positions_axis_stride: tl.int64,
    offsets_ptr: tl.tensor, offsets_stride: tl.int64, boundaries_ptr: tl.tensor, boundaries_stride: tl.int64,
    boundaries_count: tl.int64,
    cos_ptr: tl.tensor, cos_row_stride: tl.int64, cos_token_stride: tl.int64, cos_head_stride: tl.int64,
    cos_pair_stride: tl.tensor,
    sin_ptr: tl.tensor, sin_row_stride: tl.int64, sin_token_stride: tl.int64, sin_head_stride: tl.int64,
    sin_pair_stride: tl.tensor,
    tokens: tl.int64, length: tl.int64, blocks_per_program: tl.int64,
    HEAD_DIM: tl.constexpr, START: tl.constexpr, PAIRS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_ENDS: tl.constexpr,
    PER_AXIS: tl.constexpr, INPLACE: tl.constexpr, Q_NORM: tl.constexpr, K_NORM: tl.constexpr,
    Q_WEIGHT_BY_HEAD: tl.constexpr, K_WEIGHT_BY_HEAD: tl.constexpr, V_HEAD_DIM: tl.constexpr, K_FLOAT8: tl.constexpr,
    V_FLOAT8: tl.constexpr, SIGN: tl.constexpr, TABLES_BY_HEAD: tl.constexpr, TABLE_ALIGN: tl.constexpr,
    REAL: tl.constexpr, ALIGN: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """With slots, the outputs of k and v are caches, whose rows are pages. With `q_input_ptr` or `k_input_ptr`, that
    operand is a gradient, and goes through the backward pass of its norm.
    """
    row, token, live = tile_of_tokens(tokens, length, TOKENS)
    block = tl.program_id(1) * blocks_per_program
    if cos_ptr is None:
        cos, sin, rotates = cos_sin(
            row, token, live, phases_ptr, magnitude_bits, offset,
            positions_ptr, positions_row_stride, positions_token_stride, positions_axis_stride,
            offsets_ptr, offsets_stride, boundaries_ptr, boundaries_stride, boundaries_count,
            PAIRS, PER_AXIS, REAL, WIDTH,
        )  # fmt: skip
    else:
        # The launch gives tables that differ by head one block for each program, of q or of k.
        head, inside, rotates = 0, live, live
        if TABLES_BY_HEAD:
            head = block % tl.cdiv(q_heads, HEADS) * HEADS + tl.arange(0, HEADS)[None, :, None]
            inside = live & (head < q_heads)
        cos = load_table(
            cos_ptr, row, token, head, inside, cos_row_stride, cos_token_stride, cos_head_stride, cos_pair_stride,
            PAIRS, TABLE_ALIGN, REAL, WIDTH,
        )  # fmt: skip
        sin = SIGN * load_table(
            sin_ptr, row, token, head, inside, sin_row_stride, sin_token_stride, sin_head_stride, sin_pair_stride,
            PAIRS, TABLE_ALIGN, REAL, WIDTH,
        )  # fmt: skip

    q = at(q_ptr, row, token, 0, q_row_stride, q_token_stride, 0, ALIGN)
    q_out = at(q_out_ptr, row, token, 0, q_out_row_stride, q_out_token_stride, 0, ALIGN)
    if q_input_ptr is None:
        process_heads(
            q, q_head_stride, q_out, q_out_head_stride, q_heads, block, block + blocks_per_program,
            live, cos, sin, rotates, q_weight_ptr, q_weight_head_stride, q_eps_bits, None,
            HEAD_DIM, START, PAIRS, BLOCKS, BLOCK_ENDS, Q_NORM, 0, INPLACE, ALIGN, HEADS, WIDTH,
        )  # fmt: skip
    else:
        norm_gradients(
            q, q_head_stride, at(q_input_ptr, row, token, 0, q_input_row_stride, q_input_token_stride, 0, ALIGN),
            q_input_head_stride, q_out, q_out_head_stride, q_heads, block, block + blocks_per_program,
            live, cos, sin, rotates, q_weight_ptr, q_weight_head_stride, q_weight_grad_ptr, q_eps_bits,
            HEAD_DIM, START, PAIRS, BLOCKS, BLOCK_ENDS, Q_NORM, Q_WEIGHT_BY_HEAD, ALIGN, HEADS, WIDTH,
        )  # fmt: skip

    out_row, out_token, kept = row, token, live
    if slots_ptr is not None:
        slot = tl.load(at(slots_ptr, row, token, 0, slots_row_stride, slots_token_stride, 0, 1), live, -1).to(tl.int64)
        kept = (slot >= 0) & (slot < pages * page_size)
        out_row, out_token = slot // tl.maximum(page_size, 1), slot % tl.maximum(page_size, 1)
    if k_ptr is not None:
        block -= tl.cdiv(q_heads, HEADS)
        k = at(k_ptr, row, token, 0, k_row_stride, k_token_stride, 0, ALIGN)
        k_out = at(k_out_ptr, out_row, out_token, 0, k_out_row_stride, k_out_token_stride, 0, ALIGN)
        if k_input_ptr is None:
            process_heads(
                k, k_head_stride, k_out, k_out_head_stride, k_heads, block, block + blocks_per_program,
                kept, cos, sin, rotates, k_weight_ptr, k_weight_head_stride, k_eps_bits,
                _scale(k_scale_ptr, k_scale_bits, REAL), HEAD_DIM, START, PAIRS, BLOCKS, BLOCK_ENDS,
                K_NORM, K_FLOAT8, INPLACE if slots_ptr is None else False, ALIGN, HEADS, WIDTH,
            )  # fmt: skip
        else:
            norm_gradients(
                k, k_head_stride, at(k_input_ptr, row, token, 0, k_input_row_stride, k_input_token_stride, 0, ALIGN),
                k_input_head_stride, k_out, k_out_head_stride, k_heads, block, block + blocks_per_program,
                live, cos, sin, rotates, k_weight_ptr, k_weight_head_stride, k_weight_grad_ptr, k_eps_bits,
                HEAD_DIM, START, PAIRS, BLOCKS, BLOCK_ENDS, K_NORM, K_WEIGHT_BY_HEAD, ALIGN, HEADS, WIDTH,
            )  # fmt: skip
    if v_ptr is not None:
        block -= tl.cdiv(k_heads, HEADS)
        process_heads(
            at(v_ptr, row, token, 0, v_row_stride, v_token_stride, 0, ALIGN), v_head_stride,
            at(v_out_ptr, out_row, out_token, 0, v_out_row_stride, v_out_token_stride, 0, ALIGN), v_out_head_stride,
            v_heads, block, block + blocks_per_program, kept, cos, sin, rotates, None, 0, 0,
            _scale(v_scale_ptr, v_scale_bits, REAL), V_HEAD_DIM, 0, 0, 0, 0, 0, V_FLOAT8, False, ALIGN, HEADS, WIDTH,
        )  # fmt: skip


@triton.jit
def _scale(ptr: tl.tensor, bits: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    scale = from_bits(bits, REAL)
    if ptr is not None:
        scale = widen(tl.load(ptr + tl.zeros((1, 1, 1), tl.int32)), REAL)
    return scale
