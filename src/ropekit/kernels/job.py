"""The format of a job: the 64-bit words that compiled code reads a call from.

In order, they are a header, the kernel's own words, a block for each port, the `id` of the tuple of arrays, and the
words of `Kernel.run`. All but the last two are made once for each `Spec`. The gate completes each port's block from
its record, and kernels read the block.
"""

import struct
from collections.abc import Sequence

from ..core.layout import ITEMSIZE
from . import READABLE, dlpack
from .spec import ArraySpec, Rule, Spec

# The header. OFFSET_AT is the index of the int offset. TENSOR is room for the DLTensor that DESCRIBER fills.
CHECKED, FIRST_PORT, PORTS_END, OFFSET_AT, DESCRIBER, TENSOR = range(6)
HEADER_WORDS = TENSOR + dlpack.TENSOR_WORDS

# A port's block. Groups of four words follow the axes b, s, h, d.
B, S, H, D = range(4)
# What the gate fills in. Strides are in bytes, and 0 where the size is 1. LOW and HIGH bound the array's bytes.
ADDRESS, SIZE, STRIDE, LOW, HIGH, DEVICE = 0, 1, 5, 9, 10, 11
# Each axis's place in the array's shape, or -1; its `Rule`; and the rule's constant, or the index of the other size.
AXIS, RULE, RULE_VALUE = 12, 16, 20
# RECORD and OWN_INPUT are indices into the job, or 0, and DTYPE is one into READABLE.
# STRIDE_UNIT is the bytes in a record's stride of 1. IS_PACKED asks that the features lie side by side.
RECORD, NDIM, ITEM_SIZE, STRIDE_UNIT, DTYPE, IS_WRITTEN, IS_PACKED, OWN_INPUT, PORT_WORDS = range(24, 33)


class Format:
    """Where everything lies in the jobs of one `Spec`."""

    def __init__(self, spec: Spec, own_words: int = 0) -> None:
        self._spec = spec
        self._first = HEADER_WORDS + own_words
        self._ports_end = self._first + PORT_WORDS * len(spec.arrays)
        self.offset_at = self._ports_end + 1
        self._records, end = {}, self.offset_at + 1
        for port in spec.arrays:
            if not (spec.describer and port.is_new):
                self._records[port] = end
                end += 2 if spec.describer else 3 + 2 * port.ndim
        self.pack = struct.Struct(f"{end - self._ports_end}n").pack
        """Makes the end of a job from the `id` of the tuple of arrays, and the words of `Kernel.run`."""

    def block(self, port: ArraySpec | None) -> int:
        """The index of a port's block; 0 for None."""
        return self._first + PORT_WORDS * self._spec.arrays.index(port) if port else 0

    def start(self, own_words: Sequence[int] = ()) -> bytearray:
        """All that comes before what `pack` makes."""
        words = [0, self._first, self._ports_end, self.offset_at, self._spec.describer, *[0] * dlpack.TENSOR_WORDS]
        words += own_words
        for port in self._spec.arrays:
            words += self._port_words(port)
        return bytearray(struct.pack(f"{len(words)}q", *words))

    def _port_words(self, port: ArraySpec) -> list[int]:
        words = [0] * PORT_WORDS
        for i, axis in enumerate("bshd"):
            rule, other, other_axis = port.rules.get(axis, (Rule.ANY, None, ""))
            size = port.shape[port.layout.index(axis)] if axis in port.layout else 1
            words[AXIS + i], words[RULE + i] = port.layout.find(axis), rule
            words[RULE_VALUE + i] = self.block(other) + SIZE + "bshd".index(other_axis) if other else size
        words[RECORD:] = (
            self._records.get(port, 0),
            port.ndim,
            ITEMSIZE[port.dtype],
            1 if self._spec.strides_in_bytes else ITEMSIZE[port.dtype],
            READABLE.index(port.dtype) if port.dtype in READABLE else -1,
            port.written,
            not port.any_feature_stride,
            self.block(port.own_input),
        )
        return words


def float_bits(value: float) -> int:
    """A float64 as a word."""
    bits: int = struct.unpack("q", struct.pack("d", value))[0]
    return bits
