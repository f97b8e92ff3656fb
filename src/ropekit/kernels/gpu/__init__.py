"""The fused GPU kernel's launch. Tile sizes follow from the shapes, so no call waits for autotuning."""

import math
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.layout import Array
from ...core.plan import Plan, phases
from .. import gate
from .. import job as j
from ..spec import Operand, Spec
from . import arguments, entries
from .backward import BACKWARD_RUNS

THREADS = 128
"""In a program."""
MAX_HEAD_DIM = 4096
"""A program holds whole heads in registers."""
_PROGRAMS = 1024
"""Heads are spread over more programs until there are about this many: eight for each multiprocessor of an H100."""


def phase_table(plan: Plan) -> NDArray[np.int64]:
    """What the kernel reads at `phases_ptr`."""
    return np.stack([field.view(np.int64) for field in phases(plan.text)], axis=1)


class Kernel:
    """One launch for every two operands, or for q, k and v with a cache."""

    warps = THREADS // 32
    phases: Array = None
    """`phase_table` on the device. It must be set before `run`."""

    def __init__(self, spec: Spec) -> None:
        form, step = j.Format(spec), 3 if spec.slots else 2
        self._job, self._pack, self._admit = form.start(), form.pack, gate.compiled()
        self._launches = [_Launch(spec, form, spec.operands[i : i + step]) for i in range(0, len(spec.operands), step)]

    @staticmethod
    def weight_grad_rows(tokens: int, head_dim: int, by_head: bool) -> int:
        """A row for each program. Programs that take different heads can share a row that has a place for each head."""
        return -(-tokens // arguments.tile(head_dim)[0]) * (1 if by_head else int(BACKWARD_RUNS.value))

    def run(self, words: Sequence[int], arrays: tuple[Array, ...], checked: bool) -> bool:
        buffer = self._job + self._pack(id(arrays), *words)
        job = memoryview(buffer).cast("q")
        job[j.CHECKED] = checked
        if not self._admit(buffer):
            return False
        for kernel, grid, values in self.launches(job, arrays):
            kernel[grid](*values, num_warps=self.warps)
        return True

    def launches(
        self, job: memoryview, arrays: Sequence[Array]
    ) -> Iterator[tuple[Any, tuple[int, int], Sequence[Any]]]:
        for launch in self._launches:
            grid, values = launch.bind(job, arrays, self.phases)
            if grid[0] and grid[1]:
                yield launch.kernel, grid, values


class _Launch:
    """Puts one launch's arguments in the kernel's order. All that can be is worked out beforehand."""

    _PER_CALL = (
        "phases_ptr",
        "tokens",
        "blocks_per_program",
        "ALIGN",
        "TABLE_ALIGN",
        "cos_pair_stride",
        "sin_pair_stride",
    )

    def __init__(self, spec: Spec, form: j.Format, operands: Sequence[Operand]) -> None:
        named = arguments.Arguments(spec, form, operands)
        self.kernel = entries.rotate_kernel if named.is_plain else entries.fused_kernel
        names = self.kernel.arg_names
        # An argument that the call does not have is None if it is a pointer, and otherwise 0.
        absent = {name: None if name.endswith("_ptr") else 0 for name in names}
        words = {name: index for name, index in named.words.items() if name in names}
        fixed = absent | named.fixed
        places = {name: i for i, name in enumerate((*fixed, *words, *self._PER_CALL))}
        places |= {name: len(fixed) + len(words) + len(self._PER_CALL) + i for name, i in named.arrays.items()}
        self._fixed, self._words = tuple(fixed.values()), itemgetter(*words.values())
        self._in_order = itemgetter(*(places[name] for name in names))
        self._strides, self._table_strides = itemgetter(*named.strides), named.table_strides
        self._pair_strides = named.pair_strides
        self._heads = [named.words[f"{name}_heads"] for name in "qkv"[: len(operands)]]
        self._first = form.block(operands[0].x) + j.SIZE
        self._tile_tokens, self._tile_heads = named.fixed["TOKENS"], named.fixed["HEADS"]
        self._runs, self._one_block = named.runs, spec.has_tables_by_head
        self._flat_weights = named.flat_weight_strides

    def bind(self, job: memoryview, arrays: Sequence[Array], table: Array) -> tuple[tuple[int, int], Sequence[Any]]:
        tokens = job[self._first + j.B] * job[self._first + j.S]
        tiles, blocks = -(-tokens // self._tile_tokens), 0
        for at in self._heads:
            blocks -= -job[at] // self._tile_heads
        runs = self._runs or (blocks if self._one_block else -(-_PROGRAMS // (tiles or 1)))
        run = -(-blocks // (runs or 1)) or 1
        of_tables: tuple[int | None, ...] = (16, None, None)
        if self._table_strides:
            pair_strides = [None if job[at] == size else job[at] for at, size in self._pair_strides]
            of_tables = math.gcd(16, *[job[at] for at in self._table_strides]), *pair_strides
        align = math.gcd(16, *self._strides(job), *self._flat_weights)
        values = (*self._fixed, *self._words(job), table, tokens, run, align, *of_tables, *arrays)
        return (tiles, -(-blocks // run)), self._in_order(values)
