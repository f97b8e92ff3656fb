"""The one list of cases that every back end runs, and the check of a case against the oracle."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise, permutations

import numpy as np

import ropekit
from ropekit import RMSNorm, Rope
from ropekit.axes import Axial, Interleaved, Sections
from ropekit.scaling import Divisors, Frequencies, Linear, Llama3, PerAxis, Proportional, Yarn
from tests import oracle

try:
    from ml_dtypes import bfloat16
except ImportError:  # the GPU tests run with PyTorch alone, and then hold bfloat16 values as float32
    bfloat16 = np.float32

DTYPES = ("float64", "float32", "float16", "bfloat16")
LAYOUTS = tuple("".join(order) + "d" for letters in ("s", "bs", "hs", "bhs") for order in permutations(letters))
MEMORIES = ("dense", "transposed", "padded", "fused", "gapped", "features first", "expanded")
TOP = 2**31 - 1


@dataclass
class Case:
    name: str
    rope: Rope
    call: dict = field(default_factory=dict)
    """Arguments of the call. `by` makes it a shift, `to` a conversion, and `cos` a call of `rotate`."""
    layout: str = "bhsd"
    batch: int = 2
    length: int = 3
    heads: tuple = (3, 1)
    dtype: str = "float32"
    memory: str = "dense"
    inplace: bool = False
    out: str | None = None
    """The memory of the arrays for `out=`."""

    def __str__(self):
        return self.name

    def inputs(self):
        """One flat buffer, with guard elements at both ends, and a view into it for each array."""
        sizes = {"b": self.batch, "s": self.length, "d": self.rope.head_dim}
        shapes = [[sizes.get(letter, heads) for letter in self.layout] for heads in self.heads]
        guard, rank = 37, len(self.layout)
        order = list(range(rank))
        if self.memory == "transposed":
            order = [*order[-2::-1], rank - 1]
        elif self.memory == "features first":
            order.reverse()
        fused = self.memory == "fused" and "h" in self.layout

        def room(shape):
            if fused:
                return [sum(self.heads) + 1 if a == "h" else n for a, n in zip(self.layout, shape, strict=True)]
            return [n + 3 if self.memory == "padded" else 2 * n if self.memory == "gapped" else n for n in shape]

        total = sum(math.prod(room(shape)) for shape in shapes) + guard * (len(shapes) + 1)
        buffer = np.random.default_rng(total).standard_normal(total)
        if self.dtype == "bfloat16":
            buffer = (np.float32(buffer).view(np.uint32) & 0xFFFF0000).view(np.float32)
        buffer = buffer.astype(bfloat16 if self.dtype == "bfloat16" else self.dtype)
        views, at, head = [], guard, 0
        for shape, heads in zip(shapes, self.heads, strict=True):
            big = room(shape)
            block = buffer[at : at + math.prod(big)].reshape([big[i] for i in order]).transpose(np.argsort(order))
            cuts = {"padded": [slice(1, 1 + n) for n in shape], "gapped": [slice(0, None, 2)] * rank}
            view = block[tuple(cuts.get(self.memory, ()))]
            if fused:
                view = view[(slice(None),) * self.layout.index("h") + (slice(head, head + heads),)]
                head += heads
            else:
                at += math.prod(big) + guard
            views.append(np.broadcast_to(view[:1], shape) if self.memory == "expanded" else view)
        return buffer, views

    def outputs(self):
        """As `inputs`, for `out=`."""
        return replace(self, memory=self.out).inputs()

    def apply(self, xs, arguments, outs=None):
        rope, options = self.rope, {"layout": self.layout, "inplace": self.inplace}
        if "by" in arguments or "to" in arguments:
            return tuple((rope.shift if "by" in arguments else rope.convert)(x, **arguments, **options) for x in xs)
        if outs is not None:
            options["out"] = tuple(outs)
        if "cos" in arguments:
            out = ropekit.rotate(*xs, **arguments, pairing=rope.pairing, rotary_start=rope.rotary_start, **options)
        else:
            out = rope(*xs, **arguments, **options)
        return (out,) if len(xs) == 1 else out

    def check(self, xs, ys, truncates=False):
        """`xs` and `ys` are NumPy arrays: the inputs as they were, and the results."""
        for y, x, (truth, lengths, positions) in zip(ys, xs, self.truths(xs), strict=True):
            assert (y.shape, y.dtype) == (x.shape, x.dtype)
            y = self.bshd(y).astype(np.float64)
            bound = oracle.tolerance(self.dtype, truth, lengths, positions, truncates)
            assert (np.isnan(y) == np.isnan(truth)).all()
            wrong = np.abs(y - truth) > bound
            assert not wrong.any(), f"{self!r}: {wrong.sum()} wrong, by up to {np.abs(y - truth)[wrong].max()}"

    def truths(self, xs):
        """For each input, as `(b, s, h, d)`: the true result, what errors are relative to, and the positions' size."""
        rope, (cos, sin, positions, real) = self.rope, self._tables()
        for x, norm in zip(xs, self.call.get("norm", [None] * len(xs)), strict=True):
            x = self.bshd(x).astype(np.float64)
            x = oracle.normalised(x, norm) if norm else x
            truth, lengths = oracle.turn(x, cos, sin, rope.pairing, rope.rotary_start, rope.axes and rope.axes.pairs)
            truth, lengths = np.where(real, truth, x), np.where(real, lengths, 0)
            yield truth, np.where(lengths == 0, np.abs(x), lengths) if norm else lengths, positions

    def bshd(self, array):
        letters = "".join(letter for letter in "bh" if letter not in self.layout) + self.layout
        array = array.reshape((1,) * (4 - array.ndim) + array.shape)
        return array.transpose([letters.index(letter) for letter in "bshd"])

    def _tables(self):
        """cos and sin, the size of the position and whether the token is no padding, each `(b, s, h, ...)`."""
        rope, call = self.rope, self.call
        if "cos" in call:
            axes = {2: (0, 2), 3: (2,), 4: ()}[call["cos"].ndim]
            return *(np.expand_dims(call[name], axes).astype(np.float64) for name in ("cos", "sin")), 0, True
        positions, real = self._positions()
        frequencies = [oracle.mp.mpf(f) for f in rope.frequencies()]
        if rope.scaling is None and rope.base >= 1:
            ladders = rope.axes.pairs if isinstance(rope.axes, Axial) else (len(frequencies),)
            frequencies = [f for pairs in ladders for f in oracle.ladder(rope.base, pairs)]
        if "axis" in call:
            frequencies = np.where(coordinate_of_each_pair(rope.axes) == call["axis"], frequencies, 0)
        if "to" in call:
            frequencies = [
                oracle.mp.mpf(new) - old for new, old in zip(call["to"].frequencies(), frequencies, strict=True)
            ]
        if "coords" in call:
            positions = positions[..., coordinate_of_each_pair(rope.axes)]
        cos, sin = oracle.cos_sin(positions[:, :, None], frequencies)
        magnitude = 1.0 if "by" in call else rope.attention_factor
        if "to" in call:
            magnitude = call["to"].attention_factor / magnitude
        if call.get("inverse"):
            magnitude, sin = 1 / magnitude, -sin
        size = np.nan_to_num(np.abs(positions.astype(np.float64))).max(-1, initial=0)[:, :, None, None]
        return cos * magnitude, sin * magnitude, size, real[None, :, None, None]

    def _positions(self):
        call, real = self.call, np.ones(self.length, bool)
        offset = np.array(np.asarray(call.get("offset", 0)).tolist(), object).reshape(-1)
        if "cu_seqlens" in call:
            positions, real = np.zeros(self.length, object), ~real
            for n, (start, end) in enumerate(pairwise(map(int, call["cu_seqlens"]))):
                positions[start:end] = [offset[n % len(offset)] + i for i in range(end - start)]
                real[start:end] = True
            return positions[None, :, None], real
        given = np.asarray(call.get("coords", call.get("positions", call.get("by", np.arange(self.length)))))
        given = given if "coords" in call else given[..., None]
        exact = np.array([oracle.mp.mpf(p) for p in given.ravel().tolist()], object)
        return exact.reshape((1,) * (3 - given.ndim) + given.shape) + offset[:, None, None], real


def coordinate_of_each_pair(axes):
    if not isinstance(axes, Interleaved):
        return np.repeat(np.arange(len(axes.pairs)), axes.pairs)
    index = np.zeros(sum(axes.pairs), int)
    for axis, count in enumerate(axes.pairs):
        index[axis : count * len(axes.pairs) : len(axes.pairs)] = axis
    return index


def _cases():
    rng = np.random.default_rng(0)
    small, far = Rope(8), np.array([[0, 4095, TOP], [-TOP, 2**24 + 1, -3]])
    yarn = Rope(32, scaling=Yarn(8, 64))
    for pairing in ("half", "adjacent"):
        for dtype in DTYPES:
            rope = Rope(128, 500_000, pairing=pairing)
            yield Case(f"{dtype} {pairing}", rope, {"positions": far}, dtype=dtype)
            # 31 pairs take every narrower vector step.
            rope = Rope(70, rotary_dim=62, rotary_start=3, pairing=pairing)
            yield Case(f"{dtype} {pairing} partial", rope, {"offset": 77}, dtype=dtype, memory="padded")
            yield Case(f"{dtype} {pairing} in place", rope, dtype=dtype, memory="fused", inplace=True)
        for width in (2, 72, 80, 96, 192, 260):
            yield Case(f"{width} features {pairing}", Rope(width, pairing=pairing), {"offset": 7}, length=2)
    for layout in LAYOUTS:
        positions = far if "b" in layout else far[0]
        yield Case(f"layout {layout}", small, {"positions": positions}, layout, heads=(3, 2))
    for memory in MEMORIES:
        yield Case(f"{memory} memory", Rope(40, rotary_dim=36), {"offset": 5}, memory=memory)
        if memory != "expanded":
            yield Case(f"{memory} memory in place", Rope(40, rotary_dim=36), memory=memory, inplace=True)
    for layout in ("bhsd", "bshd"):
        yield Case(f"many tiles {layout}", Rope(64), layout=layout, batch=3, length=151, heads=(7, 2))
    for dtype in ("int64", "int32", "int16", "uint8", "uint32", "float32", "float64"):
        yield Case(f"{dtype} positions", small, {"positions": np.array([[9, 0, 127]], dtype), "offset": -4})

    fractions = np.array([[1.5, -0.25, 2**30 + 0.37], [1e-9, -1234567.891, 0.5]])
    boundaries = np.array([0, 2, 2, 7], np.int32)
    coords = rng.integers(-(2**30), 2**30, (2, 3, 3))
    fast = Rope(8, scaling=Frequencies((400.0, -2 * math.pi, 1.0, 0.0)))
    for dtype in ("float64", "float32"):
        yield Case(f"fractions {dtype}", Rope(64), {"positions": fractions}, dtype=dtype)
        yield Case(f"fast frequencies {dtype}", fast, {"positions": fractions}, dtype=dtype)
        yield Case(f"NaN position {dtype}", Rope(8, rotary_dim=4), {"positions": np.array([1, np.nan, 2])}, dtype=dtype)
        yield Case(f"axial {dtype}", Rope(44, axes=Axial((4, 9, 9))), {"coords": coords / 7}, dtype=dtype)
    yield Case("fraction at a far offset", small, {"positions": np.float32([0.5, 1.25, -0.1]), "offset": 2**30})
    yield Case("base below one", Rope(8, 0.01), {"positions": far})
    yield Case("positions as a list", small, {"positions": [2**24 + 0.5, 3, -1]})
    yield Case("strided positions", small, {"positions": np.arange(12).reshape(3, 4).T[::2]})
    yield Case("last offset", small, {"offset": TOP - 2})
    yield Case("negative offset", small, {"offset": -TOP})
    yield Case("0-d offset", small, {"offset": np.array(2**25 + 1)})
    yield Case("offset for each row", small, {"offset": np.array([5, 2**30], np.int32)})
    yield Case("positions and row offsets", small, {"positions": far[1] // 2, "offset": np.array([5, -9])})
    yield Case("decode batch", Rope(64), {"offset": rng.integers(0, 10**6, 32)}, batch=32, length=1)
    yield Case("one array", small, heads=(2,))
    yield Case("three arrays", small, {"offset": 3}, heads=(9, 1, 2))
    yield Case("packed", small, {"cu_seqlens": boundaries}, "shd", length=7)
    yield Case("packed with padding", yarn, {"cu_seqlens": boundaries, "offset": 3}, "bhsd", length=10)
    yield Case("packed in place", small, {"cu_seqlens": boundaries}, "shd", length=9, inplace=True)
    yield Case("packed offsets", small, {"cu_seqlens": boundaries, "offset": np.array([9, 1, 2**30])}, "shd", length=8)
    yield Case("only padding", small, {"cu_seqlens": np.array([0])}, "shd")
    yield Case("packed long", small, {"cu_seqlens": np.array([0, 1, 70, 71, 71, 199, 280])}, "hsd", length=300)
    yield Case("magnitude", yarn, {"positions": far})
    yield Case("inverse", yarn, {"positions": far, "inverse": True})
    yield Case("llama3", Rope(128, 5e5, scaling=Llama3(8, 8192)), {"positions": far})
    yield Case("proportional", Rope(16, scaling=Proportional(0.5)), {"offset": 3})
    yield Case("divisors", Rope(4, scaling=Divisors((1, 3), attention_factor=1.2)), {"offset": 3}, dtype="float64")
    yield Case("identity", Rope(7, rotary_dim=0), {"offset": 3})
    yield Case("last features", Rope(24, rotary_start=16, pairing="adjacent"), {"offset": 3})
    yield Case("sections", Rope(128, axes=Sections((16, 24, 24))), {"coords": coords, "offset": 11})
    yield Case("interleaved", Rope(64, axes=Interleaved((11, 11, 10))), {"coords": coords[0]}, dtype="bfloat16")
    yield Case("axes on text", Rope(16, axes=Axial((2, 3, 3))), {"positions": fractions})
    yield Case(
        "NaN coordinate", Rope(8, axes=Sections((2, 2))), {"coords": np.array([[1, np.nan], [np.nan, 2], [3, 4]])}
    )
    yield Case("shift by a number", yarn, {"by": -256})
    yield Case("shift by a fraction", small, {"by": 2**24 + 0.5}, inplace=True)
    yield Case("shift each row", Rope(16, axes=Sections((2, 3, 3))), {"by": np.array([[4], [-9]])})
    yield Case("shift each token", Rope(8, rotary_dim=4), {"by": far[:1]})
    for name, shape in (("token", (3, 19)), ("row", (2, 3, 19)), ("any row", (1, 3, 19)), ("head", (2, 3, 5, 19))):
        tables = dict(zip(("cos", "sin"), rng.standard_normal((2, *shape), np.float32), strict=True))
        yield Case(f"tables by {name}", Rope(40, rotary_start=2), tables, heads=(5, 5))
        yield Case(
            f"tables by {name} float64", Rope(38, pairing="adjacent"), tables, "sbhd", heads=(5,), dtype="float64"
        )
    halves = dict(zip(("cos", "sin"), rng.standard_normal((2, 4, 3)).astype("float16").swapaxes(1, 2), strict=True))
    yield Case("transposed half tables", small, halves, dtype="bfloat16", inplace=True)
    yield from _image_cases(coords)
    yield from _norm_cases(rng, far)
    stretched = Rope(32, 500, scaling=Yarn(2, 16))
    yield Case("convert", yarn, {"to": stretched, "positions": far})
    yield Case("convert in place", yarn, {"to": Rope(32), "offset": 2**30}, dtype="bfloat16", inplace=True)
    faster = Rope(8, scaling=Frequencies((0.001, 1000.1, 1.0, 3.0)))
    yield Case("convert fast frequencies", fast, {"to": faster, "positions": fractions})
    yield Case("shift each token without rows", small, {"by": far[0]}, "shd")
    yield Case("position just below the limit", small, {"positions": np.array([2**31 - 0.25, 0.25 - 2**31, 0])})
    yield Case("positions past the limit", small, {"positions": np.arange(3) + 2_200_000_000, "offset": -2_100_000_000})
    yield Case("offsets past the limit", small, {"positions": far[0] - 2**32, "offset": np.array([2**32, 2**32 - 9])})
    for memory in MEMORIES[:-1]:
        yield Case(f"out to {memory} memory", Rope(40, rotary_dim=36), {"offset": 5}, memory="padded", out=memory)
    yield Case("out with padding", small, {"cu_seqlens": boundaries}, "shd", length=9, out="fused")
    yield Case("out with tables", small, halves, dtype="bfloat16", out="transposed")
    yield Case("no tokens", small, {"positions": np.zeros(0, int)}, length=0)
    yield Case("no rows", small, batch=0)
    yield Case("no heads", small, heads=(0, 2), inplace=True)


def _image_cases(coords):
    axial = Rope(44, pairing="adjacent", axes=Axial((4, 9, 9)))
    for dtype, pairs in (("float32", (4, 0, 19)), ("bfloat16", (32, 16, 16)), ("float64", (1, 2, 3))):
        rope = Rope(2 * sum(pairs) + 3, 100, rotary_start=1, rotary_dim=2 * sum(pairs), axes=Axial(pairs))
        yield Case(f"halves per axis {dtype}", replace(rope, pairing="half_per_axis"), {"coords": coords}, dtype=dtype)
    yield Case("a scaling per axis", replace(axial, scaling=PerAxis((Linear(3), None, None))), {"coords": coords})
    yield Case("whole-head divisors", replace(axial, scaling=Divisors(range(1, 23))), {"coords": coords})
    yield Case("shift one axis", axial, {"by": -7, "axis": 0})
    yield Case("shift one dealt axis", Rope(8, axes=Interleaved((2, 2))), {"by": np.array([[4], [0.5]]), "axis": 1})
    yield Case("convert with axes", axial, {"to": replace(axial, base=50), "coords": coords})


def weight(rng, *shape, dtype="float32"):
    """Values that every float dtype holds."""
    return (np.round(rng.uniform(-2, 2, shape) * 64) / 64).astype(bfloat16 if dtype == "bfloat16" else dtype)


def _norm_cases(rng, far):
    def norms(*shapes, dtype="float32", **options):
        return tuple(
            RMSNorm(weight(rng, *shape, dtype=dtype), 1e-6 * 10**i, **options) for i, shape in enumerate(shapes)
        )

    small, odd = Rope(8), Rope(71, rotary_dim=62, rotary_start=3)
    for pairing, dtype in zip(("half", "adjacent") * 2 + ("adjacent", "half"), DTYPES + DTYPES[:2], strict=True):
        call = {"positions": far, "norm": norms([128], [128], dtype=dtype)}
        yield Case(f"norm {dtype} {pairing}", Rope(128, pairing=pairing), call, dtype=dtype, memory="fused")
    yield Case("norm bfloat16 half", Rope(128), {"norm": norms([128], [128])}, heads=(9, 2), dtype="bfloat16")
    yield Case("norm of a slice", odd, {"norm": norms([71], [71], dtype="float64", add_one=True)}, dtype="bfloat16")
    yield Case("norm by head in place", odd, {"norm": norms([3, 71], [1, 71])}, memory="fused", inplace=True)
    yield Case("norm without a weight, of k alone", small, {"norm": (None, RMSNorm(None, 0.5, add_one=True))})
    yield Case("norm to out", small, {"norm": norms([8], [8])}, memory="transposed", out="padded")
    yield Case("norm of gapped memory", small, {"norm": norms([8], [8])}, memory="gapped", inplace=True)
    yield Case("norm with a strided weight", small, {"norm": (RMSNorm(weight(rng, 16)[::2], 0.0), None)})
    yield Case("norm without rotation", Rope(7, rotary_dim=0), {"norm": norms([7], [7], dtype="float16")})
    yield Case("norm of three arrays", small, {"norm": norms([8], [8], [8])}, heads=(9, 1, 2))
    yield Case(
        "norm with padding", small, {"norm": norms([8], [8]), "cu_seqlens": np.array([0, 2, 3])}, "shd", length=5
    )
    yield Case("norm of no heads", small, {"norm": norms([0], [16], across_heads=True)}, heads=(0, 2))
    for layout, inplace in (("bhsd", False), ("shd", True)):
        across = norms([9 * 71], [2 * 71], across_heads=True, add_one=inplace)
        yield Case(
            f"norm across heads {layout}", odd, {"norm": across}, layout, length=19, heads=(9, 2), inplace=inplace
        )
    rope = Rope(24, pairing="half_per_axis", axes=Axial((4, 8)), scaling=Yarn(4, 8))
    yield Case("norm with axes", rope, {"norm": norms([24], [24]), "coords": rng.random((3, 2)) * 99})
    for name, shape in (("token", (3, 4)), ("head", (1, 3, 2, 4))):
        tables = dict(zip(("cos", "sin"), rng.standard_normal((2, *shape), np.float32), strict=True))
        yield Case(
            f"norm with tables by {name}", small, {**tables, "norm": norms([16], [16], across_heads=True)}, heads=(2, 2)
        )


CASES = list(_cases())
