"""The plugin on vLLM's own rotary layers, outside an engine."""

import logging
from collections import OrderedDict

import numpy as np
import pytest
import torch
from vllm import envs
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding, get_rope
from vllm.platforms import current_platform

from ropekit import Rope
from ropekit.vllm import register
from tests import oracle

DEVICE = current_platform.device_type
HEAD, LENGTH = 64, 2**17
EXTENDED = {"factor": 4.0, "original_max_position_embeddings": LENGTH // 4}
YARN = {"rope_type": "yarn", **EXTENDED}
KNOWN = {
    "plain": {"rope_theta": 500_000},
    "partial": {"partial_rotary_factor": 0.5},
    "linear": {"rope_type": "linear", "factor": 2.5},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5, **EXTENDED},
    "yarn": YARN,
    "gpt-oss": {**YARN, "rope_theta": 150_000, "truncate": False, "beta_fast": 16, "attention_factor": 1.3},
    "deepseek": {**YARN, "rope_type": "deepseek_yarn", "mscale": 1.0, "mscale_all_dim": 0.707},
    "m-rope": {"mrope_section": [8, 12, 12]},
    "interleaved m-rope": {"mrope_section": [6, 5, 5], "mrope_interleaved": True, "partial_rotary_factor": 0.5},
    "m-rope with yarn": {**YARN, "mrope_section": [8, 12, 12]},
}
UNKNOWN = {
    "DynamicNTKScalingRotaryEmbedding": {"rope_type": "dynamic", "factor": 2.0},
    "DeepseekV4ScalingRotaryEmbedding": {**KNOWN["deepseek"], "is_deepseek_v4": True},
    "Gemma4RotaryEmbedding": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}


@pytest.fixture
def switch_on(monkeypatch, caplog):
    """Gives the test a vLLM that the plugin has not touched, and returns the function that switches the plugin on."""
    monkeypatch.setattr(rotary_embedding, "_ROPE_DICT", {})
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    monkeypatch.setattr(torch.nn.modules.module, "_global_module_registration_hooks", OrderedDict())
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")

    def switch_on(mode):
        monkeypatch.setenv("ROPEKIT_VLLM", mode)
        register()

    config = VllmConfig(compilation_config=CompilationConfig(custom_ops=["all"]))
    with set_current_vllm_config(config), torch.device(DEVICE), torch.inference_mode():
        yield switch_on


def build(parameters, neox=True, dtype=torch.float32):
    rotary_embedding._ROPE_DICT.clear()
    return get_rope(HEAD, LENGTH, neox, parameters, dtype)


def in_model(layer):
    return torch.nn.ModuleDict({"rotary_emb": layer})["rotary_emb"]


def inputs(layer, positions, dtype=torch.float32):
    """Views of one qkv buffer, as models pass them. Only DeepSeek's have an axis for the heads."""
    qkv = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (positions.shape[-1], 7, HEAD))).to(DEVICE, dtype)
    q, k, _ = qkv.split((3, 2, 2), 1)
    return (positions, q, k) if "Deepseek" in type(layer).__name__ else (positions, q.flatten(1), k.flatten(1))


@pytest.mark.parametrize("mode", ["tables", "kernel"])
@pytest.mark.parametrize(("neox", "dtype"), [(True, torch.float32), (False, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("name", KNOWN)
def test_a_known_layer_keeps_its_class_and_its_rotation(switch_on, caplog, name, neox, dtype, mode):
    stock = build(KNOWN[name], neox, dtype)
    switch_on(mode)
    layer = in_model(build(KNOWN[name], neox, dtype))
    assert f"ropekit ({mode}): {type(stock).__name__} is Rope(" in caplog.text
    assert type(layer) is type(stock)
    assert not torch.equal(layer.cos_sin_cache, stock.cos_sin_cache)
    if mode == "kernel":
        layer.cos_sin_cache.zero_()  # which only vLLM's own kernel reads
    ids = torch.tensor([[0, 1, 7, 300], [5, 2, 250, 9], [80, 3, 1, 0]])
    for positions in (ids[0], ids) if "m-rope" in name else (ids[0],):
        ours, theirs = [f(*inputs(stock, positions, dtype)) for f in (layer, stock)]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 if dtype == torch.float32 else 2**-5)


@pytest.mark.parametrize("mode", ["tables", "kernel"])
@pytest.mark.parametrize("name", ["plain", "linear", "llama3", "yarn"])
def test_the_last_position_is_exact(switch_on, name, mode):
    parameters = KNOWN[name]
    config = {"model_type": "llama", "head_dim": HEAD, "max_position_embeddings": LENGTH}
    rope = Rope.from_config(config | {"rope_parameters": {"rope_theta": 10_000, "rope_type": "default", **parameters}})
    cos, sin = np.array(oracle.cos_sin([LENGTH - 1], rope.frequencies())) * rope.attention_factor

    def error(layer):
        positions, q, k = inputs(layer, torch.tensor([LENGTH - 1]))
        truth, lengths = oracle.turn(q.view(-1, HEAD).cpu().numpy(), cos, sin)
        return (abs(layer(positions, q, k)[0].view(-1, HEAD).cpu().numpy() - truth) / lengths).max()

    stock = error(in_model(build(parameters)))
    switch_on(mode)
    exact = error(in_model(build(parameters)))
    print(f"{name}: stock {stock:.1e}, {mode} {exact:.1e}")
    assert exact < 1e-6 < 1e-3 < stock


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_class_is_left_alone_and_logged_once(switch_on, caplog, name):
    switch_on("kernel")
    layer = build(UNKNOWN[name])
    table, forward = layer.cos_sin_cache.clone(), layer.forward
    in_model(in_model(layer))
    assert caplog.text.count(f"ropekit leaves {name} alone: it does not know that class") == 1
    assert torch.equal(layer.cos_sin_cache, table)
    assert layer.forward == forward


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "base", 10_010),
        lambda layer: layer.cos_sin_cache.mul_(1.02),
        lambda layer: layer.cos_sin_cache.copy_(layer.cos_sin_cache.roll(1, 0)),
        lambda layer: layer.cos_sin_cache[-1000:].copy_(layer.cos_sin_cache[:1000]),
    ],
    ids=["base", "magnitude", "positions", "last rows"],
)
def test_a_layer_with_other_angles_is_left_alone(switch_on, caplog, change, dtype):
    switch_on("kernel")
    change(layer := build({}, dtype=dtype))
    table, forward = layer.cos_sin_cache.clone(), layer.forward
    in_model(layer)
    assert "ropekit leaves RotaryEmbedding alone: its angles differ" in caplog.text
    assert torch.equal(layer.cos_sin_cache, table)
    assert layer.forward == forward


def test_a_layer_that_pairs_features_otherwise_keeps_its_own_kernel(switch_on, caplog, monkeypatch):
    switch_on("kernel")
    rotate = RotaryEmbedding.forward_static
    monkeypatch.setattr(RotaryEmbedding, "forward_static", staticmethod(lambda *all: rotate(*all[:-1], not all[-1])))
    forward = (layer := build({})).forward
    assert in_model(layer).forward == forward
    assert "exact tables only" in caplog.text


def test_the_kernel_follows_a_later_change_of_pairing_and_writes_in_place_without_a_key(switch_on):
    stock = build({}, neox=False)
    switch_on("kernel")
    layer = in_model(build({}, neox=True))
    layer.is_neox_style = False
    positions, q, _ = inputs(layer, torch.arange(5))
    expected, _ = stock.forward_native(positions, q)
    assert layer(positions, q)[1] is None
    torch.testing.assert_close(q, expected)


def test_each_mode_has_its_own_compiled_models(switch_on):
    stock = envs.compile_factors()
    switch_on("kernel")
    assert envs.compile_factors() == stock | {"ROPEKIT_VLLM": "kernel"}
