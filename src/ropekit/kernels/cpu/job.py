"""The format of a job: the 64-bit words that tell the compiled loops what to do.

A header, a block for each source and a block for each operand are the same for all calls of the same shapes. What
changes comes last: the int offset, and the addresses of the inputs, the sources and the outputs.
"""

import struct

from ...layout import ITEMSIZE
from ...plan import PADDING, Phases
from .. import READABLE, REAL_SIZE, SLOTS, Call

(
    LOOP,  # the address of the compiled outer loop, for the threads
    TURN,  # and of the inner one
    LENGTH,
    PAIRS,
    START,  # in bytes, as are the next three
    STOP,
    HEAD_SIZE,
    ROW_SIZE,  # of one token's cos and sin in the buffer
    TILE,  # how many tokens' rows are made at a time
    OPERANDS,
    SEQUENCES,
    TABLE_HEADS,
    SIGN,
    COORDINATES,  # 0 without positions; 1 where one position serves every pair
    TURNS,  # this and the next two: the addresses of the plan's phases
    REST_TURNS,
    AXES,
    MAGNITUDE,  # the bits of a float64
    INT_OFFSET,  # the index of its word
    HEADER_WORDS,
) = range(20)

# A source's block: the index of the word with its address (0 if it is absent), an index into READABLE, its strides.
INDEX, DTYPE, BATCH_STRIDE, TOKEN_STRIDE, HEAD_STRIDE, SOURCE_WORDS = range(6)
INT64, INT32, FLOAT64, FLOAT32 = range(len(READABLE))
POSITIONS, OFFSET, BOUNDARIES, COS, SIN, FIRST_OPERAND = (HEADER_WORDS + SOURCE_WORDS * i for i in range(6))

# An operand's block. For the input and the output: the index of the word with its address, and its strides.
X_INDEX, X_BATCH, X_TOKEN, X_HEAD, Y_INDEX, Y_BATCH, Y_TOKEN, Y_HEAD = range(8)
# How many heads share a row of the buffer, and how many of them are turned before the next token's.
HEADS, GROUP, OPERAND_WORDS = range(8, 11)

_BUFFER_BYTES = 65536
"""A tile's rows take at most this. A buffer that fits the L1 cache is slower head by head, since its runs are short."""
_GROUP = 2
"""For memory ordered by head. More heads share each load of a row, but their streams compete for cache sets."""


def row_size(pairs: int, dtype: str) -> int:
    return 2 * REAL_SIZE[dtype] * max(pairs + -pairs % PADDING, PADDING)


def fixed_part(call: Call, loop: int, turn: int, phases: Phases) -> bytes:
    count, size = len(call.operands), ITEMSIZE[call.dtype]
    changing = FIRST_OPERAND + OPERAND_WORDS * count
    first_source = changing + 1 + count
    positions = call.sources.get("positions")
    header = {
        LOOP: loop,
        TURN: turn,
        LENGTH: call.length,
        PAIRS: call.pairs,
        START: call.plan.start * size,
        STOP: (call.plan.start + 2 * call.pairs) * size,
        HEAD_SIZE: call.head_dim * size,
        ROW_SIZE: row_size(call.pairs, call.dtype),
        TILE: min(max(_BUFFER_BYTES // row_size(call.pairs, call.dtype), 1), call.length),
        OPERANDS: count,
        SEQUENCES: call.sequences,
        TABLE_HEADS: call.table_heads,
        SIGN: call.plan.sign,
        COORDINATES: 0 if positions is None else call.plan.coordinates if positions.strides[2] else 1,
        TURNS: phases.whole.ctypes.data,
        REST_TURNS: phases.rest.ctypes.data,
        AXES: phases.axes.ctypes.data,
        MAGNITUDE: struct.unpack("q", struct.pack("d", call.plan.magnitude))[0],
        INT_OFFSET: changing,
    }
    words = [header[index] for index in range(HEADER_WORDS)]
    for slot in SLOTS:
        if source := call.sources.get(slot):
            words += first_source + list(call.sources).index(slot), READABLE.index(source.dtype), *source.strides
        else:
            words += [0] * SOURCE_WORDS
    for n, operand in enumerate(call.operands):
        words += changing + 1 + n, *operand.source, first_source + len(call.sources) + n, *operand.target
        heads, (_, token_stride, head_stride) = 1 if call.table_heads > 1 else operand.heads, operand.source
        words += heads, _GROUP if 0 < abs(token_stride) < abs(head_stride) else max(heads, 1)
    return struct.pack(f"{len(words)}q", *words)


def changing_part(call: Call) -> struct.Struct:
    return struct.Struct(f"{1 + 2 * len(call.operands) + len(call.sources)}q")
