"""The sentences for faults that show both in calls of a function and in its dumps."""

from .arrays import Indices
from .text import ranges

IGNORES_POSITIONS = "It ignores positions, which breaks decoding: pass them on, and put them in the key of any cache."
HEADS_DIFFER = "Heads do not all rotate alike: check the strides, and the axis along which cos and sin are broadcast."
ROWS_DIFFER = "Batch rows do not all rotate alike: check the strides and the loop over the batch."
ROWS_SHARE_POSITIONS = "Batch rows do not get their own positions, which breaks left padding: index cos and sin by row."
NOTHING_ROTATES = "No feature rotates: check that its frequencies (inv_freq) are set, and that its result is returned."

# Causes that complete the sentence of `from_position`.
NOT_FINITE = "it returns NaN or infinity. Keep positions and angles in float32 or better, and within any table"
TABLE_WRAPS = "it starts again at position 0. Lengthen its table, or raise an error past the end"
DOES_NOT_RESCALE = "it does not rescale for long sequences as it should. Use the frequencies of Rope.for_length(n)"
LENGTH_CHANGES = "the length of its pairs changes. Remove any scale that depends on the position, such as xPos"
LOW_PRECISION = "its angles lose precision. Keep frequencies, positions and angles in float32 or better"


def from_position(position: float, cause: str) -> str:
    return f"From position {position:.10g}, {cause}."


def table_ends(last: float) -> str:
    return f"it gets the angles of position {last:.10g}. Its table ends there: lengthen it, or raise an error"


def positions_rounded(dtype: str) -> str:
    return (
        f"it gives neighbouring tokens the same angles. Positions are rounded to {dtype}: multiply them by the "
        "frequencies in float32, outside autocast"
    )


def frequencies_rounded(dtype: str | None) -> str:
    return f"Its frequencies are rounded to {dtype}, as a cast of the model does: keep inv_freq in float32 or better."


def wrong_layout(found: str, given: str) -> str:
    axis = {"h": "heads", "b": "batch", "s": "wrong"}[given[found.index("s")]]
    return (
        f"Its positions run along the {axis} axis: it is written for layout {found!r}, not {given!r}. "
        "Transpose x, or broadcast cos and sin along the sequence axis."
    )


def not_finite_at(positions: str) -> str:
    return (
        f"It returns NaN or infinity at {positions}: check that its frequencies (inv_freq) are initialised, "
        "which they are not after the meta device and to_empty()."
    )


def features_lost(features: Indices) -> str:
    return f"Features {ranges(features)} never reach the result: copy those that do not rotate to the output."


def float32_drift(position: float) -> str:
    """A note, since nearly every model was trained with this error."""
    return f"From about position {position:.10g} it is off by over 1%, as float32 angles are."
