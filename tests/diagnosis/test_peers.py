"""Other libraries, called as their users would, are described rightly and pass."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from rotary_embedding_torch import RotaryEmbedding
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from ropekit import Rope
from ropekit.diagnosis import diagnose
from ropekit.scaling import DynamicNTK, Linear, Llama3, LongRope, Yarn
from tests.cli.running import folder, run
from tests.diagnosis.ports import LLAMA3, YARN, inv_freq, llama_embedding
from tests.processes import ROOT

SHORT, LONG = np.linspace(1, 2, 32).tolist(), np.linspace(1, 40, 32).tolist()
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": SHORT,
    "long_factor": LONG,
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
}


def transformers(module, dtype=torch.float32, rotate=apply_rotary_pos_emb):
    return lambda x, positions: rotate(x.to(dtype), x.to(dtype), *module(x.to(dtype), positions))


@pytest.mark.parametrize(
    ("parameters", "expected", "dtype"),
    [
        ({}, Rope(64), torch.float16),
        ({"rope_type": "linear", "factor": 3.0}, Rope(64, scaling=Linear(3)), torch.float32),
        (LLAMA3, Rope(64, 5e5, scaling=Llama3(8, 8192)), torch.bfloat16),
        (YARN, Rope(64, 1.5e5, scaling=Yarn(32, 4096)), torch.bfloat16),
        (YARN, Rope(64, 1.5e5, scaling=Yarn(32, 4096)), torch.float32),
        (LONGROPE, Rope(64, scaling=LongRope(SHORT, LONG, 4096, factor=32)), torch.float16),
    ],
    ids=["plain", "linear", "llama3", "yarn", "yarn in float32", "longrope"],
)
def test_transformers_passes_with_each_scaling(parameters, expected, dtype):
    module = llama_embedding(**parameters)
    frequencies = module.inv_freq.numpy().copy()
    found = diagnose(transformers(module, dtype), 64, layout="bhsd", expected=expected)
    assert found.problems == ()
    assert (found.pairing, found.direction, found.rotary_dim, found.offset) == ("half", 1, 64, 0)
    assert found.base == (None if parameters is LONGROPE else expected.base)
    assert found.magnitude == pytest.approx(module.attention_scaling, rel=2 * torch.finfo(dtype).eps + 2e-7)
    np.testing.assert_allclose(found.frequencies, frequencies, rtol=1e-6, atol=torch.finfo(dtype).eps / 1024)
    assert found.fails_from is None or found.fails_from > 2**16


def test_float32_angles_fail_where_their_true_error_reaches_one_percent():
    module = llama_embedding()
    position = diagnose(transformers(module), 64, layout="bhsd", expected=Rope(64)).fails_from
    cos, sin = (table[0, 0, :32].numpy() for table in module(torch.ones(1), torch.tensor([[position]])))
    assert 0.01 < np.abs(cos + 1j * sin - np.exp(1j * position * inv_freq())).max() < 0.02


def test_a_transformers_module_cast_to_bfloat16_is_caught():
    module = llama_embedding(**LLAMA3).bfloat16()
    found = diagnose(
        transformers(module, torch.bfloat16), 64, layout="bhsd", expected=Rope(64, 5e5, scaling=Llama3(8, 8192))
    )
    assert ["rounded to bfloat16" in problem for problem in found.problems] == [True]


def test_dynamic_ntk_in_transformers_remembers_its_longest_call():
    module = llama_embedding(max_length=2048, rope_type="dynamic", factor=2.0)
    found = diagnose(transformers(module), 64, layout="bhsd", expected=Rope(64, scaling=DynamicNTK(2, 2048)))
    assert ["remembers earlier calls" in problem for problem in found.problems] == [True]


def test_transformers_in_the_other_layout_is_right_only_by_chance():
    found = diagnose(transformers(llama_embedding()), 64, layout="bshd")
    assert "Given (b, s), it takes x to be 'bhsd'" in found.notes[0]


def test_deepseek_in_transformers_passes_with_a_note_on_its_order():
    fn = transformers(llama_embedding(), rotate=apply_rotary_pos_emb_interleave)
    found = diagnose(fn, 64, layout="bhsd", expected=Rope(64, pairing="adjacent"))
    assert (found.pairing, found.order) == ("adjacent", (*range(0, 64, 2), *range(1, 64, 2)))
    assert (found.problems, "even features first" in found.notes[0]) == ((), True)


@pytest.mark.parametrize(("layout", "before"), [("bhsd", False), ("bshd", True)])
def test_rotary_embedding_torch_passes_through_its_offset(layout, before):
    module = RotaryEmbedding(32, theta=5e4, interpolate_factor=2.0, seq_before_head_dim=before, cache_if_possible=False)
    expected = Rope(64, 5e4, rotary_dim=32, pairing="adjacent", scaling=Linear(2))
    found = diagnose(lambda x, p: module.rotate_queries_or_keys(x, offset=p[0]), 64, layout=layout, expected=expected)
    assert (found.problems, found.pairing, found.rotary_dim, found.base) == ((), "adjacent", 32, 5e4)


def test_rotary_embedding_torch_is_measured_even_without_positions():
    module = RotaryEmbedding(64)
    found = diagnose(lambda x, positions: module.rotate_queries_or_keys(x), 64, layout="bhsd")
    assert (found.pairing, found.base) == ("adjacent", 1e4)
    assert ["ignores positions" in problem for problem in found.problems] == [True]


def onnx_model(pairing, dtype):
    """Negates `x`, rotates it, and negates it again, so that the rotation is not at an end of the graph."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    names = {"x": kind, "cos": kind, "sin": kind, "ids": TensorProto.INT64}
    options = {"interleaved": pairing == "adjacent", "rotary_embedding_dim": 32}
    node = helper.make_node("RotaryEmbedding", ["q", "cos", "sin", "ids"], ["rotated"], **options)
    nodes = [helper.make_node("Neg", ["x"], ["q"]), node, helper.make_node("Neg", ["rotated"], ["y"])]
    inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in names.items()]
    graph = helper.make_graph(nodes, "rope", inputs, [helper.make_tensor_value_info("y", kind, None)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11).SerializeToString()


def test_the_manuals_recipe_dumps_from_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(folder(tmp_path, head_dim=64))
    page, recipe = (ROOT / "docs/ports.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"### ONNX Runtime.*?```python\n(.*?)```", page, re.DOTALL)[1], recipe)
    Path("model.onnx").write_bytes(onnx_model("half", np.float32))
    angles, x = np.outer(np.arange(99), inv_freq(32)), np.random.default_rng(0).normal(size=(1, 2, 99, 64))
    feeds = {name: array.astype("f4") for name, array in {"x": x, "cos": np.cos(angles), "sin": np.sin(angles)}.items()}
    recipe["dump_rope"]("model.onnx", feeds | {"ids": np.arange(99)[None]})
    dumps = ("--before", "q.npz:before", "--after", "q.npz:after", "--layout", "bhsd")
    assert [run("check", "config.json", *dumps, "--exact", "--rotary-dim", n).status for n in (32, 64)] == [0, 1]


@pytest.mark.parametrize(("pairing", "dtype"), [("half", np.float16), ("adjacent", np.float32)])
def test_onnx_runtime_passes_up_to_the_end_of_its_table(pairing, dtype):
    session = onnxruntime.InferenceSession(onnx_model(pairing, dtype))
    angles = np.outer(np.arange(3000), inv_freq(32))
    tables = {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}

    def fn(x, positions):
        return session.run(None, {"x": x, "ids": positions, **tables})

    found = diagnose(fn, 64, layout="bhsd", expected=Rope(64, rotary_dim=32, pairing=pairing))
    assert (found.problems, found.pairing, found.rotary_dim, found.base) == ((), pairing, 32, 1e4)
    assert found.fails_from is None
    assert any("Positions from 3000 could not be probed" in note for note in found.notes)
