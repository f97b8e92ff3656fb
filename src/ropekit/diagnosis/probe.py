"""Probes a function `fn(x, positions)`. It makes dumps of it to measure, and tries what no single dump can show."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..rope import Rope
from . import mistakes, report
from .compare import Findings, same_frequencies
from .dump import (
    TOLERANCES,
    Dump,
    Tolerance,
    as_complex,
    as_numpy,
    float32_error,
    largest_error,
    swap_heads_and_sequence,
)
from .measure import BaseFit, PairedDump, allowed_error, measure, orient, stored_dtype
from .report import CANNOT_TELL, Diagnosis, Finding, NotRope, ranges
from .rotation import (
    BEYOND_ROUNDING,
    FAILED_PRECISION,
    FLOAT32_NOISE,
    HALF_BITS,
    Angles,
    Criteria,
    Flags,
    Floats,
    Indices,
    Pairs,
    Rotations,
    Target,
    half_dtype,
)

TOKENS = 4
"""The tokens in most calls. Their positions are consecutive, so a function that takes only an offset can be probed."""

_LONGEST_INPUT = 2**13

_FARTHEST_COORDINATE = 1024
# The sweep ends at 2**20, since some functions build a table up to the largest position. It also starts between the
# powers of two, because only there is the product of position and frequency rounded.
_STARTS = [int(2**octave * step) for octave in range(2, 20) for step in (1, 1.37, 1.74)] + [2**20]

_FARTHEST_REPEAT = 2**17
_DTYPE_BY_LAST_EXACT_INTEGER = {2**8: "bfloat16", 2**11: "float16 or TF32"}

DTYPES = {
    "numpy": ("float32", "float16", "float64"),
    "torch": ("float32", "bfloat16", "float16", "float64"),
    "jax.numpy": ("float32", "bfloat16", "float16"),
    "mlx.core": ("float32", "bfloat16", "float16"),
}
"""For each module of arrays, the dtypes of `x` to try, in order. Each library's usual half precision comes second."""


Sweep = Mapping[int, Rotations]
"""For each starting position, the rotations `(TOKENS, pairs)` of the tokens from there."""


class Refused(Exception):
    """The function raised, or returned something other than an array of its input's shape."""


@dataclass(frozen=True)
class Function:
    """The user's function, and the way to call it."""

    fn: Callable[[Any, Any], Any]
    head_dim: int
    layout: str
    library: str
    dtype: str
    by_row: bool
    """It takes positions `(b, s)`, not `(s,)`."""
    moving_axes: tuple[bool, ...] = ()
    """Empty unless it takes coordinates. Then, for each axis, whether its coordinate is the position or stays 0."""
    axes_first: bool = False
    """It takes coordinates `(axes, ..., s)`, as M-RoPE in transformers does, not `(..., s, axes)`."""
    ignores_positions: bool = False
    """It counts the tokens itself, so only a long input reaches a far position."""

    def __call__(self, x: Floats, positions: NDArray[Any]) -> Floats:
        """`x` and the result are `(b, h, s, d)`, whatever the layout."""
        return self.call(x, positions)[0]

    def call(self, x: Floats, positions: NDArray[Any]) -> tuple[Floats, bool]:
        """The result, and whether it came as the kind of array that went in."""
        axes = ["bhsd".index(letter) for letter in self.layout]
        axes = [axis for axis in range(4) if axis not in axes] + axes
        moved = x.transpose(axes)
        shape = moved.shape[-len(self.layout) :]
        if self.by_row:
            positions = np.broadcast_to(positions, (len(x), x.shape[2]))
        if self.moving_axes:
            positions = np.stack([positions * moves for moves in self.moving_axes], 0 if self.axes_first else -1)
        given = self._array(moved.reshape(shape), self.dtype)
        given_positions = self._array(positions, "float32" if positions.dtype == float else None)
        try:
            with np.errstate(all="ignore"):
                out = self.fn(given, given_positions)
            out = given if out is None else out[0] if isinstance(out, tuple | list) else out
            values = as_numpy(out)
        except Exception as error:
            raise Refused(f"{type(error).__name__}: {str(error).strip()[:200]}".splitlines()[0]) from error
        if values.shape != shape:
            raise Refused(f"it returned shape {values.shape} for x of shape {shape}")
        return values.reshape(moved.shape).transpose(np.argsort(axes)), isinstance(out, type(given))

    def at(self, vector: Floats, positions: NDArray[Any]) -> Floats:
        """`(s, d)`: the result for one vector at each position."""
        return self(np.tile(vector, (1, 1, len(positions), 1)), positions).reshape(len(positions), -1)

    def starting_at(self, vector: Floats, start: int) -> Floats:
        """`(TOKENS, d)`: the result for one vector at the positions from `start`."""
        if self.ignores_positions and start > _LONGEST_INPUT:
            raise Refused("no longer input was tried")
        return self.at(vector, np.arange(0 if self.ignores_positions else start, start + TOKENS))[-TOKENS:]

    def random_input(self, *shape: int) -> Floats:
        """The same random features each time, which every float dtype holds exactly."""
        return np.random.default_rng(0).integers(16, 65, (*shape, self.head_dim)) / 64

    def _array(self, values: NDArray[Any], dtype: str | None) -> Any:
        """Always a copy, since the function may write into it."""
        module = sys.modules[self.library]
        make = module.tensor if self.library == "torch" else module.array
        return make(values.copy(), dtype=dtype and getattr(module, dtype))


def connect(fn: Callable[[Any, Any], Any], head_dim: int, layout: str, axes: int) -> Function:
    """Finds a way to call `fn`: with coordinates for so many `axes` if it takes them, or else with positions.

    It prefers a way in which the result changes along the sequence, and then the given layout and float32.
    """
    working: list[tuple[tuple[bool, ...], Function]] = []
    refusals: dict[str, Refused] = {}
    for function in _ways_to_call(fn, head_dim, layout, axes):
        # More tokens than axes, so that the function cannot take the one for the other.
        tokens = TOKENS + len(function.moving_axes)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # warnings about the wrong kind of array would only mislead
                out, same_kind = function.call(np.tile(function.random_input(), (1, 1, tokens, 1)), np.arange(tokens))
        except Refused as refusal:
            if (function.layout, function.dtype, function.moving_axes) == (layout, "float32", ()):
                shape = (1, TOKENS) if function.by_row else (TOKENS,)
                refusals[f"{function.library} arrays, positions {shape}"] = refusal
            continue
        drawbacks = (
            bool((out == out[:, :, :1]).all()),
            function.layout != layout,
            len(function.moving_axes) != axes,
            function.dtype != "float32",
            not same_kind,
        )
        working.append((drawbacks, function))
        if not any(drawbacks):
            break
    if not working:
        tried = "".join(f"\n  {way}: {refusal}" for way, refusal in refusals.items())
        tried += f"\n  and coordinates with their {axes} axes last or first" if axes else ""
        raise ValueError(
            f"fn(x, positions) must return an array like x, which has layout {layout!r}, one batch row, one head, "
            f"{TOKENS} tokens and {head_dim} features. Cast or reshape inside fn if it needs more. Tried:{tried}"
        ) from [*refusals.values()][-1].__cause__
    function = min(working, key=lambda entry: entry[0])[1]
    return replace(function, ignores_positions=_ignores_positions(function))


def _ways_to_call(fn: Callable[[Any, Any], Any], head_dim: int, layout: str, axes: int) -> Iterator[Function]:
    coordinate_forms = [((True,) * axes, first) for first in (False, True) if axes]
    for order in (layout, swap_heads_and_sequence(layout)) if "h" in layout else (layout,):
        # A function cannot be written for a library that nobody has imported.
        for library in filter(sys.modules.get, DTYPES):
            for dtype, form, by_row in product(DTYPES[library], [*coordinate_forms, ((), False)], (False, True)):
                yield Function(fn, head_dim, order, library, dtype, by_row, *form)


def _ignores_positions(function: Function) -> bool:
    vector = function.random_input()
    first = function.starting_at(vector, 0)
    try:
        return bool((first != first[0]).any()) and np.array_equal(first, function.starting_at(vector, 1))
    except Refused:
        return False


@dataclass(frozen=True)
class AngleReader:
    """Reads the rotation of every pair in one call, from what the function does to the pair (1, 0)."""

    function: Function
    pairs: Pairs

    def starting_at(self, start: int) -> Rotations:
        return as_complex(self.function.starting_at(self._unit_pairs(), start), self.pairs.outputs)

    def at(self, *positions: float) -> Rotations:
        return as_complex(self.function.at(self._unit_pairs(), np.array(positions)), self.pairs.outputs)

    def dump(self, sweep: Sweep, axes: int = 0) -> Dump:
        """The calls of a sweep as one dump."""
        starts = np.repeat(list(sweep), TOKENS)
        before = np.tile(self._unit_pairs(), (len(starts), 1))
        after, rotations = np.zeros_like(before), np.concatenate(list(sweep.values()))
        after[:, self.pairs.outputs] = np.stack([rotations.real, rotations.imag], axis=-1)
        positions = starts + np.arange(len(starts)) % TOKENS
        return Dump.read(before, after, "sd", positions, axes=axes, lengths=starts + TOKENS)

    def _unit_pairs(self) -> Floats:
        return np.isin(np.arange(self.function.head_dim), self.pairs.inputs[:, 0]).astype(np.float64)


@np.errstate(all="ignore")
def examine_function(function: Function, layout: str, expected: Rope | None) -> Diagnosis:
    calling = [report.wrong_layout(function.layout, layout)] if function.layout != layout else []
    found = Findings(calling + [report.IGNORES_POSITIONS] * function.ignores_positions)
    try:
        _probe(function, expected, found)
        return found.diagnosis()
    except NotRope as reason:
        last = reason.finding
    except Refused as refusal:
        text = f"Cannot tell what it does: it failed on a call like one that it had taken ({refusal})."
        last = Finding(CANNOT_TELL, text)
    return Findings([*found.problems, last], found.notes).diagnosis()


def _probe(function: Function, expected: Rope | None, found: Findings) -> None:
    matrices = _read_matrices(function)
    pairs = _find_pairs(function, matrices)
    targets = Criteria(expected).targets(TOKENS) if expected else []
    target = min(targets, key=lambda one: not np.array_equal(one.pairs.order, pairs.order), default=None)
    found.add_pairs(pairs, target)
    if not len(pairs.inputs):
        return

    # Near positions come first, since a far one may change a function that keeps state.
    _check_shapes(function, matrices, found)
    _check_rows_of_positions(function, matrices, found)
    reader = AngleReader(function, pairs)
    if not function.ignores_positions:
        _check_unusual_positions(reader, _measure(reader, {0: reader.starting_at(0)}, target), found)
    sweep = _run_sweep(reader)
    _check_stateless(reader, sweep, found)

    angles = replace(_measure(reader, sweep, target), axes=_find_axes(reader, sweep))
    cause = _mix_up(angles, target, expected) if target and expected else None
    found.problems += [cause] if cause else []
    fit = found.add_angles(pairs, angles, target, compare=not cause)
    search, highest = _failure_search(reader, sweep, angles, fit, expected), max(sweep) + TOKENS - 1
    if (failure := search.first_failure()) is not None:
        fixed = expected is not None and expected.for_length(failure + 1) == expected.for_length(TOKENS)
        found.facts["fails_from"] = search.explain(failure, found, fixed=fixed)
        highest = highest if found.facts["fails_from"] else failure - 1
    found.facts["positions"] = (0.0, float(highest))
    _check_half_precision(reader, angles, found)

    if expected and expected.axes and angles.axes is None and (count := len(expected.axes.pairs)) > 1:
        text = (
            "Cannot tell which pair follows which axis, since fn took one position for each token and no coordinates. "
            f"Let its second argument be (s, {count}), (b, s, {count}), ({count}, s) or ({count}, b, s)."
        )
        if found.problems:
            found.notes.append(text)
        else:
            found.problems.append(Finding(CANNOT_TELL, text))
    _check_accuracy(reader, sweep, angles, target, expected, found)


def _measure(reader: AngleReader, sweep: Sweep, target: Target | None) -> Angles:
    """`sweep` starts at 0, and at as many powers of two as the function took."""
    lengths = np.abs(sweep[0])
    if np.ptp(lengths) > 2 * BEYOND_ROUNDING * np.median(lengths):
        raise NotRope(
            CANNOT_TELL,
            f"Cannot tell what it does: it multiplies a pair's length by {lengths.min():.3g} to {lengths.max():.3g}, "
            "depending on the pair or the position. A rotation keeps one magnitude.",
        )
    dtype = half_dtype(sweep[0].view(np.float64), 0.0)
    rounding = 2.0 ** -HALF_BITS[dtype] if dtype else FLOAT32_NOISE
    noise = max(float(np.abs(lengths / np.median(lengths) - 1).max()), rounding)
    # A small sine keeps its relative precision, down to float16's smallest number. And a float times a power of two
    # is exact, so those positions show the stored frequencies even in half precision.
    tolerance = Tolerance(dtype or "float32", noise, flat=2.0**-25, shaped=2 * noise, floor=0.0, float32_angles=False)
    dump = reader.dump(sweep)
    dump = dump.take(np.isin(dump.positions, [0, *2 ** np.arange(21)]))
    measured = measure(PairedDump(dump, tolerance, reader.pairs), dump.coordinates, None, slack=FAILED_PRECISION)
    assert measured is not None
    angles = measured[0]
    if target is None or not same_frequencies(angles, target.angles):
        return angles
    # Whole positions show a frequency only modulo 2 pi. Since those are the expected ones, this restores the rest.
    turns = np.round((target.angles.frequencies - angles.frequencies) / math.tau)
    return replace(angles, frequencies=angles.frequencies + math.tau * turns)


def _mix_up(angles: Angles, target: Target, expected: Rope) -> Finding | None:
    lengths = mistakes.wrong_lengths(target, expected, TOKENS, TOKENS)
    for mistake in (
        () if same_frequencies(angles, target.angles) else chain(lengths, mistakes.mix_ups(target, Criteria(expected)))
    ):
        same_magnitude = math.isclose(angles.magnitude, mistake.angles.magnitude, rel_tol=max(1e-5, 3 * angles.noise))
        if same_magnitude and same_frequencies(angles, mistake.angles):
            return mistake.finding
    return None


def _check_accuracy(
    reader: AngleReader, sweep: Sweep, angles: Angles, target: Target | None, expected: Rope | None, found: Findings
) -> None:
    """Holds the sweep to the tolerance of any dump, which finds errors under the 1% that `FailureSearch` looks for."""
    dump = reader.dump(sweep, len(expected.axes.pairs) if expected and expected.axes else 0)
    tolerance = Tolerance.of(dump)
    found.facts["dtype"], is_wrong = tolerance.dtype, angles.noise > TOLERANCES[tolerance.dtype]
    if target and expected:
        parts = dump.by_length(target, expected)
        found.facts.update(largest_error(parts))
        is_wrong = any(tolerance.wrong_vectors(part, own.pairs, own.angles).any() for own, part in parts)
    if is_wrong and not found.problems:
        text = (
            f"Its output is less exact than {tolerance.dtype} would be. If a step is meant to be in half precision, "
            "round the result to that dtype inside fn."
        )
        found.problems.append(Finding("precision", text))


def _read_matrices(function: Function, start: int = 0) -> Floats:
    """`(TOKENS, d, d)`: the function at the positions from `start`, as matrices `[position, output, input]`."""
    return np.stack([function.starting_at(vector, start) for vector in np.eye(function.head_dim)], axis=-1)


def _agrees(out: Floats, matrices: Floats, x: Floats) -> bool:
    """Whether `out` is `x` `(b, h, s, d)` times `matrices` `(s, d, d)` or `(b, 1, s, d, d)`."""
    wanted = (matrices @ x[..., None])[..., 0]
    return bool(np.abs(out - wanted).max() <= BEYOND_ROUNDING * np.abs(wanted).max())


def _find_pairs(function: Function, matrices: Floats) -> Pairs:
    """`matrices` are those of `_read_matrices` from position 0."""
    _check_linear(function, matrices)
    reaches = (matrices != 0).any(axis=0)  # [output, input]: whether that input ever reaches that output
    if (reaches.sum(axis=0) == 1).any():
        reaches |= _reaches_at_far_positions(function)
    if (lost := np.flatnonzero(~reaches.any(axis=0))).size:
        raise report.features_lost(lost)

    features_by_targets: dict[tuple[int, ...], list[int]] = {}
    for feature, column in enumerate(reaches.T):
        features_by_targets.setdefault(tuple(np.flatnonzero(column)), []).append(feature)
    order, gains = np.zeros(function.head_dim, np.intp), matrices[0].sum(axis=0)
    inputs, outputs = [], []
    for reached, features in features_by_targets.items():
        targets = list(reached)
        if len(targets) != len(features) or len(targets) > 2 or reaches[targets].sum() != len(targets) ** 2:
            raise NotRope(
                CANNOT_TELL,
                f"Cannot tell what it does: feature {features[0]} reaches outputs {ranges(targets)}, so the features "
                "do not rotate in separate pairs. Pass the rotation alone, without a projection.",
            )
        if len(features) == 2:
            targets = list(orient(matrices[:, targets][:, :, features], features, targets))
            gains[features] = np.linalg.norm(matrices[0][:, features], axis=0)
            inputs.append(features)
            outputs.append(targets)
        order[targets] = features
    return Pairs(np.array(inputs, np.intp).reshape(-1, 2), np.array(outputs, np.intp).reshape(-1, 2), gains, order)


def _reaches_at_far_positions(function: Function) -> Flags:
    """At the first positions, a slow pair's sine is zero in float16, so the pair looks like two copied features."""
    for start in (1000, 100):
        with suppress(Refused):
            if np.isfinite(far := _read_matrices(function, start)).all():
                return np.asarray((far != 0).any(axis=0))
    return np.zeros((function.head_dim, function.head_dim), bool)


def _check_linear(function: Function, matrices: Floats) -> None:
    if not np.isfinite(matrices).all():
        raise report.not_finite_at(f"positions 0 to {TOKENS - 1}")
    x = function.random_input(1, 1, TOKENS)
    if not _agrees(function(x, np.arange(TOKENS)), matrices, x):
        raise NotRope(
            CANNOT_TELL,
            "Cannot tell what it does: the result is not a linear function of each token alone. Pass the rotation "
            "without any norm, bias or dropout.",
        )


def _find_axes(reader: AngleReader, sweep: Sweep) -> Indices | None:
    """For each pair, the axis that rotates it alone as far as all axes together do, or -1. None without coordinates."""
    count = len(reader.function.moving_axes)
    if not count or reader.function.ignores_positions:
        return None
    start = max(start for start in sweep if start <= _FARTHEST_COORDINATE)
    misses = []
    for axis in range(count):
        function = replace(reader.function, moving_axes=tuple(other == axis for other in range(count)))
        misses.append(np.abs(replace(reader, function=function).starting_at(start) - sweep[start]).max(axis=0))
    movement = np.abs(sweep[start] - sweep[0][0]).max(axis=0)
    return np.where(np.min(misses, axis=0) <= BEYOND_ROUNDING * movement, np.argmin(misses, axis=0), -1)


def _check_shapes(function: Function, matrices: Floats, found: Findings) -> None:
    """Each call must agree with `matrices`, which one batch row and one head gave at the same positions."""
    rows, heads = (2 if "b" in function.layout else 1), (3 if "h" in function.layout else 1)
    forward, backward = np.arange(TOKENS), np.arange(TOKENS)[::-1]

    def wrong(what: str, b: int, h: int, positions: np.ndarray) -> bool:
        x = function.random_input(b, h, positions.shape[-1])
        wanted = matrices[positions]
        try:
            return not _agrees(function(x, positions), wanted[:, None] if positions.ndim == 2 else wanted, x)
        except Refused as refusal:
            found.notes.append(f"It refuses {what} ({refusal}).")
            return False

    if wrong("several heads", 1, heads, forward):
        found.problems.append(report.HEADS_DIFFER)
    elif wrong("several batch rows", rows, 1, forward):
        found.problems.append(report.ROWS_DIFFER)
    elif function.ignores_positions:
        return
    elif wrong("a single token", rows, heads, forward[-1:]):
        text = (
            "A single token, as in decoding, rotates differently than in a sequence: make that path use its position, "
            "and write every batch row and head."
        )
        found.problems.append(Finding("positions", text))
    elif wrong("positions out of order", 1, 1, np.array([0, 2, 1, 3])):
        found.notes.append("It takes positions to be consecutive, which padded and packed sequences are not.")
    elif function.by_row and rows > 1 and wrong("positions for each row", rows, 1, np.stack([forward, backward])):
        found.problems.append(report.ROWS_SHARE_POSITIONS)


def _check_rows_of_positions(function: Function, matrices: Floats, found: Findings) -> None:
    """Code for `(b, s)` positions and the other layout can broadcast correctly by chance when they are `(s,)`."""

    def right(layout: str) -> bool:
        x = function.random_input(1, 1, TOKENS)
        with suppress(Refused):
            return _agrees(replace(function, layout=layout, by_row=True)(x, np.arange(TOKENS)), matrices, x)
        return False

    other = swap_heads_and_sequence(function.layout)
    if {"b", "h"} <= set(function.layout) and right(other) and not right(function.layout):
        found.notes.append(f"It is right only for positions (s,). Given (b, s), it takes x to be {other!r}.")


def _check_unusual_positions(reader: AngleReader, angles: Angles, found: Findings) -> None:
    """Few models need negative or fractional positions, so a wrong result is a note, and an error is no fault."""
    for kind, start in (("Negative", -3), ("Fractional", 0.5)):
        positions = start + np.arange(TOKENS)
        with suppress(Refused):
            wanted = reader.starting_at(0)[0] * np.exp(1j * np.outer(positions, angles.frequencies))
            if not np.abs(reader.at(*positions) - wanted).max() <= BEYOND_ROUNDING * angles.magnitude:
                found.notes.append(f"{kind} positions give a wrong result, with no error.")


def _check_half_precision(reader: AngleReader, angles: Angles, found: Findings) -> None:
    """Finds angles that are computed in the dtype of `x`. That is a note, since the user may need only float32."""
    dtype = DTYPES[reader.function.library][1]
    half = replace(reader, function=replace(reader.function, dtype=dtype))
    with suppress(Refused):
        for start in (30, 300, 3000):
            wanted = reader.starting_at(start)
            if not np.abs(half.starting_at(start) - wanted).max() <= BEYOND_ROUNDING * angles.magnitude:
                found.notes.append(
                    f"With x in {dtype} it is wrong by position {start + TOKENS - 1}: compute the angles in float32, "
                    "whatever the dtype of x. Cast x inside fn to probe that case."
                )
                return


def _run_sweep(reader: AngleReader) -> Sweep:
    """Calls the function at ever farther positions, until it raises or its result is not finite."""
    sweep = {0: reader.starting_at(0)}
    with suppress(Refused):
        for start in _STARTS:
            if not np.isfinite(rotations := reader.starting_at(start)).all():
                break
            sweep[start] = rotations
    return sweep


def _check_stateless(reader: AngleReader, sweep: Sweep, found: Findings) -> None:
    """Repeats the sweep's calls from far to near, which must give the same results."""
    for start in sorted(sweep, reverse=True):
        if start <= _FARTHEST_REPEAT and start.bit_count() <= 1 and not _same(reader.starting_at(start), sweep[start]):
            text = (
                f"It remembers earlier calls: position {start} gives another result after a longer call. Compute the "
                "frequencies from each call's own length, and keep none."
            )
            found.problems.append(Finding("state", text))
            return


@dataclass(frozen=True)
class FailureSearch:
    reader: AngleReader
    sweep: Sweep
    angles: Angles
    intended: Callable[[int], tuple[Floats, float]]
    """For a sequence of this length: the right frequencies, and the magnitude relative to a short sequence's."""
    uncertainty: Floats
    """The uncertainty of the intended frequencies."""

    def first_failure(self) -> int | None:
        """A position that fails while the few before it do not. No earlier position of the sweep fails."""
        good = 0
        for bad in _STARTS:
            if bad not in self.sweep or not self._right(bad, self.sweep[bad]):
                break
            good = bad
        else:
            return None
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                right = self._right(middle, self._read_afresh(middle))
            except Refused:
                right = False
            good, bad = (middle, bad) if right else (good, middle)
        return bad + TOKENS - 1

    def explain(self, position: int, found: Findings, *, fixed: bool) -> int | None:
        """Says why `position` fails. Returns it, or None if the function only raises or rescales from there.

        `fixed` says that the frequencies should not change with the sequence's length up to that position.
        """
        try:
            tokens = self._read_afresh(position - TOKENS + 1)
        except Refused as refusal:
            found.notes.append(f"Positions from {position} could not be probed ({refusal}).")
            return None
        last = tokens[-1]
        error = np.abs(last - self._wanted(position - TOKENS + 1)[-1]).max() / self.angles.magnitude
        if not np.isfinite(tokens).all():
            cause = report.NOT_FINITE
        elif _same(last, self.sweep[0][0]):
            cause = report.TABLE_WRAPS
        elif _same(last, tokens[-2]):
            cause = self._why_repeated(position, last)
        elif error < position * float32_error(self.angles.frequencies).max():
            found.notes.append(report.float32_drift(position))
            return position
        elif self._frequencies_are_rounded():
            return position  # that fault has its own sentence
        elif not np.array_equal(self.intended(position + 1)[0], self.intended(1)[0]):
            cause = report.DOES_NOT_RESCALE
        elif self._rescales(position):
            if not fixed:
                found.notes.append(
                    f"Its frequencies change once a call reaches position {position}, as those of dynamic NTK and "
                    "LongRoPE do. To check farther positions, pass an expected Rope that is right up to there."
                )
                return None
            text = "all its frequencies change, and the expected ones do not. Check the scaling and its trained length"
            cause = Finding("length", text)
        elif np.abs(np.abs(last) / self.angles.magnitude - 1).max() > FAILED_PRECISION / 2 + self.angles.noise:
            cause = report.LENGTH_CHANGES
        else:
            cause = report.LOW_PRECISION
        found.problems.append(report.from_position(position, cause))
        return position

    def _read_afresh(self, start: int) -> Rotations:
        self.reader.starting_at(0)  # dynamic NTK in transformers forgets its longest call after a short one
        return self.reader.starting_at(start)

    def _wanted(self, start: int) -> Rotations:
        frequencies, growth = self.intended(start + TOKENS)
        return np.asarray(growth * self.sweep[0][0] * np.exp(1j * np.outer(start + np.arange(TOKENS), frequencies)))

    def _right(self, start: int, tokens: Rotations) -> bool:
        allowed = FAILED_PRECISION + 2 * self.angles.noise + (start + TOKENS) * self.uncertainty
        return bool((np.abs(tokens - self._wanted(start)) <= allowed * self.angles.magnitude).all())

    def _frequencies_are_rounded(self) -> bool:
        """Whether the measured frequencies are the intended ones only after rounding to half precision."""
        error = np.abs(self.angles.frequencies - self.intended(1)[0])
        return bool(stored_dtype(self.angles) and (error > allowed_error(self.angles)).any())

    def _why_repeated(self, position: int, rotations: Rotations) -> Finding:
        """Why `position` has the same `rotations` as the position before it."""
        with suppress(Refused):
            if _same(self.reader.starting_at(position + TOKENS)[-1], rotations):
                return report.table_ends(position - 1)
        return report.positions_rounded(_DTYPE_BY_LAST_EXACT_INTEGER.get(position - 1, "too few bits"))

    def _rescales(self, position: int) -> bool:
        """Whether a far token changes the result for a nearer one in the same call."""
        near = position - TOKENS
        with suppress(Refused):
            alone = self._read_afresh(near)[0]
            beside_far_token = self.reader.at(near, near + 1, near + 2, position)[0]
            return not self.reader.function.ignores_positions and not _same(alone, beside_far_token)
        return False


def _failure_search(
    reader: AngleReader, sweep: Sweep, angles: Angles, fit: BaseFit | None, expected: Rope | None
) -> FailureSearch:
    """Far positions are judged by the frequencies that the function means to have, so no fault counts twice."""
    exact = np.zeros_like(angles.uncertainty)
    if expected and same_frequencies(angles, Target(short := expected.for_length(TOKENS)).angles):
        rotating = short.frequencies() != 0

        def intended(n: int) -> tuple[Floats, float]:
            rope = expected.for_length(n)
            return rope.frequencies()[rotating], rope.attention_factor / short.attention_factor

        return FailureSearch(reader, sweep, angles, intended, exact)
    if fit and fit.dtype and fit.fitting == fit.pairs == len(angles.frequencies):
        unrounded = np.copysign(fit.frequencies(), angles.frequencies)
        return FailureSearch(reader, sweep, angles, lambda n: (unrounded, 1.0), exact)
    return FailureSearch(reader, sweep, angles, lambda n: (angles.frequencies, 1.0), angles.uncertainty)


def _same(a: Rotations, b: Rotations) -> bool:
    return bool(np.abs(a - b).max() <= 1e-5 * np.abs(b).max())
