"""Families that transformers does not ship, and `params.json`. The expected values follow each model's own code."""

import json
import math
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from ropekit import ConfigError, Rope
from ropekit.axes import Axial, Interleaved
from ropekit.configs import describe
from ropekit.scaling import DynamicNTK, Linear, Llama3, LongRope, SteppedNTK, Yarn
from tests.configs.samples import YARN, config

FOLDER = os.environ.get("ROPEKIT_TEST_MORE_CONFIGS")
published = pytest.mark.skipif(not FOLDER, reason="ROPEKIT_TEST_MORE_CONFIGS names no folder of published configs")

META = {"dim": 256, "n_heads": 4, "n_layers": 6, "multiple_of": 256}
MISTRAL = {"dim": 256, "n_heads": 8, "n_layers": 6, "head_dim": 64, "hidden_dim": 512}
MISTRAL_YARN = {"factor": 4, "original_max_position_embeddings": 4096, "alpha": 2, "beta": 16}
MPT = {"model_type": "mpt", "d_model": 256, "n_heads": 4, "n_layers": 6, "max_seq_len": 2048}
SU = {"type": "su", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
LING = config("bailing_hybrid", qk_rope_head_dim=16, partial_rotary_factor=0.5, layer_group_size=4, rope_theta=6e6)
DEEPSEEK = {"dim": 256, "n_heads": 4, "n_layers": 6, "moe_inter_dim": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 64}
DEEPSEEK_YARN = Yarn(40, 4096, attention_factor=1, softmax_factor=(1 + 0.1 * math.log(40)) ** 2)
TALKER = config("qwen3_tts_talker", head_dim=128, rope_theta=1e6, rope_scaling={"mrope_section": [24, 20, 20]})
MAGNITUDE = 1 + 0.1 * math.log(4)


def adjacent(*args, **keywords):
    return Rope(*args, pairing="adjacent", **keywords)


def mistral_yarn(**factors):
    return Yarn(4, 4096, beta_fast=16, beta_slow=2, **factors)


def mpt(**attention):
    return MPT | {"attn_config": {"rope": True, **attention}}


def ropes(source):
    return [Rope(**vars(layer)) for layer in describe(source).layers]


READ = [
    *((config(name), Rope(64)) for name in ("baichuan", "mimo", "minicpm", "minicpmv", "xverse")),
    (config("molmo", rope_theta=1e6), Rope(64, 1e6)),
    (config("bailing_moe", rope_theta=6e5, rotary_dim=32), Rope(64, 6e5, rotary_dim=32)),
    (config("new", rope_theta=5e5, position_embedding_type="rope"), Rope(64, 5e5)),
    (config("deepseek_v2", use_mla=False, qk_rope_head_dim=0), Rope(64)),
    (config("deepseek_v2", use_mla=True, qk_rope_head_dim=16), adjacent(16)),
    (config("falcon_perception"), adjacent(64, rotary_dim=32)),
    (config("nomic_bert", rotary_scaling_factor=2), Rope(64, 1000, scaling=DynamicNTK(2, 2048))),
    (
        config("nomic_bert", rotary_scaling_factor=2, max_trained_positions=512),
        Rope(64, 1000, scaling=DynamicNTK(2, 512)),
    ),
    (config("phi3_v", rope_scaling=SU), Rope(64, scaling=LongRope([1] * 32, [2] * 32, 4096, factor=4))),
    (config("phi3small", rope_embedding_base=5e5, rope_position_scale=0.25), Rope(64, 5e5, scaling=Linear(4))),
    (config("qwen", use_dynamic_ntk=False, rotary_pct=0.5, rotary_emb_base=1e6), Rope(64, 1e6, rotary_dim=32)),
    (config("qwen3_asr_text", head_dim=128), Rope(128, 5e6, axes=Interleaved((24, 20, 20)))),
    ({"model_type": "qwen3_tts", "talker_config": TALKER}, Rope(128, 1e6, axes=Interleaved((24, 20, 20)))),
    ({"speculators_model_type": "eagle3", "transformer_layer_config": config(rope_theta=5e5)}, Rope(64, 5e5)),
    (config("acestep", patch_size=2, layer_types=["sliding_attention", "full_attention"] * 3), Rope(64, 1e6)),
    ({"_class_name": "WanModel", "dim": 1536, "num_heads": 12}, adjacent(128, axes=Axial((22, 21, 21)))),
    (DEEPSEEK, adjacent(64, scaling=DEEPSEEK_YARN)),
    (DEEPSEEK | {"max_seq_len": 4096}, adjacent(64)),
    (META | {"rope_theta": 1e6, "hidden_dim": 8, "use_hf_rope": True, "qk_norm_before_rope": True}, Rope(64, 1e6)),
    (META | {"rope_theta": 1e6, "use_hf_rope": False}, adjacent(64, 1e6)),
    (mpt(rope_theta=5e5), Rope(64, 5e5)),
    (mpt(rope_impl="hf", rope_hf_config={"type": "no_scaling", "factor": 1.0}), Rope(64)),
    (mpt(rope_impl="hf", rope_hf_config={"type": "dynamic", "factor": 2}), Rope(64, scaling=DynamicNTK(2, 2048))),
    (mpt(rope_impl="dail", rope_hf_config={"type": "linear", "factor": 2}), Rope(64)),
    (META | {"vocab_size": -1}, adjacent(64)),
    (META | {"rope_theta": 5e5, "use_scaled_rope": False}, adjacent(64, 5e5)),
    (MISTRAL, adjacent(64, 1e6)),
    (MISTRAL | {"sliding_window": 4096}, adjacent(64)),
    (MISTRAL | {"model_type": "transformer", "rope_theta": 1e8}, adjacent(64, 1e8)),
    (MISTRAL | {"yarn": MISTRAL_YARN}, adjacent(64, 1e6, scaling=mistral_yarn(attention_factor=MAGNITUDE))),
    (
        MISTRAL | {"yarn": MISTRAL_YARN | {"apply_scale": False}, "qk_rope_head_dim": 16, "rope_theta": 1e4},
        adjacent(16, scaling=mistral_yarn(attention_factor=1)),
    ),
    (
        MISTRAL | {"yarn": MISTRAL_YARN, "qk_rope_head_dim": 16, "rope_theta": 1e4},
        adjacent(16, scaling=mistral_yarn(attention_factor=1, softmax_factor=MAGNITUDE**2)),
    ),
]


@pytest.mark.parametrize(("source", "expected"), READ)
def test_a_family_gives_the_rope_of_its_own_code(source, expected):
    assert Rope.from_config(source) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (config("baichuan", hidden_size=5120), "ALiBi"),
        (config("xverse", max_position_embeddings=32768), "rope_theta is missing.*base="),
        (config("new", position_embedding_type="absolute"), "no RoPE"),
        (config("nomic_bert", rotary_scaling_factor=2, rope_scaling=YARN), "different scalings"),
        (config("mimo_v2", rope_theta=1e7), "hybrid_layer_pattern is missing"),
        (LING | {"use_mla_nope": True}, "use_mla_nope.*no RoPE"),
        (mpt(rope=False), "no RoPE unless attn_config.rope"),
        (mpt(rope_dail_config={"type": "xpos"}), "xPos"),
        (META | {"vocab_size": 128256}, "rope_theta is missing.*base="),
        (MISTRAL | {"yarn": MISTRAL_YARN | {"betta": 1}}, r"yarn\.betta"),
        (MISTRAL | {"nope": "rope,rope,nope"}, "nope is"),
        ({"dim": 256, "n_heads": 4, "inter_dim": 512, "qk_rope_head_dim": 16}, "model_type is missing"),
    ],
)
def test_what_the_config_cannot_settle_is_refused(source, message):
    with pytest.raises(ConfigError, match=message):
        Rope.from_config(source)


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        (META | {"rope_theta": 5e5, "use_scaled_rope": True}, {"scaling": Llama3(8, 8192)}, adjacent(64, 5e5)),
        (config("nomic_bert", rotary_emb_interleaved=True), {"pairing": "adjacent"}, Rope(64, 1000)),
        (config("chatglm", kv_channels=64, rope_ratio=16), {"base": 1e4}, adjacent(64, rotary_dim=32)),
        (config(head_dim=0), {"head_dim": 32}, Rope(32)),
    ],
)
def test_an_override_leads_past_the_key_that_it_replaces(source, overrides, expected):
    with pytest.raises(ConfigError):
        Rope.from_config(source)
    assert Rope.from_config(source, **overrides) == Rope(**expected.__getstate__() | overrides)


@pytest.mark.parametrize("model_type", ["new", "gte"])
def test_gtes_ntk_multiplies_the_base_and_slows_every_pair(model_type):
    rope = Rope.from_config(config(model_type, rope_theta=20000, rope_scaling={"type": "ntk", "factor": 8}))
    np.testing.assert_allclose(rope.frequencies(), 160000 ** -(np.arange(32) / 32) / 8 ** (2 / 64), rtol=1e-14)


def test_qwens_ntk_grows_in_steps_at_each_doubling_of_the_length():
    rope = Rope.from_config(config("qwen", seq_length=2048))
    assert pickle.loads(pickle.dumps(rope)) == rope
    for length, alpha in {1: 1, 2048: 1, 2049: 3, 4096: 3, 4097: 7, 8193: 15}.items():
        expected = (1e4 * alpha ** (64 / 62)) ** -(np.arange(32) / 32)
        np.testing.assert_allclose(rope.for_length(length).frequencies(), expected, rtol=1e-14)


@pytest.mark.parametrize(
    "mark", [{"architectures": ["BailingMoeV2_5ForCausalLM"]}, {"num_kv_heads_for_linear_attn": 4}]
)
def test_ling_2_rotates_in_linear_attention_and_ling_3_does_not(mark):
    linear, latent, none = Rope(64, 6e6, rotary_dim=32), adjacent(16, 6e6), Rope(16, rotary_dim=0)
    assert ropes(LING | mark) == [linear] * 3 + [latent] * 3
    assert ropes(LING | {"num_kv_heads_for_linear_attn": 0}) == [none] * 3 + [latent] + [none] * 2


@pytest.mark.parametrize("overrides", [{}, {"base": 5e6}])
def test_sensenova_has_three_axes_with_two_bases(overrides):
    text = config("qwen3", head_dim=128, rope_theta=5e6, rope_theta_hw=1e4)
    rope = Rope.from_config({"model_type": "neo_chat", "llm_config": text}, **overrides)
    assert (rope.pairing, rope.axes) == ("half_per_axis", Axial((32, 16, 16)))
    expected = [base ** -(i / pairs) for base, pairs in ((5e6, 32), (1e4, 16), (1e4, 16)) for i in range(pairs)]
    np.testing.assert_allclose(rope.frequencies(), expected, rtol=1e-14)


def test_deepseeks_own_file_keeps_its_yarn_under_other_overrides():
    assert Rope.from_config(DEEPSEEK, pairing="adjacent", base=1e4).scaling == DEEPSEEK_YARN


def test_layers_differ_as_the_models_code_says():
    llama4 = META | {"rope_theta": 5e5, "nope_layer_interval": 3}
    assert [rope.rotary_dim for rope in ropes(llama4)] == [None, None, 0] * 2
    mimo = config("mimo_v2", rope_theta=1e7, swa_rope_theta=1e4, hybrid_layer_pattern=[0, 1] * 3)
    assert ropes(mimo) == [Rope(64, 1e7), Rope(64)] * 3
    deepseek = config("deepseek_v41_text", qk_rope_head_dim=16, compress_ratios=[0, 2, 1] * 2, rope_scaling=YARN)
    compressed = adjacent(64, 160000, rotary_start=48, scaling=Yarn(4, 4096, attention_factor=1))
    assert ropes(deepseek) == [adjacent(64, rotary_start=48), compressed, compressed] * 2


def test_the_model_type_that_transformers_4_wrote_for_glm_4_5v_is_known():
    text = config("glm4v_moe_text", head_dim=128)
    assert ropes({"model_type": "glm4v_moe", "text_config": text | {"model_type": "Glm4vMoe_text"}}) == ropes(text)


PUBLISHED = {
    "ace-step-1.5": [Rope(128, 1e6)],
    "baichuan2-7b": [Rope(128)],
    "deepseek-v3.2-inference": [adjacent(64, scaling=DEEPSEEK_YARN)],
    "deepseek-v4.1-flash": [
        adjacent(512, rotary_start=448),
        adjacent(512, 160000, rotary_start=448, scaling=Yarn(16, 65536, attention_factor=1)),
    ],
    "deepseek-vl2-tiny": [Rope(128)],
    "falcon-perception": [adjacent(128, rotary_dim=64)],
    "gte-multilingual-base": [Rope(64, 160000, scaling=Linear(8 ** (2 / 64)))],
    "ling-2.0-bailing-moe": [Rope(128, 6e5, rotary_dim=64)],
    "ling-2.5-1t": [Rope(128, 6e6, rotary_dim=64), adjacent(64, 6e6)],
    "mimo-7b": [Rope(128, 640000)],
    "mimo-v2.5-pro": [Rope(192, 1e7, rotary_dim=64), Rope(192, rotary_dim=64)],
    "minicpm-v-2.6": [Rope(128, 1e6)],
    "mistral-large-3-params": [adjacent(64, scaling=Yarn(36, 8192, attention_factor=1))],
    "molmo-7b-d": [Rope(128, 1e6)],
    "nomic-bert-2048": [Rope(64, 1000)],
    "phi-3-small": [Rope(128, 1e6)],
    "qwen1-7b-chat": [Rope(128, scaling=SteppedNTK(512))],
    "qwen3-asr": [Rope(128, 1e6, axes=Interleaved((24, 20, 20)))],
    "qwen3-0.6b-executorch": [Rope(128, 1e6)],
    "qwen3-tts-1.7b": [Rope(128, 1e6, axes=Interleaved((24, 20, 20)))],
    "wan2.1-t2v-original": [adjacent(128, axes=Axial((22, 21, 21)))],
    "xverse-7b": [Rope(128)],
}
"""Each file's different layers, in order."""


@published
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_the_rope_of_its_own_code(name):
    assert list(dict.fromkeys(ropes(Path(FOLDER, f"{name}.json")))) == PUBLISHED[name]


@published
@pytest.mark.parametrize(
    ("name", "head_dim", "length", "factor"), [("minicpm4", 128, 32768, 1), ("phi-3-vision", 96, 4096, 32)]
)
def test_a_published_config_keeps_its_longrope(name, head_dim, length, factor):
    path = Path(FOLDER, f"{name}.json")
    stated = json.loads(path.read_bytes())["rope_scaling"]
    scaling = LongRope(stated["short_factor"], stated["long_factor"], length, factor=factor)
    assert Rope.from_config(path) == Rope(head_dim, scaling=scaling)


@published
def test_metas_published_params_ask_for_the_scaling():
    path = Path(FOLDER, "llama-3.2-1b-params.json")
    with pytest.raises(ConfigError, match=r"use_scaled_rope.*scaling=Llama3\(32, 8192\) for Llama 3.2 1B"):
        Rope.from_config(path)
    assert Rope.from_config(path, scaling=Llama3(32, 8192)) == adjacent(64, 5e5, scaling=Llama3(32, 8192))


@published
@pytest.mark.parametrize(
    ("name", "where", "expected"),
    [
        ("minimax-m3", {"part": "vision"}, {"head_dim": 80, "rotary_dim": 78, "axes": Axial((13, 13, 13))}),
        ("kimi-k2.6-nvfp4", {"part": "vision"}, {"head_dim": 72, "pairing": "adjacent", "axes": Interleaved((18, 18))}),
        ("sensenova-u1.5", {}, {"base": 5e6, "pairing": "half_per_axis", "axes": Axial((32, 16, 16))}),
        ("deepseek-v3.2-inference", {"part": "indexer"}, {"head_dim": 128, "rotary_dim": 64, "pairing": "half"}),
        ("glm-5.2-nvfp4", {"part": "indexer"}, {"head_dim": 128, "rotary_dim": 64, "pairing": "adjacent", "base": 8e6}),
        ("deepseek-v4-pro", {"layer": 61}, {"base": 1e4, "rotary_start": 448, "scaling": None}),
    ],
)
def test_a_part_of_a_published_config(name, where, expected):
    rope = Rope.from_config(Path(FOLDER, f"{name}.json"), **where)
    assert {key: getattr(rope, key) for key in expected} == expected
