"""Axes: which coordinate of an image or video token turns which pair. Sizes count pairs, not features."""

from dataclasses import dataclass

from .scalars import each, integer, store

__all__ = ["Axial", "Interleaved", "Sections"]


@dataclass(frozen=True)
class Axes:
    """`pairs[k]` pairs follow coordinate `k`."""

    pairs: tuple[int, ...]

    def __post_init__(self) -> None:
        store(self, pairs=each(integer, "pairs", self.pairs))
        if not self.pairs:
            raise ValueError("pairs must hold a count for each axis, got none")

    def _coordinates(self) -> tuple[int, ...]:
        """The index of each pair's coordinate."""
        return tuple(axis for axis, count in enumerate(self.pairs) for _ in range(count))

    def _ladders(self) -> tuple[int, ...]:
        """The lengths of the ladders of frequencies that are laid end to end."""
        return (sum(self.pairs),)


class Sections(Axes):
    """One ladder of frequencies, cut into a block for each axis: M-RoPE as in Qwen2-VL (`tthhww`)."""


class Interleaved(Axes):
    """One ladder, dealt to the axes in turn; the first axis takes what the others leave, as in Qwen3-VL (`thwthw`)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        total, n = sum(self.pairs), len(self.pairs)
        for axis, count in enumerate(self.pairs[1:], 1):
            turns = len(range(axis, total, n))
            if count > turns:
                raise ValueError(
                    f"pairs {self.pairs} cannot be interleaved: axis {axis} gets at most {turns} of {total} pairs"
                )

    def _coordinates(self) -> tuple[int, ...]:
        n = len(self.pairs)
        return tuple(i % n if i // n < self.pairs[i % n] else 0 for i in range(sum(self.pairs)))


class Axial(Axes):
    """A block for each axis, in which the ladder and any scaling start anew, as in Flux, Wan and DINOv3."""

    def _ladders(self) -> tuple[int, ...]:
        return self.pairs
