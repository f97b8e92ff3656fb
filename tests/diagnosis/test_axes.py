"""Images and video: both kinds of diagnosis see which pair follows which coordinate."""

import numpy as np
import pytest
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2

from ropekit import Rope, diagnose, diagnose_arrays
from ropekit.axes import Axial, Interleaved, PerPair, Sections
from ropekit.scaling import Linear, PerAxis
from tests.diagnosis.ports import apply, inv_freq, make_inputs, port

SHARES = (12, 10, 10)
BLOCKS, IN_TURN = np.repeat([0, 1, 2], SHARES), np.array([0, 1, 2] * 10 + [0, 0])
SECTIONS, INTERLEAVED = Rope(64, axes=Sections(SHARES)), Rope(64, axes=Interleaved(SHARES))
TOWER = Rope(64, 100, pairing="half_per_axis", axes=Axial((16, 16)))


def by_axes(axes, frequencies=None, pairing="half"):
    def fn(x, coords):
        angles = coords[..., axes] * (inv_freq() if frequencies is None else frequencies)
        return apply(x.astype(np.float64), np.cos(angles), np.sin(angles), pairing)

    return fn


def tower(base=100, widths=(32, 32), factors=(1, 1)):
    def fn(x, coords):
        blocks = np.split(x, np.cumsum(widths[:-1]), -1)
        ports = (port(inv_freq(width, base) / factor) for width, factor in zip(widths, factors, strict=True))
        return np.concatenate([own(blocks[i], coords[..., i]) for i, own in enumerate(ports)], -1)

    return fn


def by_calls(fn, expected):
    return diagnose(fn, 64, layout="hsd", expected=expected)


def by_dumps(fn, expected):
    x, coords = make_inputs(expected, 256, "hsd")
    return diagnose_arrays(x, fn(x, coords), layout="hsd", positions=coords, expected=expected)


FOUR_AXES = by_axes(np.repeat(range(4), 8), np.tile(inv_freq(16), 4), "adjacent")
STRETCHED = Rope(64, 100, pairing="half_per_axis", scaling=PerAxis((Linear(2), None)), axes=Axial((16, 16)))


@pytest.mark.parametrize("how", [by_calls, by_dumps])
@pytest.mark.parametrize(
    ("fn", "expected", "axes"),
    [
        (by_axes(BLOCKS), SECTIONS, BLOCKS),
        (by_axes(IN_TURN), INTERLEAVED, IN_TURN),
        (FOUR_AXES, Rope(64, pairing="adjacent", axes=Axial((8, 8, 8, 8))), np.repeat(range(4), 8)),
        (tower(), TOWER, np.repeat([0, 1], 16)),
        (tower(factors=(2, 1)), STRETCHED, np.repeat([0, 1], 16)),
    ],
)
def test_right_axes_pass(how, fn, expected, axes):
    found = how(fn, expected)
    assert (found.problems, found.pairing, found.base) == ((), expected.pairing, expected.base)
    assert found.axes == tuple(axes)


@pytest.mark.parametrize("how", [by_calls, by_dumps])
@pytest.mark.parametrize(
    ("fn", "expected", "words"),
    [
        (by_axes(BLOCKS), INTERLEAVED, "pair 1 follows coordinate 0, not coordinate 1"),
        (by_axes(np.repeat([0, 1, 2], (8, 12, 12))), SECTIONS, "Pairs 8-11, 20-21 follow the wrong axis"),
        (lambda x, coords: tower()(x, coords[..., ::-1]), TOWER, "Pairs 0-31 follow the wrong axis"),
        (by_axes(np.repeat([0, 1], 16), np.tile(inv_freq(32, 100), 2)), TOWER, "should pair the two halves of each"),
        (tower(), Rope(64, 100, axes=TOWER.axes), "It pairs the two halves of each axis's block"),
        (lambda x, coords: tower()(x, coords * [1, 0]), TOWER, "Axis 1 stands still"),
        (lambda x, coords: by_axes(IN_TURN)(x, coords * [0, 1, 1]), INTERLEAVED, "Axis 0 stands still"),
        (lambda x, coords: by_axes(BLOCKS)(x, coords * [1, 1, 0]), SECTIONS, "Axis 2 stands still"),
        (by_axes(BLOCKS), Rope(64, axes=PerPair(BLOCKS[::-1].tolist())), "follow the wrong axis"),
        (tower(base=300), TOWER, "base is 300, not 100"),
        (tower(), STRETCHED, "leaves out the scaling"),
    ],
)
def test_wrong_axes_are_named(how, fn, expected, words):
    assert [words in problem for problem in how(fn, expected).problems] == [True]


@pytest.mark.parametrize("how", [by_calls, by_dumps])
def test_coordinates_that_count_whole_turns_pass_as_in_dinov3(how):
    expected = Rope(64, 100, scaling=Linear(1 / (2 * np.pi)), axes=Axial((16, 16)))
    frequencies = np.tile(inv_freq(32, 100), 2)
    found = how(by_axes(np.repeat([0, 1], 16), 2 * np.pi * frequencies), expected)
    assert (found.problems, found.base, found.frequencies[0]) == ((), 100, pytest.approx(2 * np.pi))
    assert not any("Fractional" in note for note in found.notes)
    assert "leaves out the scaling" in how(by_axes(np.repeat([0, 1], 16), frequencies), expected).problems[0]


def test_a_function_that_takes_no_coordinates_does_not_pass():
    found = by_calls(port(), INTERLEAVED)
    assert (found.verdict, found.axes) == ("cannot tell", None)
    assert "(s, 3)" in found.problems[0]


def test_a_dump_of_text_alone_does_not_pass():
    x = np.random.default_rng(0).normal(size=(200, 64))
    found = diagnose_arrays(x, port()(x, np.arange(200)), layout="sd", expected=INTERLEAVED)
    assert found.verdict == "cannot tell"
    assert "coordinates differ" in found.problems[0]


def test_qwen2_vl_in_transformers_takes_its_axes_first():
    parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(SHARES)}
    config = qwen2.Qwen2VLTextConfig(hidden_size=128, num_attention_heads=2, rope_parameters=parameters)
    tables = qwen2.Qwen2VLRotaryEmbedding(config)

    def fn(x, ids):
        return qwen2.apply_rotary_pos_emb(x, x, *tables(x, ids))

    verdicts = [diagnose(fn, 64, layout="bhsd", expected=rope).verdict for rope in (SECTIONS, INTERLEAVED)]
    assert verdicts == ["right", "wrong"]
