"""Tries the calls that a first test leaves out: other shapes, unusual positions and half precision."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from .. import faults
from ..angles import Angles
from ..arrays import Floats, swap_heads_and_sequence
from ..findings import Findings
from ..pairs import BEYOND_ROUNDING
from .angles import AngleReader
from .function import DTYPES, TOKENS, Function, Refused
from .pairs import agrees


def check_shapes(function: Function, matrices: Floats, found: Findings) -> None:
    """Each call must agree with `matrices`, which one batch row and one head gave at the same positions."""
    rows, heads = (2 if "b" in function.layout else 1), (3 if "h" in function.layout else 1)
    forward, backward = np.arange(TOKENS), np.arange(TOKENS)[::-1]

    def wrong(what: str, b: int, h: int, positions: np.ndarray) -> bool:
        x = function.random_input(b, h, positions.shape[-1])
        wanted = matrices[positions]
        try:
            return not agrees(function(x, positions), wanted[:, None] if positions.ndim == 2 else wanted, x)
        except Refused as refusal:
            found.notes.append(f"It refuses {what} ({refusal}).")
            return False

    if wrong("several heads", 1, heads, forward):
        found.problems.append(faults.HEADS_DIFFER)
    elif wrong("several batch rows", rows, 1, forward):
        found.problems.append(faults.ROWS_DIFFER)
    elif function.ignores_positions:
        return
    elif wrong("a single token", rows, heads, forward[-1:]):
        found.problems.append(
            "A single token, as in decoding, rotates differently than in a sequence: make that path use its position, "
            "and write every batch row and head."
        )
    elif wrong("positions out of order", 1, 1, np.array([0, 2, 1, 3])):
        found.notes.append("It takes positions to be consecutive, which padded and packed sequences are not.")
    elif function.by_row and rows > 1 and wrong("positions for each row", rows, 1, np.stack([forward, backward])):
        found.problems.append(faults.ROWS_SHARE_POSITIONS)


def check_rows_of_positions(function: Function, matrices: Floats, found: Findings) -> None:
    """Code for `(b, s)` positions and the other layout can broadcast correctly by chance when they are `(s,)`."""

    def right(layout: str) -> bool:
        x = function.random_input(1, 1, TOKENS)
        with suppress(Refused):
            return agrees(replace(function, layout=layout, by_row=True)(x, np.arange(TOKENS)), matrices, x)
        return False

    other = swap_heads_and_sequence(function.layout)
    if {"b", "h"} <= set(function.layout) and right(other) and not right(function.layout):
        found.notes.append(f"It is right only for positions (s,). Given (b, s), it takes x to be {other!r}.")


def check_unusual_positions(reader: AngleReader, angles: Angles, found: Findings) -> None:
    """Few models need negative or fractional positions, so a wrong result is a note, and an error is no fault."""
    for kind, start in (("Negative", -3), ("Fractional", 0.5)):
        positions = start + np.arange(TOKENS)
        with suppress(Refused):
            wanted = reader.starting_at(0)[0] * np.exp(1j * np.outer(positions, angles.frequencies))
            if not np.abs(reader.at(*positions) - wanted).max() <= BEYOND_ROUNDING * angles.magnitude:
                found.notes.append(f"{kind} positions give a wrong result, with no error.")


def check_half_precision(reader: AngleReader, angles: Angles, found: Findings) -> None:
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
