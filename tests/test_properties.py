"""Seeded random calls: each agrees with the oracle, or is refused with its input untouched.

`ROPEKIT_TEST_CASES=100000` runs more of them.
"""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

from ropekit import RMSNorm, Rope
from ropekit.axes import Axial, Interleaved, Sections
from ropekit.backends import numpy as numpy_backend
from ropekit.scaling import NTK, Divisors, Frequencies, Linear, Llama3, Proportional, Yarn
from tests.cache_cases import POOL_MEMORIES, CacheCase
from tests.cases import DTYPES, LAYOUTS, MEMORIES, Case, weight
from tests.runners import forget_kernels, run_numpy, run_torch, use_kernel

COUNT = int(os.environ.get("ROPEKIT_TEST_CASES", "1500"))


def random_case(seed):
    """Every 20 seeds share what a kernel is compiled for, which `shape` draws."""
    r, rng, shape = random.Random(seed), np.random.default_rng(seed), random.Random(-1 - seed // 20)
    pairs = shape.choice([0, 1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 36, 48, 64, shape.randrange(140)])
    start, after = shape.choice([0, 0, 1, 8]), shape.choice([0, 0, 1, 24]) + (pairs == 0)
    dtype, pairing = shape.choice(DTYPES), shape.choice(["half", "adjacent"])
    weights, across, add_one = shape.choice(DTYPES), shape.random() < 0.3, shape.random() < 0.3
    weight_form = shape.choice(["none", "shared", "by head"])
    third = pairs // 3
    axes = r.choice(
        [
            None,
            None,
            None,
            Sections((third, pairs - third)),
            Interleaved((pairs - 2 * third, third, third)),
            Axial((third, 0, pairs - third)),
        ]
    )
    scalings = [None, None, Linear(2.5), NTK(4), Yarn(8, 128), Llama3(8, 256), Proportional(0.5)]
    if not isinstance(axes, Axial):
        scalings += [
            Divisors(rng.uniform(0.5, 9, pairs), attention_factor=1.3),
            Frequencies(rng.uniform(-50, 50, pairs)),
        ]
    if isinstance(axes, Axial) and pairing == "half" and r.random() < 0.5:
        pairing = "half_per_axis"
    options = {"pairing": pairing, "scaling": r.choice(scalings), "axes": axes}
    rope = Rope(
        start + 2 * pairs + after, r.choice([100, 1e4, 1e6]), rotary_dim=2 * pairs, rotary_start=start, **options
    )

    layout = r.choice(LAYOUTS)
    batch = r.choice([0, 1, 2, 2, 3]) if "b" in layout else 1
    length = r.choice([0, 1, 1, 2, 3, 5, 70 if pairs < 5 else 4])
    heads = tuple(r.choice([0, 1, 2, 5]) if "h" in layout else 1 for _ in range(r.randint(1, 3)))

    def numbers(*shape, dtypes=("int64", "int32", "float64", "float32")):
        return (rng.uniform(-1, 1, shape) * r.choice([3, 5000, 2**30])).astype(r.choice(dtypes))

    kind, rows, call = (
        r.choice(["plain", "positions", "coords", "packed", "by", "tables"]),
        r.choice([(), (1,), (batch,)]),
        {},
    )
    sequences = batch
    if kind == "tables":
        heads = heads[:1] * len(heads)
        rope = replace(rope, pairing=pairing.removesuffix("_per_axis"))
        size = r.choice([(*rows, length, pairs), (batch, length, heads[0], pairs)])
        call = {name: rng.uniform(-2, 2, size).astype(r.choice(DTYPES[1:])) for name in ("cos", "sin")}
    elif kind == "by":
        call = {"by": r.choice([-7, 0.25, numbers(batch, 1), numbers(1, length)])}
    else:
        if kind == "packed":
            sequences = r.randrange(5)
            call["cu_seqlens"] = np.array(
                [0, *sorted(r.randint(0, length) for _ in range(sequences))], r.choice(["i4", "i8", "u2"])
            )
        elif kind == "coords" and axes:
            call["coords"] = numbers(*rows, length, len(axes.pairs))
        elif kind == "positions":
            call["positions"] = numbers(*rows, length)
        call["offset"] = r.choice([0, r.randint(-(2**29), 2**29), numbers(sequences, dtypes=("i4", "i8")) // 2])
        call["inverse"] = r.random() < 0.2

    def norm(heads):
        size = (heads * rope.head_dim,) if across else (heads, rope.head_dim)[weight_form == "shared" :]
        values = None if weight_form == "none" else weight(rng, *size, dtype=weights)
        return RMSNorm(values, r.choice([1e-6, 0.1]), add_one=add_one, across_heads=across)

    if kind != "by" and not call.get("inverse") and r.random() < 0.4:
        call["norm"] = tuple(norm(n) if r.random() < 0.8 else None for n in heads)
    memory = r.choice(MEMORIES)
    inplace = memory != "expanded" and r.random() < 0.3
    out = r.choice(MEMORIES[:-1]) if kind != "by" and not inplace and r.random() < 0.3 else None
    return Case(f"seed {seed}", rope, call, layout, batch, length, heads, dtype, memory, inplace, out)


def random_cache_cases(count):
    for seed in range(count):
        r, shape, case = random.Random(seed), random.Random(seed // 20), random_case(seed)
        if len(case.heads) > 1 and not case.call.keys() & {"by", "cos"} and not case.call.pop("inverse"):
            if "norm" in case.call:
                case.call["norm"] = case.call["norm"][:2]
            pool_dtype = shape.choice([None, "float8_e4m3fn", "float8_e5m2"])
            scales = [r.choice([1.0, 0.37, np.array(2.5, "f4")]) if pool_dtype else 1.0 for _ in range(2)]
            case = replace(case, heads=case.heads[:2], out=None)
            pool = r.choice(["pshd", "phsd", "shd"]), r.choice(POOL_MEMORIES), pool_dtype
            yield CacheCase(case.name, case, *pool, tuple(scales), shape.choice([None, 5, 33]))


@pytest.fixture
def guarded_outputs(monkeypatch):
    """Puts guard bytes around every output that the NumPy back end allocates, and returns a check of them."""
    allocate, buffers = numpy_backend._MEMORY.empty_like, []

    def guarded(x):
        model = allocate(x)
        buffers.append(np.full(model.nbytes + 512, 0xA5, np.uint8))
        return np.ndarray(model.shape, model.dtype, buffers[-1], 256, model.strides)

    def check():
        while buffers:
            buffer = buffers.pop()
            assert (np.r_[buffer[:256], buffer[-256:]] == 0xA5).all()

    monkeypatch.setattr(numpy_backend._MEMORY, "empty_like", guarded)
    return check


def test_random_calls_agree_with_the_oracle(guarded_outputs):
    for seed in range(COUNT):
        (run_torch if seed % 2 else run_numpy)(random_case(seed))
        guarded_outputs()


def test_random_calls_agree_with_the_oracle_on_the_portable_formula(monkeypatch):
    use_kernel(monkeypatch, None)
    for seed in range(COUNT // 5):
        run_torch(random_case(seed))
    for case in random_cache_cases(COUNT // 5):
        case.run_torch()


def test_random_cache_writes_agree_with_the_oracle(guarded_outputs):
    for i, case in enumerate(random_cache_cases(COUNT // 2)):
        case.run_torch() if i % 2 else case.run_numpy()
        guarded_outputs()


def passes(case, xs):
    try:
        case.apply(xs, case.call)
    except (ValueError, TypeError):
        return False
    return True


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the casts that do the damage
def test_damaged_calls_are_refused_untouched_or_stay_inside_their_arrays(guarded_outputs, monkeypatch):
    refused = 0
    for seed in range(COUNT):
        r, case = random.Random(-seed), random_case(seed)
        case.apply(case.inputs()[1], case.call)  # so that the damaged call meets the gate first
        (buffer, originals), (untouched, views) = case.inputs(), case.inputs()
        xs = list(originals)
        name = r.choice([*sorted(case.call.keys() - {"norm"}), "layout", "x"])
        if name == "layout":
            case.layout = r.choice([*LAYOUTS, "".join(r.choices("bhsd xé", k=r.randrange(6))), None, 4, b"sd"])
        else:
            array = xs[0] if name == "x" else np.asarray(case.call[name])
            damaged = (
                r.choice(
                    [
                        *(array[None], array.T, array.ravel()[1:], array.astype(r.choice(["i1", "f2", "?", "c8"]))),
                        array[(slice(None),) * r.randrange(array.ndim) + (slice(1, None),)],
                        array.repeat(2, r.randrange(array.ndim)),
                    ]
                )
                if array.ndim
                else 2**31
            )
            if name == "x":
                xs[0] = damaged
            elif name != "inverse":
                case.call[name] = damaged
        xs = xs[:1] if "by" in case.call else xs
        with monkeypatch.context() as patch:
            forget_kernels(patch)  # the full checks, on copies, give the verdict that the gate must agree with
            is_valid = passes(case, [np.array(x) for x in xs])
        if not passes(case, xs):
            assert not is_valid or case.inplace
            refused += 1
        else:
            assert is_valid
            for view, written in zip(views, originals, strict=True) if case.inplace else ():
                view[...] = written
        assert buffer.tobytes() == untouched.tobytes()
        guarded_outputs()
    assert refused > COUNT // 3
