"""What a description holds beside its layers: indexers, layers for multi-token prediction, and the scale of queries."""

import math

import numpy as np
import pytest

from ropekit import ConfigError, Rope
from ropekit.configs import describe
from ropekit.configs.tables.text import FAMILIES
from ropekit.scaling import Frequencies, Yarn
from tests.configs import peer, sweep
from tests.configs.samples import YARN, config
from tests.sweeps import sampled

FULL, SLIDING = "full_attention", "sliding_attention"
INDEXED = [name for name in sweep.families() if FAMILIES[name].indexer]
QWEN_INDEXER = sweep.NEEDS["qwen4_exp_text"]
V4 = config("deepseek_v4", qk_rope_head_dim=16, rope_scaling=YARN, num_nextn_predict_layers=1)


@pytest.mark.parametrize("model_type", sampled(INDEXED, 4, always=("deepseek_v32", "glm_moe_dsa")))
def test_an_indexer_rotates_as_its_own_code_does(model_type):
    written = sweep.minimal(model_type, layers=5) | (QWEN_INDEXER if model_type.startswith("qwen4") else {})
    where = peer.COORDS if FAMILIES[model_type].defaults.get("mrope_section") else peer.POSITIONS
    observed = peer.observe(peer.config_of(written), where, indexers=True)
    learned = {"scaling": Frequencies(observed[0].inv_freqs[0])} if model_type == "mistral_large4_text" else {}
    assert observed
    for seen in observed:
        rope = Rope.from_config(written, part="indexer", layer=seen.layer, **learned)
        assert rope.head_dim == seen.plain[0].shape[-1]
        assert peer.score_error(rope, seen, where) < peer.TOLERANCE, f"layer {seen.layer} differs: {rope}"


def test_an_indexer_has_its_layers_yarn_and_no_softmax():
    source = config("deepseek_v32", qk_rope_head_dim=16, rope_scaling=YARN | {"mscale": 1, "mscale_all_dim": 1})
    assert Rope.from_config(source).softmax_factor > 1
    expected = Rope(128, rotary_dim=16, scaling=Yarn(4, 4096, attention_factor=1))
    assert Rope.from_config(source, part="indexer") == expected


def test_a_layer_without_an_indexer_gives_the_identity():
    source = V4 | {"compress_ratios": [0, 128, 4] * 2}
    ropes = [Rope.from_config(source, part="indexer", layer=i) for i in range(3)]
    assert ropes == [Rope(128, rotary_dim=0)] * 2 + [Rope.from_config(source, part="indexer")]
    assert (ropes[2].rotary_start, ropes[2].base) == (112, 160000)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (config(), "no indexer in 'llama'"),
        (config("deepseek_v32", index_head_dim=32), "index_head_dim is 32, but 64 features"),
        ({"_class_name": "FluxTransformer2DModel"}, "no text layers"),
    ],
)
def test_an_indexer_that_is_not_known_is_refused(source, message):
    with pytest.raises(ConfigError, match=message):
        Rope.from_config(source, part="indexer")


@pytest.mark.parametrize(
    ("source", "part", "like"),
    [
        (config("deepseek_v3", num_nextn_predict_layers=1), None, 0),
        (config("glm_moe_dsa", num_nextn_predict_layers=1), "indexer", 0),
        (V4 | {"compress_ratios": [4, 0, 128, 4, 128, 4, 0]}, None, 1),
        (config("qwen3_next", mtp_num_hidden_layers=1), None, 3),
        (config("gemma3_text", num_mtp_layers=1, mtp_layer_types=[FULL]), None, 5),
        (config("gemma3_text", num_mtp_layers=1, layer_types=[FULL] + [SLIDING] * 5 + [FULL]), None, 0),
    ],
)
def test_a_layer_for_multi_token_prediction_follows_the_last_layer(source, part, like):
    assert Rope.from_config(source, part=part, layer=6) == Rope.from_config(source, part=part, layer=like)
    assert Rope.from_config(source, part=part, layer=6, base=777).base == 777
    with pytest.raises(ValueError, match="from 0 to 6"):
        Rope.from_config(source, part=part, layer=7)


@pytest.mark.parametrize("source", [V4 | {"compress_ratios": [4] * 6}, config("gemma3_text", num_mtp_layers=1)])
def test_a_layer_for_multi_token_prediction_is_not_guessed_where_kinds_of_layer_differ(source):
    with pytest.raises(ValueError, match="from 0 to 5"):
        Rope.from_config(source, layer=6)


def scales(source, positions):
    formula = describe(source).query_scale.partition(" at position p")[0]
    return [eval(formula, {"ln": math.log, "floor": math.floor, "p": int(p)}) for p in positions]


MISTRAL = {"rope_parameters": YARN | {"original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.25}}
IN_ORDER = np.arange(6)


@pytest.mark.parametrize(
    ("model_type", "keys", "where", "layer"),
    [
        ("ministral3", MISTRAL, peer.POSITIONS, 0),
        ("mistral4", MISTRAL, peer.POSITIONS, 0),
        ("beam", {}, peer.POSITIONS, 3),
        ("llama4_text", {"floor_scale": 2, "attn_scale": 0.25}, IN_ORDER, 3),
    ],
)
def test_the_formula_for_the_scale_of_queries_is_that_of_the_models_code(model_type, keys, where, layer):
    written = sweep.minimal(model_type, layers=4) | keys
    scaled = peer.observe(peer.config_of(written), where)[layer].plain[0]
    # Llama 4 counts its tokens, whatever their positions.
    off = {"attn_temperature_tuning": False} if model_type == "llama4_text" else {}
    at_0 = peer.observe(peer.config_of(written | off), 0 * where)[layer].plain[0]
    expected = np.divide(scales(written, where), 1 if off else scales(written, [0]))
    assert expected[-1] > 1.05
    np.testing.assert_allclose(np.linalg.norm(scaled, axis=1) / np.linalg.norm(at_0, axis=1), expected, rtol=1e-5)


def test_the_scale_of_queries_in_files_that_transformers_does_not_read():
    assert scales(config("qwen", seq_length=8), [0, 7, 63]) == pytest.approx([1, 1, 2])
    block = {"beta": 0.5, "original_max_position_embeddings": 8}
    params = {"dim": 256, "n_heads": 4, "hidden_dim": 8, "llama_4_scaling": block}
    assert scales(params, [7, 8]) == pytest.approx([1, 1 + math.log(2) / 2])
    assert "use_logn_attn is True" in describe(config(use_logn_attn=True)).query_scale


@pytest.mark.parametrize(
    "source",
    [config(), config("qwen", seq_length=8, use_logn_attn=False), config("llama4_text", attn_temperature_tuning=False)],
)
def test_a_model_that_does_not_scale_its_queries_has_no_formula(source):
    assert describe(source).query_scale is None
