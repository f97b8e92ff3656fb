"""`diagnose` names each known way to get RoPE wrong, and blames nothing else."""

import numpy as np
import pytest
import torch

from ropekit import Rope, diagnose
from ropekit.scaling import DynamicNTK
from tests.diagnosis.faults import BF16, FAULTS, FP16, PLAIN, counts_heads, dynamic, right, tables
from tests.diagnosis.ports import apply, inv_freq, port, torch_port


@pytest.mark.parametrize(("fn", "expected", "words", "facts"), FAULTS)
def test_one_fault_gives_one_sentence(fn, expected, words, facts):
    found = diagnose(fn, expected.head_dim, layout="bhsd", expected=expected)
    assert len(found.problems) == 1, found
    assert words in found.problems[0]
    assert {name: getattr(found, name) for name in facts} == facts


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (port(np.append(inv_freq()[:-1], 0) * -1, "half", 2.0, lambda p: p + 2), ["31 of its", "magnitude", "adds 2"]),
        (port(-inv_freq(base=1e6), "adjacent"), ["neighbours", "other way", "base is 1000000"]),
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
    drift = np.abs(torch.tensor(inv_freq()).to(dtype).double().numpy() - inv_freq()).max()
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


@pytest.mark.parametrize("expected", [PLAIN, None])
def test_noise_under_one_percent_is_a_problem(expected):
    def fn(x, positions):
        cos, sin = (table * (1 + 0.003 * np.sin(1e3 * table)) for table in tables(positions))
        return apply(x, cos, sin)

    found = diagnose(fn, 64, layout="sd", expected=expected)
    assert found.kinds == ("precision",), found


def test_a_pass_has_its_positions_and_its_largest_error():
    exact, usual = (diagnose(fn, 64, layout="sd", expected=PLAIN) for fn in (right, torch_port()))
    assert exact.positions == usual.positions == (0, 2**20 + 3)
    assert (exact.error < 1e-9, 0.01 < usual.error < 0.1, usual.error_position > 2**19) == (True, True, True)
