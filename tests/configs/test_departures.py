"""Where transformers departs from a config, ropekit follows the config.

Each case has the config as written, and another spelling of it that transformers reads as it is meant.
"""

import math

import pytest

from ropekit.configs import describe
from tests.configs import peer, sweep

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
PLAIN = {"rope_type": "default"}
SHORT, LONG = [1 + i / 64 for i in range(64)], [2 + i / 8 for i in range(64)]
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 256, "short_mscale": 1.1, "long_mscale": 1.3}


def by_type(full, sliding):
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


DEPARTURES = {
    "PhiMoE keeps its short factors": (
        "phimoe",
        {"rope_scaling": {**LONGROPE, "short_factor": SHORT, "long_factor": LONG}},
        {"rope_scaling": {**LONGROPE, "short_factor": LONG, "long_factor": LONG}},
    ),
    "truncate is ignored by layer type": (
        "gemma3_text",
        {"layer_types": ["full_attention"] * sweep.LAYERS, **by_type({**YARN, "truncate": False}, PLAIN)},
        {"model_type": "gemma2", "rope_parameters": {**YARN, "truncate": False, "rope_theta": 1e6}},
    ),
    "OLMo 3's rope_theta misses the sliding layers": (
        "olmo3",
        {"rope_theta": 77777.0},
        by_type({**PLAIN, "rope_theta": 77777.0}, {**PLAIN, "rope_theta": 77777.0}),
    ),
    "a scaling named by type is dropped where layers differ": (
        "gemma3_text",
        {"rope_scaling": {"type": "linear", "factor": 8.0}},
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "MiMo's older keys are unread": (
        "mimo_v2_flash",
        {"rope_theta": 77777.0, "swa_rope_theta": 3333.0, "hybrid_layer_pattern": [0, 1] * 6 + [0]},
        {
            "layer_types": ["full_attention", "sliding_attention"] * 6 + ["full_attention"],
            **by_type({**PLAIN, "rope_theta": 77777.0}, {**PLAIN, "rope_theta": 3333.0}),
        },
    ),
    "DBRX's base in attn_config is unread": (
        "dbrx",
        {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0}},
        {"rope_theta": 5e5},
    ),
    "Cohere's MoE drops rope_scaling": ("cohere2_moe", {"rope_scaling": YARN}, {"rope_parameters": YARN}),
    "Bamba overwrites partial_rotary_factor": (
        "bamba",
        {"partial_rotary_factor": 0.75},
        {"rope_parameters": {**PLAIN, "partial_rotary_factor": 0.75}},
    ),
    "MiniMax M3 ignores rotary_dim": (
        "minimax_m3_vl_text",
        {"rotary_dim": 32, "partial_rotary_factor": None},
        {"partial_rotary_factor": 0.25},
    ),
    "most families ignore a fraction": (
        "llama",
        {"partial_rotary_factor": 0.5},
        {"model_type": "phi", "partial_rotary_factor": 0.5},
    ),
    "rope_scaling drops the base in rope_parameters": (
        "llama",
        {"rope_parameters": {**PLAIN, "rope_theta": 5e5}, "rope_scaling": YARN},
        {"rope_parameters": {**YARN, "rope_theta": 5e5}},
    ),
    "attn_factor is ignored": (
        "qwen3",
        {"rope_scaling": {**YARN, "attn_factor": 0.5}},
        {"rope_scaling": {**YARN, "attention_factor": 0.5 * (1 + 0.1 * math.log(8))}},
    ),
    "mscale alone is ignored": (
        "deepseek_v3",
        {"rope_scaling": {**YARN, "mscale": 0.5}},
        {"rope_scaling": {**YARN, "attention_factor": 1 + 0.05 * math.log(8)}},
    ),
}


@pytest.mark.parametrize("name", DEPARTURES)
def test_the_config_is_followed_where_transformers_departs(name):
    model_type, written, meant = DEPARTURES[name]
    description = describe(sweep.minimal(model_type) | written)
    peer.check(description, peer.config_of(sweep.minimal(model_type) | meant))
    with pytest.raises(AssertionError, match="differs"):
        peer.check(description, peer.config_of(sweep.minimal(model_type) | written))


def test_a_flat_glm_config_keeps_its_fraction_and_sections():
    written = sweep.minimal("glm4v_text") | {"rope_scaling": {"type": "default", "mrope_section": [12, 10, 10]}}
    flat = written | {"model_type": "glm4v"}
    peer.check(describe(flat), peer.config_of(written))
    assert not {"partial_rotary_factor", "mrope_section"} & set(peer.config_of(flat).text_config.rope_parameters)
