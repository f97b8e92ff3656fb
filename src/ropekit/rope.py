"""`Rope`, the public value, and `rotate`, which runs the same kernels on the caller's own tables."""

import operator
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from . import backends, configs
from .axes import Axes
from .layout import Array, Given, split_offset
from .plan import POSITION_LIMIT, Plan, check_pairing
from .scalars import finite, integer, positive, store
from .scaling import Scaling

X = TypeVar("X")


class _Plans(NamedTuple):
    forward: Plan
    inverse: Plan
    shift: Plan
    tables: Plan


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary Position Embedding (Su et al. 2021) as a frozen value, with no table and no maximum length.

    Pair `i` of the token at position `p` turns by `p * frequencies()[i]`. The pairs lie in the `rotary_dim` features
    from `rotary_start` (None: the rest of the head). `pairing="half"` joins the i-th of these with the
    (i + rotary_dim / 2)-th; `"adjacent"` joins neighbours. Other features come back bit for bit.
    """

    head_dim: int
    base: float = 10000.0
    _: KW_ONLY
    rotary_dim: int | None = None
    rotary_start: int = 0
    pairing: str = "half"
    scaling: Scaling | None = None
    axes: Axes | None = None

    if TYPE_CHECKING:

        @property
        def _plans(self) -> _Plans | None:
            """None while the scaling waits for `for_length`."""

    def __post_init__(self) -> None:
        store(
            self,
            head_dim=integer("head_dim", self.head_dim, 1),
            base=positive("base", self.base),
            rotary_dim=None if self.rotary_dim is None else integer("rotary_dim", self.rotary_dim),
            rotary_start=integer("rotary_start", self.rotary_start),
        )
        self._check_fields()
        try:
            frequencies = self.frequencies()
        except ValueError:
            if self.scaling is None or (short := self.scaling.for_length(1)) is self.scaling:
                raise
            replace(self, scaling=short)  # finds a scaling that does not fit the head now, not at first use
            store(self, _plans=None)
        else:
            store(self, _plans=self._make_plans(tuple(frequencies.tolist())))

    @classmethod
    def from_config(
        cls,
        source: Any,
        *,
        layer: int | None = None,
        part: str | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        **overrides: Any,
    ) -> "Rope":
        """The RoPE of a model's text layers, or a `ConfigError` that says why it cannot be known for certain.

        `source` is a dict, a `config.json`, a model folder, a transformers config, a `.gguf` file or a Hub id.
        `layer` is needed where layers differ; one without RoPE gives the identity. `overrides` replace constructor
        arguments. `part` is `"text"` or `"vision"`. `revision` is for Hub ids, `subfolder` for those and folders.
        """
        return configs.build(cls, source, layer, overrides, part=part, revision=revision, subfolder=subfolder)

    @overload
    def __call__(
        self,
        x: X,
        /,
        *,
        layout: str,
        positions: Array = None,
        coords: Array = None,
        offset: Array = 0,
        cu_seqlens: Array = None,
        inverse: bool = False,
        inplace: bool = False,
    ) -> X: ...

    @overload
    def __call__(
        self,
        x: X,
        y: X,
        /,
        *more: X,
        layout: str,
        positions: Array = None,
        coords: Array = None,
        offset: Array = 0,
        cu_seqlens: Array = None,
        inverse: bool = False,
        inplace: bool = False,
    ) -> tuple[X, ...]: ...

    def __call__(
        self,
        *xs: Array,
        layout: str,
        positions: Array = None,
        coords: Array = None,
        offset: Array = 0,
        cu_seqlens: Array = None,
        inverse: bool = False,
        inplace: bool = False,
    ) -> Array:
        """Rotates one array, or several in one pass. They may differ in their number of heads.

        Args:
            layout: A letter for each axis: `b` batch, `h` heads, `s` sequence, `d` features (last). `b` and `h`
                may be absent.
            positions: `(s,)`, `(1, s)` or `(b, s)`; integers, float32 or float64. By default `0 .. s - 1`.
            coords: In place of `positions`, with `axes`: the same shapes, and the coordinates as a last axis.
            offset: Added to the positions: an int, a 0-d array, or an integer for each batch row or packed sequence.
            cu_seqlens: Boundaries of packed sequences along `s`, from 0. Tokens past the last come back unchanged.
            inverse: Undoes the same call, `attention_factor` included.
            inplace: Writes into the inputs and returns them.
        """
        plans = self._plans or self._need_length()
        given: Given = {}
        if positions is not None:
            given["positions"] = positions
        if coords is not None:
            given["coords"] = coords
        if cu_seqlens is not None:
            given["cu_seqlens"] = cu_seqlens
        if type(offset) is not int:
            offset = split_offset(offset, given)
        out = backends.of(xs).rotate(xs, plans.inverse if inverse else plans.forward, layout, offset, given, inplace)
        return out[0] if len(xs) == 1 else tuple(out)

    def shift(self, x: X, by: Array, *, layout: str, inplace: bool = False) -> X:
        """Adds `by`, a number or an array `(b or 1, s or 1)`, to the positions of rotated keys, on every axis.

        It does not apply `attention_factor` again. Each shift rounds once more, so in half precision shift a
        pristine copy by the total, not the last result by a step.
        """
        plan = (self._plans or self._need_length()).shift
        if isinstance(by, (int, float)) and not abs(finite("by", by)) < POSITION_LIMIT:
            raise ValueError(f"by must lie within ±(2**31 - 1), where results are exact; got {by}")
        out: X = backends.of((x,)).rotate((x,), plan, layout, 0, {"by": by}, inplace)[0]
        return out

    def cos_sin(self, positions: Array = None, *, coords: Array = None, dtype: Any = None) -> tuple[Array, Array]:
        """Exact contiguous tables `(..., pairs)` of the input's array type, `attention_factor` included.

        `positions` has any shape; `coords` has the coordinates as a last axis. `dtype` is float32 by default.
        """
        plan = (self._plans or self._need_length()).tables
        if (positions is None) == (coords is None):
            raise TypeError("cos_sin takes either positions or coords")
        name, where = ("positions", positions) if coords is None else ("coords", coords)
        return backends.cos_sin(plan, name, where, dtype)

    def frequencies(self) -> NDArray[np.float64]:
        """Radians per position, for each pair."""
        ladders = self.axes._ladders() if self.axes else (self._width // 2,)
        return np.concatenate([np.empty(0), *(self._ladder(pairs) for pairs in ladders if pairs)])

    @property
    def attention_factor(self) -> float:
        """What multiplies cos and sin. The call applies it."""
        return 1.0 if self.scaling is None else self.scaling.attention_factor

    @property
    def softmax_factor(self) -> float:
        """What the model multiplies its softmax scale by. The caller applies it."""
        return 1.0 if self.scaling is None else self.scaling.softmax_factor

    def for_length(self, n: int) -> "Rope":
        """The fixed `Rope` for sequences of `n` tokens: itself, unless its scaling depends on the length."""
        n = integer("n", n)
        scaling = None if self.scaling is None else self.scaling.for_length(n)
        return self if scaling is self.scaling else replace(self, scaling=scaling)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Rope) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        changed = (f.name for f in fields(self) if f.name == "base" or getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    # A pickle holds the constructor's arguments and nothing derived from them, so that later releases can read it.
    def __getstate__(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        store(self, **state)
        self.__post_init__()

    @property
    def _width(self) -> int:
        return self.head_dim - self.rotary_start if self.rotary_dim is None else self.rotary_dim

    def _key(self) -> tuple[object, ...]:
        return self.head_dim, self.base, self._width, self.rotary_start, self.pairing, self.scaling, self.axes

    def _check_fields(self) -> None:
        room = self.head_dim - self.rotary_start
        if room < 0:
            raise ValueError(f"rotary_start must be at most head_dim ({self.head_dim}), got {self.rotary_start}")
        if self._width > room:
            raise ValueError(f"rotary_dim must be at most head_dim - rotary_start ({room}), got {self.rotary_dim}")
        if self._width % 2:
            origin = f" (the rest of head_dim={self.head_dim})" if self.rotary_dim is None else ""
            raise ValueError(f"rotary_dim must be even, since features turn in pairs; got {self._width}{origin}")
        check_pairing(self.pairing)
        if not isinstance(self.scaling, Scaling | None):
            raise TypeError(f"scaling must be None or a ropekit.scaling value such as Linear(4), got {self.scaling!r}")
        if not isinstance(self.axes, Axes | None):
            raise TypeError(f"axes must be None or a ropekit.axes value such as Axial((16, 16)), got {self.axes!r}")
        if self.axes and sum(self.axes.pairs) != self._width // 2:
            raise ValueError(f"axes must share out {self._width // 2} pairs (rotary_dim / 2), got {self.axes!r}")

    def _ladder(self, pairs: int) -> NDArray[np.float64]:
        # Python's power, because NumPy's vector one can be an ulp worse, and an ulp is 2e-7 radians at 2**31.
        try:
            ladder = np.array([self.base ** (-i / pairs) for i in range(pairs)])
        except OverflowError:
            raise ValueError(f"base is too small for finite frequencies, got {self.base}") from None
        if self.scaling is None:
            return ladder
        scaled = np.asarray(self.scaling.scale(ladder, self.base), np.float64)
        if scaled.shape != (pairs,) or not np.isfinite(scaled).all():
            raise ValueError(f"scaling {self.scaling!r} must give {pairs} finite frequencies, got {scaled}")
        return scaled

    def _make_plans(self, frequencies: tuple[float, ...]) -> _Plans:
        magnitude = positive("attention_factor", self.attention_factor)
        plan = Plan(
            self.pairing,
            self.rotary_start,
            head_dim=self.head_dim,
            magnitude=magnitude,
            frequencies=frequencies,
            coordinates=len(self.axes.pairs) if self.axes else 0,
            axes=self.axes._coordinates() if self.axes else (),
        )
        return _Plans(
            forward=plan,
            inverse=replace(plan, sign=-1, magnitude=1 / magnitude),
            shift=replace(plan, magnitude=1.0),
            tables=replace(plan, pairing="half", start=0, head_dim=max(self._width, 1)),
        )

    def _need_length(self) -> _Plans:
        """Raises the scaling's own error, which says to call `for_length`."""
        return self._make_plans(tuple(self.frequencies().tolist()))


@overload
def rotate(
    x: X, /, *, cos: Array, sin: Array, layout: str, pairing: str = "half", rotary_start: int = 0, inplace: bool = False
) -> X: ...


@overload
def rotate(
    x: X,
    y: X,
    /,
    *more: X,
    cos: Array,
    sin: Array,
    layout: str,
    pairing: str = "half",
    rotary_start: int = 0,
    inplace: bool = False,
) -> tuple[X, ...]: ...


def rotate(
    *xs: Array, cos: Array, sin: Array, layout: str, pairing: str = "half", rotary_start: int = 0, inplace: bool = False
) -> Array:
    """Rotates one array, or several, by the caller's own tables. Gradients reach the tables too.

    `cos` and `sin` are `(s, pairs)`, `(b or 1, s, pairs)` or `(b or 1, s, h, pairs)`, whatever the layout. They turn
    the `2 * pairs` features from `rotary_start`. The other arguments are those of `Rope` and its call.
    """
    # `index` makes a compiler's symbolic int a constant, which the plan's text needs.
    plan = Plan(pairing, operator.index(integer("rotary_start", rotary_start)))
    out = backends.of(xs).rotate(xs, plan, layout, 0, {"cos": cos, "sin": sin}, inplace)
    return out[0] if len(xs) == 1 else tuple(out)
