"""Writes numbers and lists of indices briefly, for messages."""

from collections.abc import Iterable
from itertools import groupby
from typing import SupportsIndex


def ranges(indices: Iterable[SupportsIndex], most: int = 8) -> str:
    """Ascending indices as `0-4, 6, 8-9`, cut short after `most` runs."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(map(int, indices)), lambda item: item[1] - item[0])]
    words = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return ", ".join(words if len(words) <= most else [*words[: most - 2], "...", words[-1]])


def simplest_between(low: float, high: float) -> float:
    """The number with the fewest digits in an interval: 10000 for a base that lies between 9990 and 10020."""
    middle = float(low + high) / 2
    return next((short for digits in range(1, 17) if low <= (short := float(f"{middle:.{digits}g}")) <= high), middle)
