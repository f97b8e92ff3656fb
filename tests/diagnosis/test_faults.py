"""Each known way to get RoPE wrong is named, and nothing else is blamed."""

import numpy as np
import pytest
import torch

from ropekit import Rope
from ropekit.axes import Axial
from ropekit.diagnosis import diagnose
from ropekit.scaling import DynamicNTK, Linear, Llama3, LongRope, Proportional, Yarn
from tests.diagnosis.ports import YARN, ladder, peer_frequencies, port, torch_port, turn

PLAIN = Rope(64)
GPT_OSS = Rope(64, 1.5e5, scaling=Yarn(32, 4096, truncate=False))
BF16, FP16 = torch.bfloat16, torch.float16
right = port()


def tables(positions):
    angles = positions[..., None] * ladder()
    return np.cos(angles), np.sin(angles)


def positions_along_heads(x, positions):
    return right(x.swapaxes(1, 2), positions).swapaxes(1, 2)


def counts_heads(x, positions):
    return right(x.swapaxes(1, 2), np.arange(x.shape[1])).swapaxes(1, 2)


def cache_by_length():
    cache = {}
    return lambda x, positions: turn(x, *cache.setdefault(len(positions), tables(positions)))


def first_row_positions(x, positions):
    return turn(x, *tables(positions[0, :]))


def decodes_first_row(x, positions):
    rows = 1 if x.shape[2] == 1 else len(x)
    x[:rows] = right(x[:rows], positions)


def first_head_only(x, positions):
    x[:, 0] = right(x[:, 0], positions)


def first_row_only(x, positions):
    x[0] = right(x[0], positions)


def overwrites(x, positions):
    cos, sin = tables(positions)
    x[..., :32] = x[..., :32] * cos - x[..., 32:] * sin
    x[..., 32:] = x[..., :32] * sin + x[..., 32:] * cos


def rotate_half(x, positions, sign=-1, widen=lambda table: np.tile(table, 2)):
    cos, sin = map(widen, tables(positions))
    return x * cos + np.concatenate([sign * x[..., 32:], x[..., :32]], -1) * sin


def dynamic(keeps_longest=False):
    longest = 0

    def fn(x, positions):
        nonlocal longest
        longest = max(positions.max() + 1, 2048, longest * keeps_longest)
        return port(ladder(base=1e4 * (2 * longest / 2048 - 1) ** (64 / 62)))(x, positions)

    return fn


def yarn(magnitude=None, **changes):
    frequencies, factor = peer_frequencies(**YARN | {"truncate": False} | changes)
    return port(frequencies, magnitude=magnitude or factor)


def case(name, fn, words, expected=PLAIN, **facts):
    return pytest.param(fn, expected, words, facts, id=name)


FAULTS = [
    case("wrong pairing", port(pairing="adjacent"), "It pairs neighbours", pairing="adjacent", base=1e4),
    case("other pairing", right, "should pair neighbours", Rope(64, pairing="adjacent"), pairing="half"),
    case("backward", port(-ladder()), "the other way", direction=-1, base=1e4),
    case("default base", right, "base is 10000, not 500000", Rope(64, 5e5), base=1e4),
    case("default base under scaling", yarn(rope_theta=1e4), "base is 10000, not 150000", GPT_OSS),
    case("exponent halved", port(ladder() ** 0.5), "-i / rotary_dim", base=100),
    case("ladder of the whole head", port(ladder()[:8]), "-2i / head_dim", Rope(64, rotary_dim=16)),
    case("exponent without minus", port(1 / ladder()), "lacks the minus"),
    case("negated", lambda x, p: -right(x, p), "at position 0", offset=None),
    case("ladder reversed", port(ladder()[::-1]), "from slow to fast"),
    case("one ladder for two axes", right, "one for each axis", Rope(64, axes=Axial((16, 16)))),
    case("llama3 dropped", port(ladder(base=5e5)), "leaves out the scaling", Rope(64, 5e5, scaling=Llama3(8, 8192))),
    case("linear dropped", right, "apply Linear(factor=8.0)", Rope(64, scaling=Linear(8))),
    case("linear on a sliding layer", port(ladder() / 8), "8 times too slowly", base=1e4),
    case("one divisor wrong", port(ladder() / np.where(np.arange(32) == 20, 2, 1)), "pairs 20 differ"),
    case("yarn truncated", yarn(truncate=True), "truncate=True: do not round", GPT_OSS),
    case("yarn magnitude dropped", yarn(magnitude=1.0), "magnitude is 1, not 1.346574", GPT_OSS, magnitude=1),
    case("partial for proportional", port(ladder(32)), "frequencies of zero", Rope(64, scaling=Proportional(0.5))),
    case("whole head for partial", right, "rotary_dim=32", Rope(64, rotary_dim=32), rotary_dim=64),
    case("wrong end", port(ladder(32)), "rotary_start=32", Rope(64, rotary_start=32), rotary_start=0),
    case("power of two assumed", right, "should lie in 0-79", Rope(80), rotary_dim=64),
    case("layer without RoPE", right, "none should turn", Rope(64, rotary_dim=0)),
    case("counts from one", port(place=lambda p: p + 1), "adds 1 to every position", offset=1),
    case("offset added twice", port(place=lambda p: p + 777), "adds 777 to every position", offset=777),
    case("frequencies in bfloat16", torch_port(stored=BF16), "rounded to bfloat16", base=1e4),
    case("frequencies in float16", torch_port(stored=FP16), "rounded to float16", base=1e4),
    case("whole model in bfloat16", torch_port(stored=BF16, x=BF16), "rounded to bfloat16", base=1e4),
    case("positions in bfloat16", torch_port(places=BF16), "Positions are rounded to bfloat16", fails_from=257),
    case("positions and x in bfloat16", torch_port(places=BF16, x=BF16), "rounded to bfloat16", fails_from=257),
    case("positions in float16", torch_port(places=FP16), "float16 or TF32", fails_from=2049),
    case("table clamped", port(place=lambda p: p.clip(max=999)), "table ends there", fails_from=1000),
    case("table wraps", port(place=lambda p: p % 4096), "starts again", fails_from=4096),
    case("NaN past the table", port(place=lambda p: np.where(p < 3000, p, np.nan)), "NaN", fails_from=3000),
    case("positions along heads", positions_along_heads, "written for layout 'bshd'", base=1e4),
    case("cache omits the offset", cache_by_length(), "ignores positions", base=1e4),
    case("rows share positions", first_row_positions, "their own positions"),
    case("decoding writes one row", decodes_first_row, "A single token"),
    case("one head", first_head_only, "Heads do not all turn alike"),
    case("one row", first_row_only, "Batch rows do not all turn alike"),
    case("frequencies left at zero", port(np.zeros(32)), "No feature turns", rotary_dim=0),
    case("frequencies uninitialised", port(np.full(32, np.nan)), "initialised", pairing=None),
    case("no minus", lambda x, p: rotate_half(x, p, sign=1), "same sign"),
    case("table of other pairing", lambda x, p: rotate_half(x, p, widen=lambda t: t.repeat(2, -1)), "its own angle"),
    case("overwrites its input", overwrites, "Read both before writing"),
    case("rest dropped", lambda x, p: port(ladder(32))(x, p) * (np.arange(64) < 32), "32-63 never reach"),
    case("rest scaled", lambda x, p: port(ladder(32))(x, p) * np.repeat([1, 2], 32), "by 2", Rope(64, rotary_dim=32)),
    case("dynamic unasked", dynamic(), "all its frequencies change", fails_from=2048),
    case("dynamic dropped", right, "does not rescale", Rope(64, scaling=DynamicNTK(2, 2048)), fails_from=2048),
    case("long factors dropped", right, "does not rescale", Rope(64, scaling=LongRope([1] * 32, [4] * 32, 4096))),
]


@pytest.mark.parametrize(("fn", "expected", "words", "facts"), FAULTS)
def test_one_fault_gives_one_sentence(fn, expected, words, facts):
    found = diagnose(fn, expected.head_dim, layout="bhsd", expected=expected)
    assert len(found.problems) == 1, found
    assert words in found.problems[0]
    assert {name: getattr(found, name) for name in facts} == facts


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (port(np.append(ladder()[:-1], 0) * -1, "half", 2.0, lambda p: p + 2), ["31 of its", "magnitude", "adds 2"]),
        (port(-ladder(base=1e6), "adjacent"), ["neighbours", "other way", "base is 1000000"]),
        (counts_heads, ["heads axis", "ignores positions"]),
        (torch_port(stored=BF16, places=BF16, angles=BF16, x=BF16), ["rounded to bfloat16"]),
    ],
)
def test_several_faults_are_named_together(fn, words):
    problems = diagnose(fn, 64, layout="bhsd", expected=PLAIN).problems
    assert all(word in problem for word, problem in zip(words, problems, strict=True)), problems


def test_a_function_that_keeps_its_longest_length_is_caught():
    found = diagnose(dynamic(keeps_longest=True), 64, layout="bhsd", expected=Rope(64, scaling=DynamicNTK(2, 2048)))
    assert "remembers earlier calls" in found.problems[0]
    assert found.base == 10000


def test_a_right_dynamic_scaling_passes_and_is_noted_without_expected():
    assert not diagnose(dynamic(), 64, layout="bhsd", expected=Rope(64, scaling=DynamicNTK(2, 2048))).problems
    found = diagnose(dynamic(), 64, layout="bhsd")
    assert not found.problems
    assert any("change once a call reaches position 2048" in note for note in found.notes)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_rounded_frequencies_are_found_without_expected_and_fail_where_they_should(dtype):
    found = diagnose(torch_port(stored=dtype), 64, layout="sd")
    drift = np.abs(torch.tensor(ladder()).to(dtype).double().numpy() - ladder()).max()
    assert found.fails_from == pytest.approx(0.01 / drift, abs=1)
    assert len(found.problems) == 1


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (np.abs, "Negative positions give a wrong result"),
        (np.trunc, "Fractional positions give a wrong result"),
        (lambda p: p[0] + np.arange(len(p)), "consecutive"),
    ],
)
def test_positions_that_few_models_need_are_notes(place, words):
    found = diagnose(port(place=place), 64, layout="bhsd", expected=PLAIN)
    assert not found.problems
    assert [words in note for note in found.notes] == [True]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, p: right(x, p) @ np.random.default_rng(1).normal(size=(64, 64)),
        lambda x, p: right(x / np.linalg.norm(x, axis=-1, keepdims=True), p),
        lambda x, p: x + np.concatenate(tables(p), -1),
        lambda x, p: right(x, p) * np.tile(np.linspace(1, 2, 32), 2),
        lambda x, p: right(x, p) * np.random.default_rng().integers(0, 2, x.shape),
    ],
    ids=["projection", "norm", "added sinusoids", "gain for each pair", "dropout"],
)
def test_what_is_no_rotation_is_not_guessed_at(fn):
    found = diagnose(fn, 64, layout="bhsd", expected=PLAIN)
    assert found.problems[0].startswith("Cannot tell")
    assert (found.pairing, found.base, found.frequencies) == (None, None, None)


def test_angles_that_take_the_dtype_of_x_are_noted_and_fail_once_x_is_cast():
    def fn(x, positions):
        return torch_port(x=x.dtype, places=x.dtype)(x, positions)

    found = diagnose(fn, 64, layout="bhsd", expected=PLAIN)
    assert not found.problems
    assert "With x in bfloat16 it is wrong by position 303" in found.notes[-1]
    assert diagnose(lambda x, p: fn(x.bfloat16(), p), 64, layout="bhsd", expected=PLAIN).fails_from == 257


def test_a_length_that_changes_with_the_position_is_named():
    found = diagnose(lambda x, p: right(x, p) * 0.9999 ** p[:, None], 64, layout="bhsd")
    assert "the length of its pairs changes" in found.problems[0]
