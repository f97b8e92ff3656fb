"""`Diagnosis`, which `diagnose` and `diagnose_arrays` return, and its printed form."""

import textwrap
from dataclasses import dataclass

from .text import ranges


@dataclass(frozen=True, repr=False, kw_only=True)
class Diagnosis:
    """What a RoPE was seen to do; print it for a report. A field is None where the data did not show it."""

    problems: tuple[str, ...]
    """What is wrong and how to fix it, or a sentence that starts "Cannot tell". Empty if the RoPE passed."""
    notes: tuple[str, ...]
    """Limits of the RoPE and of the check, which are not faults."""
    pairing: str | None = None
    direction: int | None = None
    """1 if pairs rotate as `Rope`'s do, -1 if they rotate the other way."""
    rotary_start: int | None = None
    rotary_dim: int | None = None
    order: tuple[int, ...] | None = None
    """For each output feature, its input feature."""
    frequencies: tuple[float, ...] | None = None
    """Radians per position for each pair (`inv_freq`), negative where it rotates the other way."""
    axes: tuple[int, ...] | None = None
    """For each pair, the index of the coordinate that it follows, or -1 for none. None without coordinates."""
    base: float | None = None
    """`rope_theta`, as the fastest pairs show it."""
    magnitude: float | None = None
    """What multiplies cos and sin: the attention factor."""
    offset: float | None = None
    """What it adds to every position."""
    fails_from: int | None = None
    """The first position at which it was seen to lose precision, or to go wrong after a right start."""

    @property
    def verdict(self) -> str:
        """`"right"` without problems, `"cannot tell"` if each problem starts with those words, else `"wrong"`."""
        if not self.problems:
            return "right"
        return "cannot tell" if all(problem.startswith("Cannot tell") for problem in self.problems) else "wrong"

    def __repr__(self) -> str:
        facts = [f"{name:<12}{'cannot tell' if value is None else value}" for name, value in self._facts().items()]
        sentences = [("Problem", text) for text in self.problems] + [("Note", text) for text in self.notes]
        lines = [textwrap.fill(f"{kind}: {text}", 100, subsequent_indent="  ") for kind, text in sentences]
        if not self.problems:
            lines.insert(0, "No problem found.")
        return "\n".join([*facts, "", *lines] if facts else lines)

    def _facts(self) -> dict[str, object]:
        if not self.frequencies or self.order is None:
            return {}
        start, width, moved = self.rotary_start, self.rotary_dim, self.order != tuple(sorted(self.order))
        axes = [
            f"{axis}: pairs {ranges((i for i, own in enumerate(self.axes or ()) if own == axis), most=4)}"
            for axis in sorted(set(self.axes or ()) - {-1})
        ]
        return {
            "pairing": self.pairing,
            "direction": {1: "forward", -1: "backward", None: None}[self.direction],
            "slice": None if start is None or width is None else f"features {start}-{start + width - 1}",
            "order": f"from features {', '.join(map(str, self.order[:8]))}, ..." if moved else "kept",
            "frequencies": f"{self.frequencies[0]:.6g} to {self.frequencies[-1]:.6g}",
            **({"axes": "; ".join(axes)} if axes else {}),
            "base": None if self.base is None else f"{self.base:.10g}",
            "magnitude": f"{self.magnitude:.7g}",
            "offset": None if self.offset is None else f"{self.offset:.10g}",
            "precision": "held as far as checked"
            if self.fails_from is None
            else f"fails from position {self.fails_from}",
        }
