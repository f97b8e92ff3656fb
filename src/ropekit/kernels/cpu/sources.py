"""Reads the arrays that a job's angles come from."""

import math

from numba import types
from numba.core import cgutils

from . import job as j
from .emit import F32, F64, I32, I64, Emitter, Value, step


def element(e: Emitter, job: Value, source: Value, row: Value, token: Value, head: Value) -> Value:
    """An address in the source whose block starts at the word `source`."""
    block = e.at(job, source, 8)
    address = e.word(job, e.word(block, j.INDEX))
    for index, stride in ((row, j.BATCH_STRIDE), (token, j.TOKEN_STRIDE), (head, j.HEAD_STRIDE)):
        address = e.at(address, index, e.word(block, stride))
    return address


@step(returns=types.Tuple((types.int64, types.float64)))
def number(e: Emitter, job: Value, source: Value, row: Value, token: Value, axis: Value) -> Value:
    """An element, as an integer and a fraction. The fraction is NaN for what has no angle."""
    address = element(e, job, source, row, token, axis)
    whole, rest = cgutils.alloca_once_value(e.builder, I64(0)), cgutils.alloca_once_value(e.builder, F64(0))
    for dtype, kind in ((j.INT64, I64), (j.INT32, I32), (j.FLOAT64, F64), (j.FLOAT32, F32)):
        with e.if_then(e.icmp_signed("==", e.word(e.at(job, source, 8), j.DTYPE), I64(dtype))):
            value = e.read(address, kind)
            if kind in (I64, I32):
                e.store(e.sext(value, I64), whole)
                continue
            value = e.fpext(value, F64)
            has_angle = e.fcmp_ordered("<", e.extern("llvm.fabs.f64", F64, value), F64(2.0**62))
            integer = e.fptosi(e.select(has_angle, value, F64(0)), I64)
            e.store(integer, whole)
            e.store(e.select(has_angle, e.fsub(value, e.sitofp(integer, F64)), F64(math.nan)), rest)
    return cgutils.make_anonymous_struct(e.builder, (e.load(whole), e.load(rest)))
