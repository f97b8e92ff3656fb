"""The format of a job: the 64-bit words that tell the compiled loop what to do.

A header, a block for each source and a block for each operand are the same for all calls of the same shapes. What
changes comes last: the int offset, and the addresses of the inputs, the sources and the outputs.
"""

import struct

from ...plan import Phases
from .. import READABLE, SLOTS, Call, Source

(
    KERNEL,  # the compiled loop's address, for the threads
    BATCH,
    LENGTH,
    HEAD_DIM,
    START,
    PAIRS,
    OPERANDS,
    OUTPUTS,  # the index of the first output's address
    TILE,  # how many tokens' cos and sin are made at a time
    SEQUENCES,
    TABLE_HEADS,
    SIGN,
    COORDINATES,  # 1 where one position serves every pair
    TURNS,  # this and the next two: the addresses of the plan's phases
    REST_TURNS,
    AXES,
    MAGNITUDE,  # the bits of a float64
    HEADER_WORDS,
) = range(18)

# A source's block: the index of the word with its address (0 if it is absent), an index into READABLE, its strides.
INDEX, DTYPE, BATCH_STRIDE, TOKEN_STRIDE, HEAD_STRIDE, SOURCE_WORDS = range(6)
INT64, INT32, FLOAT64, FLOAT32 = range(len(READABLE))
POSITIONS, OFFSET, BOUNDARIES, COS, SIN, FIRST_OPERAND = (HEADER_WORDS + SOURCE_WORDS * i for i in range(6))

# An operand's block: its number of heads, the input's three strides, the output's three strides.
HEADS, SOURCE_STRIDES, TARGET_STRIDES, OPERAND_WORDS = 0, 1, 4, 7


def fixed_part(call: Call, kernel: int, tile: int, phases: Phases) -> bytes:
    per_axis = call.sources.get("positions", Source()).strides[2] != 0
    first_source = FIRST_OPERAND + (OPERAND_WORDS + 1) * len(call.operands) + 1
    header = {
        KERNEL: kernel,
        BATCH: call.batch,
        LENGTH: call.length,
        HEAD_DIM: call.head_dim,
        START: call.plan.start,
        PAIRS: call.pairs,
        OPERANDS: len(call.operands),
        OUTPUTS: first_source + len(call.sources),
        TILE: tile,
        SEQUENCES: call.sequences,
        TABLE_HEADS: call.table_heads,
        SIGN: call.plan.sign,
        COORDINATES: call.plan.coordinates if per_axis else 1,
        TURNS: phases.whole.ctypes.data,
        REST_TURNS: phases.rest.ctypes.data,
        AXES: phases.axes.ctypes.data,
        MAGNITUDE: struct.unpack("q", struct.pack("d", call.plan.magnitude))[0],
    }
    words = [header[index] for index in range(HEADER_WORDS)]
    for slot in SLOTS:
        if source := call.sources.get(slot):
            words += first_source + list(call.sources).index(slot), READABLE.index(source.dtype), *source.strides
        else:
            words += [0] * SOURCE_WORDS
    for operand in call.operands:
        words += operand.heads, *operand.source, *operand.target
    return struct.pack(f"{len(words)}q", *words)


def changing_part(call: Call) -> struct.Struct:
    return struct.Struct(f"{1 + 2 * len(call.operands) + len(call.sources)}q")
