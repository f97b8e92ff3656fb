"""The format of a job: the 64-bit words that compiled code reads a call from.

In order, they are a header, the kernel's own words, a block for each port, and the words of `Kernel.run`. All but the
last are made once for each `Spec`. The gate completes each port's block from its record, and kernels read the block.
"""

import struct
from collections.abc import Sequence

from ..layout import ITEMSIZE
from . import READABLE
from .spec import Port, Rule, Spec

# The header. OFFSET_AT is the index of the int offset. ONE holds 1, the size of an absent axis.
CHECKED, FIRST_PORT, PORTS_END, OFFSET_AT, ONE, HEADER_WORDS = range(6)

# A port's block. Groups of four words follow the axes b, s, h, d.
B, S, H, D = range(4)
# What the gate fills in. Strides are in bytes, and 0 where the size is 1. LOW and HIGH bound the array's bytes.
ADDRESS, SIZE, STRIDE, LOW, HIGH = 0, 1, 5, 9, 10
# Indices into the record, and each axis's `Rule` with its constant or the index of the size that it compares with.
SIZE_AT, STRIDE_AT, RULE, RULE_VALUE = 11, 15, 19, 23
# OWN_INPUT is the index of a block. DTYPE is an index into READABLE.
# STRIDE_UNIT is the bytes in a record's stride of 1. IS_PACKED asks that the features lie side by side.
ADDRESS_AT, ITEM_SIZE, STRIDE_UNIT, DTYPE, IS_NEW, IS_WRITTEN, IS_PACKED, OWN_INPUT, PORT_WORDS = range(27, 36)


class Format:
    """Where everything lies in the jobs of one `Spec`."""

    def __init__(self, spec: Spec, own_words: int = 0) -> None:
        self._spec = spec
        self._first = HEADER_WORDS + own_words
        self.offset_at = self._first + PORT_WORDS * len(spec.ports)
        self._records, end = {}, self.offset_at + 1
        for port in spec.ports:
            self._records[port] = end
            end += 1 + len(port.layout) if port.new_like else 2 + 2 * len(port.layout)
        self.pack = struct.Struct(f"{end - self.offset_at}q").pack
        """Makes the end of a job from the words of `Kernel.run`."""

    def block(self, port: Port | None) -> int:
        """The index of a port's block; 0 for None."""
        return self._first + PORT_WORDS * self._spec.ports.index(port) if port else 0

    def start(self, own_words: Sequence[int] = ()) -> bytearray:
        """All that comes before the words of `Kernel.run`."""
        words = [0, self._first, self.offset_at, self.offset_at, 1, *own_words]
        for port in self._spec.ports:
            words += self._port_words(port)
        return bytearray(struct.pack(f"{len(words)}q", *words))

    def _size_at(self, port: Port, axis: str) -> int:
        port = port.new_like or port
        return self._records[port] + 2 + port.layout.index(axis) if axis in port.layout else ONE

    def _port_words(self, port: Port) -> list[int]:
        words = [0] * PORT_WORDS
        strides_at = self._records[port] + (1 if port.new_like else 2 + len(port.layout))
        for i, axis in enumerate("bshd"):
            rule, other, other_axis = port.rules.get(axis, (Rule.ANY, None, ""))
            size = port.shape[port.layout.index(axis)] if axis in port.layout else 1
            words[SIZE_AT + i] = self._size_at(port, axis)
            words[STRIDE_AT + i] = strides_at + port.layout.index(axis) if axis in port.layout else ONE
            words[RULE + i], words[RULE_VALUE + i] = rule, self._size_at(other, other_axis) if other else size
        words[ADDRESS_AT:] = (
            self._records[port],
            ITEMSIZE[port.dtype],
            1 if self._spec.strides_in_bytes else ITEMSIZE[port.dtype],
            READABLE.index(port.dtype) if port.dtype in READABLE else -1,
            port.new_like is not None,
            port.written,
            not port.any_feature_stride,
            self.block(port.own_input),
        )
        return words


def float_bits(value: float) -> int:
    """A float64 as a word."""
    bits: int = struct.unpack("q", struct.pack("d", value))[0]
    return bits
