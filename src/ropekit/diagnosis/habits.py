"""Calls of other shapes, and other positions and dtypes: the paths that a first test leaves out."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from .angles import Angles, Dial
from .pairs import COARSE, Pairs, agrees
from .report import Findings
from .subject import DTYPES, RUN, Refused, Subject, swapped


def check_shapes(subject: Subject, pairs: Pairs, found: Findings) -> None:
    """Each call must agree with what one row and one head gave at the same positions."""
    rows, heads = (2 if "b" in subject.layout else 1), (3 if "h" in subject.layout else 1)
    straight, backward = np.arange(RUN), np.arange(RUN)[::-1]

    def wrong(what: str, b: int, h: int, positions: np.ndarray) -> bool:
        x = subject.noise(b, h, positions.shape[-1])
        matrices = pairs.matrices[positions]
        try:
            return not agrees(subject(x, positions), matrices[:, None] if positions.ndim == 2 else matrices, x)
        except Refused as refusal:
            found.notes.append(f"It refuses {what} ({refusal}).")
            return False

    if wrong("several heads", 1, heads, straight):
        found.problems.append("Heads do not all turn alike: check the strides, and the axis that cos and sin follow.")
    elif wrong("several batch rows", rows, 1, straight):
        found.problems.append("Batch rows do not all turn alike: check the strides and the loop over the batch.")
    elif subject.counts:
        return
    elif wrong("a single token", rows, heads, straight[-1:]):
        found.problems.append(
            "A single token, as in decoding, turns otherwise than in a sequence: make that path use its position, "
            "and write every batch row and head."
        )
    elif wrong("positions out of order", 1, 1, np.array([0, 2, 1, 3])):
        found.notes.append("It takes positions to be consecutive, which padded and packed sequences are not.")
    elif subject.by_row and rows > 1 and wrong("positions for each row", rows, 1, np.stack([straight, backward])):
        found.problems.append(
            "Batch rows do not get their own positions, which breaks left padding: index cos and sin by row."
        )


def check_rows_of_positions(subject: Subject, pairs: Pairs, found: Findings) -> None:
    """Code for `(b, s)` positions and the other layout can broadcast rightly by chance when they are `(s,)`."""

    def right(layout: str) -> bool:
        x = subject.noise(1, 1, RUN)
        with suppress(Refused):
            return agrees(replace(subject, layout=layout, by_row=True)(x, np.arange(RUN)), pairs.matrices, x)
        return False

    if {"b", "h"} <= set(subject.layout) and right(swapped(subject.layout)) and not right(subject.layout):
        found.notes.append(
            f"It is right only for positions (s,). Given (b, s), it takes x to be {swapped(subject.layout)!r}."
        )


def check_odd_positions(dial: Dial, angles: Angles, found: Findings) -> None:
    """Few models need these, so a wrong result is a note, and an error is no fault at all."""
    for kind, start in (("Negative", -3), ("Fractional", 0.5)):
        positions = start + np.arange(RUN)
        with suppress(Refused):
            wanted = dial.run(0)[0] * np.exp(1j * np.outer(positions, angles.frequencies))
            if not np.abs(dial.at(*positions) - wanted).max() <= COARSE * angles.magnitude:
                found.notes.append(f"{kind} positions give a wrong result, with no error.")


def check_half_precision(dial: Dial, angles: Angles, found: Findings) -> None:
    """Angles that take the dtype of `x` are right in float32. It is a note, since the user may need no other."""
    dtype = DTYPES[dial.subject.library][1]
    half = replace(dial, subject=replace(dial.subject, dtype=dtype))
    with suppress(Refused):
        for start in (30, 300, 3000):
            wanted = dial.run(start)
            if not np.abs(half.run(start) - wanted).max() <= COARSE * angles.magnitude:
                found.notes.append(
                    f"With x in {dtype} it is wrong by position {start + RUN - 1}: compute the angles in float32, "
                    "whatever the dtype of x. Cast x inside fn to probe that case."
                )
                return
