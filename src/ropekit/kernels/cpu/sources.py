"""Reads single elements of a job's arrays, whose dtype is known only at run time."""

import math
from collections.abc import Iterator

from numba import types
from numba.core import cgutils

from .. import READABLE
from .. import job as j
from .emit import F32, F64, I32, I64, Emitter, Value, step


def element(e: Emitter, job: Value, port: Value, *indices: Value) -> Value:
    """The address at these indices along b, s and h, in the port whose block starts at the word `port`."""
    block = e.at(job, port, 8)
    address = e.word(block, j.ADDRESS)
    for axis, index in enumerate(indices):
        address = e.at(address, index, e.word(block, j.STRIDE + axis))
    return address


def each_dtype(e: Emitter, job: Value, port: Value, *dtypes: str) -> Iterator[str]:
    """Yields each dtype within a branch that runs if the port has it."""
    for dtype in dtypes:
        with e.if_then(e.icmp_signed("==", e.word(e.at(job, port, 8), j.DTYPE), I64(READABLE.index(dtype)))):
            yield dtype


def read_integer(e: Emitter, job: Value, port: Value, *indices: Value) -> Value:
    """0 if the port holds floats."""
    address, value = element(e, job, port, *indices), e.variable(I64(0))
    for dtype in each_dtype(e, job, port, "int64", "int32"):
        e.store(e.sext(e.read(address, I64 if dtype == "int64" else I32), I64), value)
    return e.load(value)


def read_float(e: Emitter, job: Value, port: Value, *indices: Value) -> Value:
    """0 if the port holds integers."""
    address, value = element(e, job, port, *indices), e.variable(F64(0))
    for dtype in each_dtype(e, job, port, "float64", "float32"):
        e.store(e.fpext(e.read(address, F64 if dtype == "float64" else F32), F64), value)
    return e.load(value)


integer = step(returns=types.int64)(read_integer)


@step(returns=types.Tuple((types.int64, types.float64)))
def position(e: Emitter, job: Value, port: Value, row: Value, token: Value, axis: Value) -> Value:
    """An element, as an integer and a fraction. The fraction is NaN for what has no angle."""
    value = read_float(e, job, port, row, token, axis)
    has_angle = e.fcmp_ordered("<", e.extern("llvm.fabs.f64", F64, value), F64(2.0**62))
    whole = e.fptosi(e.select(has_angle, value, F64(0)), I64)
    rest = e.select(has_angle, e.fsub(value, e.sitofp(whole, F64)), F64(math.nan))
    return cgutils.make_anonymous_struct(e.builder, (e.add(whole, read_integer(e, job, port, row, token, axis)), rest))
