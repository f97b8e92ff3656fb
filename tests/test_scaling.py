from dataclasses import dataclass, replace

import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ropekit import Rope
from ropekit.scaling import (
    NTK,
    Divisors,
    DynamicNTK,
    Frequencies,
    Linear,
    Llama3,
    LongRope,
    PerAxis,
    Proportional,
    Scaling,
    Yarn,
)
from tests import oracle
from tests.oracle import mp
from tests.runners import assert_near

PAIRS, BASE = 32, 150_000
LADDER = oracle.ladder(BASE, PAIRS)
SHORT, LONG = np.linspace(1, 2, PAIRS).tolist(), np.linspace(1, 40, PAIRS).tolist()


def clamp(value):
    return min(max(value, 0), 1)


def ntk(factor):
    return oracle.ladder(BASE * mp.mpf(factor) ** (mp.mpf(2 * PAIRS) / (2 * PAIRS - 2)), PAIRS)


def yarn(factor, length, fast, slow, truncate):
    low, high = (
        mp.findroot(lambda i, n=n: mp.log(length * BASE ** (-i / PAIRS) / (2 * mp.pi * n)), 1) for n in (fast, slow)
    )
    low, high = (mp.floor(low), mp.ceil(high)) if truncate else (low, high)
    ramps = [clamp((i - low) / (high - low)) for i in range(PAIRS)]
    return [(1 - ramp) * f + ramp * f / factor for f, ramp in zip(LADDER, ramps, strict=True)]


def llama3(f, factor, length, low, high):
    wavelength = 2 * mp.pi / f
    if wavelength < length / high or wavelength > length / low:
        return f if wavelength < length / high else f / factor
    smooth = (length / wavelength - low) / (high - low)
    return (1 - smooth) * f / factor + smooth * f


def divided(divisors):
    return [f / divisor for f, divisor in zip(LADDER, divisors, strict=True)]


TRAINED = {"original_max_position_embeddings": 4096}
LONGROPE = {"rope_type": "longrope", "short_factor": SHORT, "long_factor": LONG, "factor": 32.0, **TRAINED}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
# The scaling, the length, its paper's frequencies and magnitude, and the same in the words of transformers.
SCALINGS = [
    (Linear(3), 1, divided([3] * PAIRS), 1, {"rope_type": "linear", "factor": 3.0}),
    (NTK(5), 1, ntk(5), 1, None),
    (DynamicNTK(2, 131072), 131072, LADDER, 1, {"rope_type": "dynamic", "factor": 2.0}),
    (DynamicNTK(2, 131072), 4 * 131072, ntk(7), 1, {"rope_type": "dynamic", "factor": 2.0}),
    (
        Yarn(32, 4096),
        1,
        yarn(32, 4096, 32, 1, True),
        1 + mp.log(32) / 10,
        {"rope_type": "yarn", "factor": 32.0, **TRAINED},
    ),
    (
        Yarn(32, 4096, beta_fast=16, beta_slow=2, truncate=False, attention_factor=0.9),
        1,
        yarn(32, 4096, 16, 2, False),
        0.9,
        {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 16.0,
            "beta_slow": 2.0,
            "truncate": False,
            "attention_factor": 0.9,
            **TRAINED,
        },
    ),
    (LongRope(SHORT, LONG, 4096, factor=32), 4096, divided(SHORT), mp.sqrt(mp.mpf(17) / 12), LONGROPE),
    (LongRope(SHORT, LONG, 4096, factor=32), 4097, divided(LONG), mp.sqrt(mp.mpf(17) / 12), LONGROPE),
    (LongRope(SHORT, LONG, 4096, attention_factor=1.1, long_attention_factor=1.3), 4097, divided(LONG), 1.3, None),
    (Llama3(8, 4096), 1, [llama3(f, 8, 4096, 1, 4) for f in LADDER], 1, LLAMA3),
    (
        Llama3(8, 4096, high_freq_factor=1),
        1,
        [llama3(f, 8, 4096, 1, 1) for f in LADDER],
        1,
        LLAMA3 | {"high_freq_factor": 1.0},
    ),
    (
        Proportional(0.25, factor=2),
        1,
        [f / 2 * (i < 8) for i, f in enumerate(LADDER)],
        1,
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
    ),
    (Divisors(LONG), 1, divided(LONG), 1, None),
    (Frequencies(SHORT), 1, SHORT, 1, None),
]


@pytest.mark.parametrize(("scaling", "length", "frequencies", "magnitude", "parameters"), SCALINGS)
def test_a_scaling_is_its_papers_formula_and_agrees_with_transformers(
    scaling, length, frequencies, magnitude, parameters
):
    rope = Rope(2 * PAIRS, BASE, scaling=scaling).for_length(length)
    np.testing.assert_allclose(rope.frequencies(), np.array(frequencies, float), rtol=2e-14)
    assert rope.attention_factor == pytest.approx(float(magnitude), rel=1e-15)
    far = oracle.cos_sin([2**31 - 1], frequencies)
    assert_near(rope.cos_sin(2**31 - 1), float(magnitude) * np.array(far), 1e-6 * float(magnitude))
    if parameters:
        config = LlamaConfig(
            head_dim=2 * PAIRS, max_position_embeddings=131072, rope_parameters={"rope_theta": BASE, **parameters}
        )
        theirs, factor = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=length)
        np.testing.assert_allclose(rope.frequencies(), theirs, rtol=5e-6)
        assert rope.attention_factor == pytest.approx(factor)


def test_proportional_keeps_the_whole_heads_pairs_where_partial_rotation_does_not():
    x = np.arange(1.0, 9)[None]
    assert_near(Rope(8, rotary_dim=4)(x, layout="sd", offset=3), np.c_[oracle.rotated(x[:, :4], 3), x[:, 4:]])
    truth = oracle.turn(x, *oracle.cos_sin([3], [1, mp.mpf("0.1"), 0, 0]))[0]
    assert_near(Rope(8, scaling=Proportional(0.5))(x, layout="sd", offset=3), truth)


def test_a_fixed_rope_ignores_the_length_of_the_call_and_earlier_lengths():
    dynamic = Rope(4, scaling=DynamicNTK(2, 2048))
    assert_near([dynamic.for_length(n).frequencies()[1] for n in (8192, 4096, 100)], [0.01 / 7, 0.01 / 3, 0.01], 1e-17)
    short = Rope(4, scaling=LongRope((1, 2), (4, 8), 4096)).for_length(4096)
    assert short.for_length(10**6) is short
    assert_near(short.cos_sin(5000), oracle.cos_sin([5000], [1, mp.mpf("0.005")]), 1e-6)


def test_replace_derives_the_attention_factor_anew_unless_it_was_stated():
    assert replace(Yarn(4, 64), factor=16) == Yarn(16, 64)
    assert replace(Yarn(4, 64, attention_factor=1), factor=16).attention_factor == 1
    assert replace(Yarn(4, 64), attention_factor=2).attention_factor == 2


def test_the_softmax_factor_is_reported_but_not_applied():
    rope = Rope(4, scaling=Yarn(40, 4096, attention_factor=1, softmax_factor=1.87))
    assert (rope.softmax_factor, Rope(4).softmax_factor) == (1.87, 1)
    assert (rope.cos_sin(0)[0] == 1).all()


def test_users_own_scalings_work():
    @dataclass(frozen=True)
    class Halved(Scaling):
        attention_factor = 2.0

        def scale(self, frequencies, base):
            return frequencies / 2

    @dataclass(frozen=True)
    class Stretching(Scaling):
        def for_length(self, n):
            return Linear(n)

    x = np.ones((1, 4))
    assert_near(Rope(4, scaling=Halved())(x, layout="sd", offset=6), 2 * oracle.rotated(x, 3))
    assert_near(Rope(4, scaling=Stretching()).for_length(3)(x, layout="sd", offset=6), oracle.rotated(x, 2))
    with pytest.raises(TypeError, match="must define scale"):
        Rope(4, scaling=Scaling())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Linear(0), "factor must be positive"),
        (lambda: NTK(float("nan")), "factor must be finite"),
        (lambda: DynamicNTK(2, 0), "trained_length must be at least 1"),
        (lambda: Yarn(2, 64, beta_fast=1, beta_slow=2), "beta_fast must be at least"),
        (lambda: Yarn(2, 64, truncate="false"), "truncate must be True or False"),
        (lambda: Rope(4, 1, scaling=Yarn(2, 64)), "base above 1"),
        (lambda: LongRope((1,), (1, 2), 64), "equally long"),
        (lambda: Llama3(8, 64, low_freq_factor=5), "high_freq_factor must be at least"),
        (lambda: DynamicNTK(1e308, 64).for_length(100_000), "overflows float64 at a length of 100000"),
        (lambda: DynamicNTK(2, 64).for_length(10**400), "n must be finite"),
        (lambda: Llama3(8, 10**400), "trained_length must be finite"),
        (lambda: PerAxis((Yarn(4, 64), None)), "no attention or softmax factor"),
        (lambda: PerAxis(Linear(2)), "a tuple with a scaling or None"),
        (lambda: PerAxis((2, None)), "a scaling or None for each axis, got 2"),
        (lambda: Proportional(1.5), "fraction must be from 0 to 1"),
        (lambda: Divisors((1, 0)), r"values\[1\] must be positive"),
        (lambda: Frequencies("12"), "values must be a sequence"),
    ],
)
def test_a_wrong_scaling_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
