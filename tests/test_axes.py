import math
import pickle

import numpy as np
import pytest
import torch
from transformers import DINOv3ViTConfig, Qwen2VLTextConfig, Qwen3VLTextConfig
from transformers.models.dinov3_vit import modeling_dinov3_vit as dinov3
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3

from ropekit import Rope
from ropekit.axes import Axial, Interleaved, PerPair, Sections
from ropekit.positions import grid
from ropekit.scaling import NTK, Divisors, DynamicNTK, Frequencies, Linear, LongRope, PerAxis, Yarn
from tests import oracle
from tests.runners import assert_near

Q, K = torch.randn(2, 2, 3, 24, 128, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("module", "rotary", "config", "axes"),
    [
        (qwen2, qwen2.Qwen2VLRotaryEmbedding, Qwen2VLTextConfig, Sections((16, 24, 24))),
        (qwen3, qwen3.Qwen3VLTextRotaryEmbedding, Qwen3VLTextConfig, Interleaved((24, 20, 20))),
    ],
)
def test_m_rope_agrees_with_qwen_vl(module, rotary, config, axes):
    parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(axes.pairs)}
    coords = torch.tensor(np.stack((grid(2, 3, 4), 2 * grid(1, 4, 5, prefix=4))))
    tables = rotary(config(hidden_size=384, num_attention_heads=3, rope_parameters=parameters))(
        Q, coords.permute(2, 0, 1)
    )
    ours = Rope(128, axes=axes)(Q, K, layout="bhsd", coords=coords)
    torch.testing.assert_close(ours, module.apply_rotary_pos_emb(Q, K, *tables))


def test_fractional_coordinates_agree_with_dinov3():
    tables = dinov3.DINOv3ViTRotaryEmbedding(DINOv3ViTConfig(hidden_size=384, num_attention_heads=3)).eval()(
        torch.ones(1, 3, 64, 80)
    )
    coords = grid(4, 5, prefix=4).astype(float)
    coords[4:] = (2 * coords[4:] + 1) / (4, 5) - 1  # patch centres, from -1 to 1
    rope = Rope(128, 100, scaling=Linear(1 / math.tau), axes=Axial((32, 32)))
    torch.testing.assert_close(rope(Q, K, layout="bhsd", coords=coords), dinov3.apply_rotary_pos_emb(Q, K, *tables))


@pytest.mark.parametrize("features", [(16, 56, 56), (24, 20, 20)], ids=["Flux", "Wan"])
def test_each_block_of_an_axial_head_is_a_plain_rope_of_its_own_width(features):
    x, coords = Q[..., : sum(features)], grid(2, 3, 4) * 1001
    out = Rope(sum(features), pairing="adjacent", axes=Axial([n // 2 for n in features]))(
        x, layout="bhsd", coords=coords
    )
    for axis, (block, rotated) in enumerate(zip(x.split(features, -1), out.split(features, -1), strict=True)):
        assert_near(rotated, oracle.rotated(block, coords[:, axis], pairing="adjacent"))


@pytest.mark.parametrize(
    ("axes", "order"),
    [
        (Sections((2, 2, 2)), "tthhww"),
        (Interleaved((2, 2, 2)), "thwthw"),
        (Interleaved((3, 2, 1)), "thwtht"),
        (PerPair([1, 2, 1, 2, 2, 0]), "hwhwwt"),
    ],
)
def test_blocked_and_interleaved_axes_differ_on_images_and_agree_on_text(axes, order):
    rope, place = Rope(12, axes=axes), {"t": 1, "h": 20, "w": 300}
    truth = oracle.cos_sin([place[letter] for letter in order], oracle.ladder(10000, 6))
    assert_near(rope.cos_sin(coords=list(place.values())), truth, 1e-6)
    assert_near(rope.cos_sin(7), oracle.cos_sin([7], oracle.ladder(10000, 6)), 1e-6)


def test_per_pair_is_a_value_that_counts_each_axis():
    axes = PerPair(np.array([2, 0, 2]))
    assert axes.pairs == (1, 0, 2)
    assert pickle.loads(pickle.dumps(axes)) == eval(repr(axes)) == axes != PerPair((0, 2, 2))


def test_a_scaling_starts_anew_for_each_axial_axis():
    assert_near(Rope(8, scaling=NTK(4), axes=Axial((2, 0, 2))).frequencies(), [1, 0.0025, 1, 0.0025], 1e-17)


def test_each_axis_may_have_its_own_scaling_which_may_depend_on_the_length():
    rope = Rope(12, scaling=PerAxis((DynamicNTK(2, 8), None, Yarn(4, 8, attention_factor=1))), axes=Axial((2, 2, 2)))
    assert_near(rope.for_length(16).frequencies(), [1, 0.01 / 3, 1, 0.01, 1, 0.01 / 4], 1e-17)
    assert rope.for_length(16).for_length(99) == rope.for_length(16)
    with pytest.raises(ValueError, match="for_length"):
        rope.frequencies()


@pytest.mark.parametrize(
    ("scaling", "frequencies"),
    [
        (Divisors((1, 2, 4, 5)), [1, 0.005, 0.25, 0.002]),
        (LongRope((1, 2, 4, 5), (9, 9, 9, 9), 8), [1, 0.005, 0.25, 0.002]),
        (Frequencies((4, 3, 2, 1)), [4, 3, 2, 1]),
        (Divisors((2, 4)), [0.5, 0.0025, 0.5, 0.0025]),
    ],
)
def test_with_axial_values_serve_the_whole_head_or_each_axis(scaling, frequencies):
    assert_near(Rope(8, scaling=scaling, axes=Axial((2, 2))).for_length(1).frequencies(), frequencies, 1e-17)


def test_halves_per_axis_are_a_plain_rope_in_each_block():
    x, coords = Q[..., :20], grid(4, 6) * 1001
    out = Rope(20, pairing="half_per_axis", axes=Axial((4, 6)))(x, layout="bhsd", coords=coords)
    for axis, (block, rotated) in enumerate(zip(x.split((8, 12), -1), out.split((8, 12), -1), strict=True)):
        assert_near(rotated, oracle.rotated(block, coords[:, axis]))


def test_a_shift_along_one_axis_equals_reading_the_video_later():
    rope, coords = Rope(128, pairing="adjacent", axes=Axial((8, 28, 28))), grid(2, 3, 4)
    moved = rope.shift(rope(K, layout="bhsd", coords=coords), 5, layout="bhsd", axis=0)
    assert_near(moved, rope(K, layout="bhsd", coords=coords + np.array([5, 0, 0])))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sections(()), "a count for each axis"),
        (lambda: Sections((2, -1)), r"pairs\[1\] must be at least 0"),
        (lambda: PerPair(()), "an axis for each pair"),
        (lambda: PerPair((0, -1)), r"axis_of_pair\[1\] must be at least 0"),
        (lambda: PerPair((0, 10**12)), "axes below 1024"),
        (lambda: Axial(4), "pairs must be a sequence"),
        (lambda: Interleaved((16, 24, 24)), "cannot be interleaved"),
    ],
)
def test_wrong_axes_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
