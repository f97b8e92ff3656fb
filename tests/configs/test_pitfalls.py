"""Misreadings from other projects' bug reports. The expected numbers are from mpmath."""

import numpy as np
import pytest

from ropekit import ConfigError, Rope
from tests.configs.samples import LLAMA3, YARN, config, spellings

FULL, SLIDING = "full_attention", "sliding_attention"
LATENT = ["deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "minicpm3", "glm4_moe_lite", "glm_moe_dsa"]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def everywhere(model_type, parameters, base, **keys):
    """The `Rope` of each spelling, at a config's top and nested."""
    flat = [config(model_type, **keys, **spelling) for spelling in spellings(parameters, base)]
    return [*flat, *({"model_type": "wrapper", "text_config": text} for text in flat)]


@pytest.mark.parametrize(
    ("model_type", "older"),
    [
        ("llama", "rope_theta"),
        ("mixtral", "rope_theta"),
        ("gpt_neox_japanese", "rotary_emb_base"),
        ("olmo3", "rope_theta"),
    ],
)
@pytest.mark.parametrize("by_type", [False, True])
def test_neither_an_older_key_nor_a_default_overwrites_the_base_in_rope_parameters(model_type, older, by_type):
    parameters = {"rope_type": "default", "rope_theta": 500000}
    parameters = {FULL: parameters, SLIDING: parameters} if by_type else parameters
    for keys in ({older: 10000}, {}):
        rope = Rope.from_config(config(model_type, head_dim=4, rope_parameters=parameters, **keys))
        close(rope.frequencies(), [1, 1.414214e-3])


def test_a_base_outside_does_not_overwrite_the_text_models():
    rope = Rope.from_config({"rope_theta": 10000, "text_config": config(head_dim=4, rope_theta=500000)})
    close(rope.frequencies(), [1, 1.414214e-3])


@pytest.mark.parametrize("model_type", ["llama", "exaone", "apertus", "llama4_text", "mllama_text_model"])
def test_llama3_scaling_is_never_dropped(model_type):
    for source in everywhere(model_type, LLAMA3, 500000, head_dim=128):
        close(Rope.from_config(source, layer=0).frequencies()[[28, 32, 63]], [3.211446e-3, 5.248462e-4, 3.068926e-7])


@pytest.mark.parametrize(("truncate", "expected"), [(False, 1.293187e-4), (True, 2.279478e-4), (None, 2.279478e-4)])
def test_yarn_rounds_its_ramp_only_if_the_config_lets_it(truncate, expected):
    yarn = {**YARN, "factor": 32, "truncate": truncate}
    by_type = config("gpt_oss", rope_parameters={FULL: yarn, SLIDING: yarn})
    for source in (*everywhere("gpt_oss", yarn, 150000), by_type):
        rope = Rope.from_config(source)
        close([rope.frequencies()[17], rope.attention_factor], [expected, 1.346574])


@pytest.mark.parametrize("model_type", LATENT)
def test_latent_attention_moves_yarns_magnitude_to_the_softmax(model_type):
    yarn = {**YARN, "factor": 40, "mscale": 1, "mscale_all_dim": 1}
    for source in everywhere(model_type, yarn, 10000):
        rope = Rope.from_config(source)
        close([rope.attention_factor, rope.softmax_factor], [1, 1.873854])


def test_other_attention_leaves_the_softmax_alone():
    rope = Rope.from_config(config("ministral3", rope_scaling={**YARN, "mscale": 1, "mscale_all_dim": 1}))
    assert (rope.attention_factor, rope.softmax_factor) == (1, 1)


def test_a_latent_layer_without_rope_keeps_the_softmax_factor():
    source = config("deepseek_v3", rope_scaling={**YARN, "factor": 40, "mscale": 1, "mscale_all_dim": 1})
    source["no_rope_layer_interval"] = 4
    rope = Rope.from_config(source, layer=3)
    assert rope.rotary_dim == 0
    close(rope.softmax_factor, 1.873854)


@pytest.mark.parametrize("model_type", ["gemma3_text", "gemma3n_text", "t5gemma2_text", "olmo3"])
def test_a_scaling_for_full_attention_does_not_reach_the_sliding_layers(model_type):
    keys = {"head_dim": 4, "rope_local_base_freq": 1e4, "layer_types": [SLIDING] * 5 + [FULL]}
    for source in everywhere(model_type, {"rope_type": "linear", "factor": 8}, 1e6, **keys):
        for layer in range(5):
            close(Rope.from_config(source, layer=layer).frequencies(), [1, 0.001 if model_type == "olmo3" else 0.01])
        close(Rope.from_config(source, layer=5).frequencies(), [0.125, 1.25e-4])
        with pytest.raises(ConfigError, match="layer="):
            Rope.from_config(source)


@pytest.mark.parametrize(
    ("model_type", "key", "layer"), [("deepseek_v4", "compress_rope_theta", 2), ("mimo_v2_flash", "swa_rope_theta", 1)]
)
def test_a_kinds_own_base_is_not_overwritten_by_the_whole_models(model_type, key, layer):
    for source in everywhere(model_type, {"rope_type": "default"}, 777, head_dim=192, **{key: 333}):
        assert Rope.from_config(source, layer=layer).base == 333


@pytest.mark.parametrize(
    ("rope_type", "expected"),
    [
        ("default", [-1.413353, 1.879118, -2.828857, 4.058191, 5, 6, 7, 8]),
        ("proportional", [-1.695593, 0.137552, 3, 4, -4.808842, 6.323059, 7, 8]),
    ],
)
def test_a_fraction_means_partial_or_proportional_as_the_type_says(rope_type, expected):
    inside = everywhere("phi", {"rope_type": rope_type, "partial_rotary_factor": 0.5}, 10000, head_dim=8)
    outside = everywhere("phi", {"rope_type": rope_type}, 10000, head_dim=8, partial_rotary_factor=0.5)
    for source in (*inside, *outside):
        turned = Rope.from_config(source)(np.arange(1.0, 9.0)[None], layout="sd", offset=3)
        np.testing.assert_allclose(turned[0], expected, atol=1e-6)


BLOCKED = [1, 0.215443, 0.928318, 0.2, 0.646330, 0.139248]
DEALT = [1, 4.308869, 13.924767, 0.01, 0.043089, 0.139248]


@pytest.mark.parametrize(
    ("model_type", "keys", "angles"),
    [
        ("qwen2_vl", {"rope_type": "mrope"}, BLOCKED),
        ("qwen2_5_vl_text", {}, BLOCKED),
        ("qwen2_vl", {"mrope_interleaved": True}, DEALT),
        ("qwen3_vl_text", {"mrope_interleaved": True}, DEALT),
        ("qwen3_vl_text", {}, DEALT),
        ("qwen3_omni_moe_text", {"interleaved": True}, DEALT),
    ],
)
def test_blocked_and_interleaved_sections_are_told_apart(model_type, keys, angles):
    parameters = {"rope_type": "default", "mrope_section": [2, 2, 2], **keys}
    for source in everywhere(model_type, parameters, 10000, head_dim=12):
        cos, sin = Rope.from_config(source).cos_sin(coords=np.array([1, 20, 300]))
        np.testing.assert_allclose([cos, sin], [np.cos(angles), np.sin(angles)], atol=2e-6)


@pytest.mark.parametrize(
    ("model_type", "name"), [("phi3", "longrope"), ("phi3", "su"), ("phi3", "yarn"), ("llama", "su")]
)
def test_longrope_switches_its_factors_only_when_asked(model_type, name):
    parameters = {"rope_type": name, "short_factor": [1, 2], "long_factor": [4, 8]}
    lengths = {"original_max_position_embeddings": 4096, "max_position_embeddings": 131072}
    for source in everywhere(model_type, parameters, 10000, head_dim=4, **lengths):
        rope = Rope.from_config(source)
        for length, expected in ((4096, [1, 0.005]), (4097, [0.25, 0.00125])):
            close(rope.for_length(length).frequencies(), expected)
            close(rope.for_length(length).attention_factor, 1.190238)
        with pytest.raises(ValueError, match="for_length"):
            rope.frequencies()


def test_dynamic_ntk_forgets_earlier_lengths():
    dynamic = {"rope_type": "dynamic", "factor": 2}
    for source in everywhere("llama", dynamic, 10000, head_dim=4, max_position_embeddings=2048):
        rope = Rope.from_config(source)
        close([rope.for_length(n).frequencies()[1] for n in (8192, 4096, 100)], [1.428571e-3, 3.333333e-3, 0.01])
