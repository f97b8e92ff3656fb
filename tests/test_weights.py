import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel
from transformers.core_model_loading import PermuteForRope
from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor

from ropekit import Rope
from ropekit.axes import Axial, Interleaved
from ropekit.scaling import Yarn
from ropekit.weights import convert

OTHER = {"half": "adjacent", "adjacent": "half"}
ROPES = [
    Rope(16),
    Rope(16, rotary_dim=8),
    Rope(19, rotary_dim=6, rotary_start=5),
    Rope(24, rotary_start=16),
    Rope(16, scaling=Yarn(4, 32)),
    Rope(16, axes=Interleaved((4, 2, 2))),
    Rope(16, axes=Axial((2, 6))),
]


def scores(rope, x, q, k):
    """Grouped attention with a bias, a norm over the whole projection and a norm that the heads share."""

    def project(weight, bias, whole, shared):
        y = x @ weight.T + bias
        y = (y / np.sqrt((y**2).mean(-1, keepdims=True)) * whole).reshape(len(x), -1, rope.head_dim)
        y = y / np.sqrt((y**2).mean(-1, keepdims=True)) * shared
        if rope.axes:
            return rope(y, layout="shd", coords=np.arange(len(x))[:, None] * np.arange(3, 3 + len(rope.axes.pairs)))
        return rope(y, layout="shd", offset=100)

    return np.einsum("mhd,nhd->hmn", project(*q), project(*k).repeat(3, axis=1))


@pytest.mark.parametrize(
    ("rope", "pairing", "to"),
    [(rope, *both) for rope in ROPES for both in OTHER.items()]
    + [(ROPES[-1], *both) for other in OTHER for both in ((other, "half_per_axis"), ("half_per_axis", other))],
    ids=repr,
)
def test_attention_scores_are_unchanged(rope, pairing, to):
    rope, d = replace(rope, pairing=pairing), rope.head_dim
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, 7))
    old, new = [], []
    for heads in (6, 2):
        old.append([rng.normal(size=shape) for shape in ((heads * d, 7), heads * d, heads * d, d)])
        new.append([convert(p, rope, to=to, heads=len(p) // d) for p in old[-1]])
    expected = scores(rope, x, *old)
    np.testing.assert_allclose(scores(replace(rope, pairing=to), x, *new), expected, rtol=0, atol=1e-12)
    assert np.abs(scores(replace(rope, pairing=to), x, *old) - expected).max() > 0.1


def test_a_latent_attention_model_keeps_its_output_in_the_other_pairing():
    sizes = dict(vocab_size=16, hidden_size=32, intermediate_size=16, num_hidden_layers=1, initializer_range=0.3)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=4, qk_nope_head_dim=16, qk_rope_head_dim=8)
    sizes |= dict(kv_lora_rank=24, q_lora_rank=12, v_head_dim=8)
    torch.manual_seed(0)
    adjacent, half = (
        AutoModel.from_config(AutoConfig.for_model("deepseek_v3", rope_interleave=interleave, **sizes)).eval()
        for interleave in (True, False)
    )
    ids, state = torch.arange(12)[None], adjacent.state_dict()
    half.load_state_dict(state)
    assert (half(ids)[0] - adjacent(ids)[0]).abs().max() > 0.1
    for name, start, heads in (("q_b_proj", 16, 4), ("kv_a_proj_with_mqa", 24, 1)):
        key, rope = f"layers.0.self_attn.{name}.weight", Rope(start + 8, rotary_start=start, pairing="adjacent")
        state[key] = convert(state[key], rope, to="half", heads=heads)
    half.load_state_dict(state)
    torch.testing.assert_close(half(ids)[0], adjacent(ids)[0])


@pytest.mark.parametrize(("name", "heads"), [("blk.0.attn_q.weight", 8), ("blk.0.attn_k.weight", 2)])
@pytest.mark.parametrize("columns", [(), (5,)], ids=["bias", "weight"])
def test_the_order_is_that_of_the_converters(name, heads, columns):
    weight = np.random.default_rng(0).normal(size=(heads * 16, *columns))
    to_half = convert(weight, Rope(16, pairing="adjacent"), to="half", heads=heads)
    from_gguf = LlamaTensorProcessor({"num_attention_heads": 8, "num_key_value_heads": 2})
    np.testing.assert_array_equal(to_half, from_gguf.process(weight, name).weights)

    config = AutoConfig.for_model("llama", num_attention_heads=heads)
    tensor = torch.from_numpy(weight)
    np.testing.assert_array_equal(to_half, PermuteForRope()._permute_for_rope(tensor, config))
    to_adjacent = convert(tensor, Rope(16), to="adjacent", heads=heads)
    assert torch.equal(to_adjacent, PermuteForRope(inverse=True)._permute_for_rope(tensor, config))


DTYPES = [np.float16, np.float64, np.int8, np.complex64, ">f4", torch.bfloat16, torch.float16, torch.float32]
DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint16, torch.uint32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_round_trip_restores_every_bit(dtype):
    """Random bits hold NaNs with payloads, and subnormals."""
    bits = np.random.default_rng(0).integers(0, 256, (3 * 19, 256), np.uint8)
    is_torch = isinstance(dtype, torch.dtype)
    weight = (torch.from_numpy(bits.copy()) if is_torch else bits.copy()).view(dtype)
    rope = Rope(19, rotary_dim=6, rotary_start=5)
    there = convert(weight, rope, to="adjacent", heads=3)
    back = convert(there, replace(rope, pairing="adjacent"), to="half", heads=3)
    assert (type(there), there.dtype) == (type(weight), weight.dtype)
    given, moved, restored = (np.asarray(w.view(torch.uint8 if is_torch else np.uint8)) for w in (weight, there, back))
    assert np.array_equal(given, bits) and np.array_equal(restored, bits) and not np.array_equal(moved, bits)


def test_only_the_turning_slice_of_each_head_moves():
    got = convert(np.arange(16), Rope(8, rotary_dim=4, rotary_start=1), to="adjacent", heads=2)
    assert got.tolist() == [0, 1, 3, 2, 4, 5, 6, 7, 8, 9, 11, 10, 12, 13, 14, 15]


@pytest.mark.parametrize("rope", [Rope(8, pairing="adjacent"), Rope(8, rotary_dim=0)], ids=repr)
def test_with_nothing_to_move_the_result_is_a_copy(rope):
    weight = np.arange(16.0)
    got = convert(weight, rope, to="adjacent", heads=2)
    assert np.array_equal(got, weight) and not np.shares_memory(got, weight)


@pytest.mark.parametrize("array", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("axis", [1, -1])
def test_another_axis_gives_the_transposed_result_and_it_is_contiguous(array, axis):
    weight = array(np.arange(16 * 16).reshape(16, 16))
    got = np.asarray(convert(weight.T, Rope(8), to="adjacent", heads=2, axis=axis))
    assert np.array_equal(got.T, convert(weight, Rope(8), to="adjacent", heads=2)) and got.flags.c_contiguous


def test_a_tensor_keeps_its_device_and_passes_gradients():
    assert convert(torch.empty(8, 3, device="meta"), Rope(8), to="adjacent", heads=1).is_meta
    weight = torch.nn.Parameter(torch.zeros(4))
    convert(weight, Rope(4), to="adjacent", heads=1).backward(torch.arange(4.0))
    assert weight.grad.tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"heads": 4}, ValueError, r"4 \* 8 = 32 features along axis 0, got shape \(16, 3\)"),
        ({"weight": np.zeros((48, 3))}, ValueError, "fused qkv"),
        ({"axis": 1}, ValueError, "along axis 1"),
        ({"axis": 2}, ValueError, "axis must be one of the 2 axes"),
        ({"axis": -3}, ValueError, "axis must be at least -2"),
        ({"weight": np.zeros(())}, ValueError, "0 axes"),
        ({"heads": 0}, ValueError, "heads must be at least 1"),
        ({"heads": 2.0}, TypeError, "heads must be an integer"),
        ({"to": "interleaved"}, ValueError, "to must be 'half' or 'adjacent'"),
        ({"rope": 8}, TypeError, "rope must be"),
        ({"weight": [0.0] * 16}, TypeError, "got list"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        convert(**{"weight": np.zeros((16, 3)), "rope": Rope(8), "to": "adjacent", "heads": 2} | change)


def test_converting_numpy_weights_does_not_import_torch():
    code = "import sys, numpy, ropekit.weights as w; w.convert(numpy.ones(4), w.Rope(4), to='adjacent', heads=1)"
    assert subprocess.check_output([sys.executable, "-c", code + "; print('torch' in sys.modules)"]).strip() == b"False"
