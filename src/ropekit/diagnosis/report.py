"""What `diagnose` returns."""

import textwrap
from dataclasses import dataclass, field


@dataclass
class Findings:
    """The sentences of a `Diagnosis`, while the checks add to them."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, repr=False, kw_only=True)
class Diagnosis:
    """What a function was seen to do; print it for a report. A field is None where that could not be told."""

    problems: tuple[str, ...]
    """What is wrong and how to mend it, or why that cannot be told. Empty if the function passed."""
    notes: tuple[str, ...]
    """Limits of the function and of the probe, which are not faults."""
    pairing: str | None = None
    direction: int | None = None
    """1 if pairs turn as `Rope`'s do, -1 if they turn the other way."""
    rotary_start: int | None = None
    rotary_dim: int | None = None
    order: tuple[int, ...] | None = None
    """For each output feature, its input feature."""
    frequencies: tuple[float, ...] | None = None
    """Radians per position for each pair, negative where it turns the other way."""
    base: float | None = None
    magnitude: float | None = None
    offset: float | None = None
    """What it adds to every position."""
    fails_from: int | None = None
    """Where its results were first seen to be off by over 1%. None if they never were."""

    def __repr__(self) -> str:
        facts = [f"{name:<12}{'cannot tell' if value is None else value}" for name, value in self._facts().items()]
        sentences = [("Problem", text) for text in self.problems] + [("Note", text) for text in self.notes]
        verdict = [textwrap.fill(f"{kind}: {text}", 100, subsequent_indent="  ") for kind, text in sentences]
        if not self.problems:
            verdict.insert(0, "No problem found.")
        return "\n".join([*facts, "", *verdict] if facts else verdict)

    def _facts(self) -> dict[str, object]:
        if not self.frequencies or self.order is None:
            return {}
        start, width, moved = self.rotary_start, self.rotary_dim, self.order != tuple(sorted(self.order))
        return {
            "pairing": self.pairing,
            "direction": {1: "forward", -1: "backward", None: None}[self.direction],
            "slice": None if start is None or width is None else f"features {start}-{start + width - 1}",
            "order": f"from features {', '.join(map(str, self.order[:8]))}, ..." if moved else "kept",
            "frequencies": f"{self.frequencies[0]:.6g} to {self.frequencies[-1]:.6g}",
            "base": None if self.base is None else f"{self.base:.10g}",
            "magnitude": f"{self.magnitude:.7g}",
            "offset": None if self.offset is None else f"{self.offset:g}",
            "precision": "held as far as probed"
            if self.fails_from is None
            else f"fails from position {self.fails_from}",
        }
