"""Intrinsics that write one token's row of the buffer: the cos of its `pairs` pairs, and `to_sin` bytes on their sin.

`real` is the size of the type that the kernel computes in. Rows are padded to whole vectors.
"""

import math

from .emit import F32, F64, I32, I64, WIDTH, Emitter, Value, constant, like, real_type, step


@step(literals=1)
def whole_angles(
    e: Emitter, real: int, pairs: Value, row: Value, to_sin: Value, magnitude: Value, turns: Value, position: Value
) -> None:
    """For one integer position."""
    with e.loop(I64(0), pairs, WIDTH) as i:
        # LLVM's plain product wraps. Numba's own signed one would be assumed never to overflow.
        phase = e.mul(e.splat(position), e.read(e.at(turns, i, 8), I64, WIDTH))
        _write_cos_sin(e, real, phase, e.splat(e.bitcast(magnitude, F64)), e.at(row, i, real), to_sin)


@step()
def add_coordinate(
    e: Emitter,
    pairs: Value,
    scratch: Value,
    axes: Value,
    axis: Value,
    turns: Value,
    whole: Value,
    rest_turns: Value,
    rest: Value,
) -> None:
    """Notes the phases of the pairs that follow `axis`, at `whole + rest`. Axis 0 comes first, and takes every pair."""
    with e.loop(I64(0), pairs, WIDTH) as i:
        phase = e.mul(e.splat(whole), e.read(e.at(turns, i, 8), I64, WIDTH))
        more = e.fmul(e.splat(rest), e.read(e.at(rest_turns, i, 8), F64, WIDTH))
        # Between 2 and 4, the low 51 bits of a float64 are its fraction in fixed point.
        bits = e.bitcast(e.fadd(e.fsub(more, e.math("rint", more)), constant(more, 3.0)), phase.type)
        phase = e.add(phase, e.shl(bits, constant(bits, 13)))
        # The lowest bit is far below any rounding error, so it is free to mark a NaN.
        phase = e.or_(e.and_(phase, constant(phase, -2)), e.zext(e.is_nan(more), phase.type))
        axis_lanes = e.splat(axis)
        own = e.icmp_signed("==", e.read(e.at(axes, i, 8), I64, WIDTH), axis_lanes)
        own = e.or_(own, e.icmp_signed("==", axis_lanes, constant(phase, 0)))
        e.write(e.at(scratch, i, 8), e.select(own, phase, e.read(e.at(scratch, i, 8), I64, WIDTH)))


@step(literals=1)
def noted_angles(
    e: Emitter, real: int, pairs: Value, row: Value, to_sin: Value, magnitude: Value, scratch: Value
) -> None:
    """For the phases that `add_coordinate` noted."""
    with e.loop(I64(0), pairs, WIDTH) as i:
        phase = e.read(e.at(scratch, i, 8), I64, WIDTH)
        scale = e.splat(e.bitcast(magnitude, F64))
        marked = e.icmp_signed("!=", e.and_(phase, constant(phase, 1)), constant(phase, 0))
        _write_cos_sin(e, real, phase, e.select(marked, constant(scale, math.nan), scale), e.at(row, i, real), to_sin)


@step(literals=1)
def copy_table(e: Emitter, real: int, pairs: Value, row: Value, table: Value, sign: Value) -> None:
    """Copies a row of the caller's table, times `sign`. Any NaN becomes the plain one, which rounding relies on."""
    kind = real_type(real)
    full = e.and_(pairs, I64(-WIDTH))
    for start, stop, width in ((I64(0), full, WIDTH), (full, pairs, 1)):
        with e.loop(start, stop, width) as i:
            value = e.fmul(e.read(e.at(table, i, real), kind, width), e.splat(e.sitofp(sign, kind), width))
            e.write(e.at(row, i, real), e.select(e.is_nan(value), constant(value, math.nan), value))


def _write_cos_sin(e: Emitter, real: int, phase: Value, magnitude: Value, address: Value, to_sin: Value) -> None:
    """`phase` is in units of 2**-64 turns. Taylor series serve within an eighth of a turn of the nearest quarter."""
    bits, terms = (64, 8) if real == 8 else (32, 5)
    if real == 4:
        phase = e.trunc(e.lshr(phase, constant(phase, 32)), like(phase, I32))
        magnitude = e.fptrunc(magnitude, like(phase, F32))
    angle = e.sitofp(e.shl(phase, constant(phase, 2)), magnitude.type)
    angle = e.fmul(angle, constant(angle, math.tau / 2 ** (bits + 2)))
    square = e.fmul(angle, angle)

    def series(first_power: int) -> Value:
        *others, total = (constant(angle, (-1) ** k / math.factorial(2 * k + first_power)) for k in range(terms))
        for coefficient in reversed(others):
            total = e.math("fmuladd", total, square, coefficient)
        return total

    cos, sin = series(0), e.fmul(series(1), angle)
    quarters = e.add(phase, constant(phase, 1 << (bits - 3)))  # counted by the top two bits
    odd = e.icmp_signed("<", e.shl(quarters, constant(phase, 1)), constant(phase, 0))
    magnitude = e.select(e.icmp_signed("<", quarters, constant(phase, 0)), e.fneg(magnitude), magnitude)
    e.write(address, e.fmul(e.select(odd, e.fneg(sin), cos), magnitude))
    e.write(e.add(address, to_sin), e.fmul(e.select(odd, cos, sin), magnitude))
