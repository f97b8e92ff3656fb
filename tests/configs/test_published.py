"""Published configs, from the folder that ROPEKIT_TEST_CONFIGS names, against transformers' models."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from ropekit import ConfigError, Rope
from ropekit.configs import describe
from ropekit.scaling import DynamicNTK, LongRope
from tests.configs import peer

FOLDER = os.environ.get("ROPEKIT_TEST_CONFIGS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="ROPEKIT_TEST_CONFIGS names no folder of published configs")

NAMES = sorted(path.stem for path in Path(FOLDER).glob("*.json")) if FOLDER else ["none"]
WITHOUT_ROPE = ["bert-base-uncased", "bloom-7b1", "gpt2", "nemotron-3-nano"]


def path_of(name):
    return Path(FOLDER) / f"{name}.json"


def contents(name):
    return json.loads(path_of(name).read_bytes())


def as_llama(file):
    return {key: value for key, value in file.items() if value is not None and key != "block_configs"} | {
        "model_type": "llama"
    }


def as_glm(file):
    sizes = {"num_hidden_layers": file["num_layers"], "head_dim": file["kv_channels"]}
    return {"model_type": "glm", "rope_theta": 10000 * file.get("rope_ratio", 1), **sizes}


def with_attention_factor(file):
    scaling = dict(file["rope_scaling"])
    # attn_factor multiplies YaRN's own factor, and this model's is its inverse.
    return file | {"rope_scaling": {**scaling, "attention_factor": 1.0}}


STAND_INS = {
    # transformers lacks these families. Their own code has the rotation of the family named here.
    "glm-4-9b-chatglm": as_glm,
    "internlm2.5-7b": as_llama,
    "kimi-k2": lambda file: file | {"model_type": "deepseek_v3"},
    "nemotron-super-49b": as_llama,
    # transformers misreads these.
    "deepseek-r1-0528-qwen3-8b": with_attention_factor,
    "glm-4.1v-9b": lambda file: file | {"model_type": "glm4v_text"},
    # The same head size with fewer heads, since Falcon's projections are computed in full.
    "falcon-40b": lambda file: file | {"hidden_size": 512, "num_attention_heads": 8, "n_head": 8},
}


def peer_config(name):
    config = peer.config_of(STAND_INS.get(name, dict)(contents(name)))
    return config.get_text_config()


def test_the_folder_holds_the_configs():
    assert {*WITHOUT_ROPE, *STAND_INS} <= set(NAMES)


@pytest.mark.parametrize("name", WITHOUT_ROPE)
def test_a_model_without_rope_is_refused(name):
    with pytest.raises(ConfigError, match=rf"{name}\.json: .*no RoPE"):
        Rope.from_config(path_of(name))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in (*WITHOUT_ROPE, "nemotron-super-49b")])
def test_every_layer_rotates_as_the_model_does(name):
    description = describe(path_of(name))
    peer.check(description, peer_config(name))
    for i in (0, len(description.layers) - 1):
        assert Rope.from_config(path_of(name), layer=i) == Rope(**vars(description.layers[i]))


def test_layers_whose_attention_was_pruned_have_no_rope():
    description = describe(path_of("nemotron-super-49b"))
    blocks = [block["attention"] for block in contents("nemotron-super-49b")["block_configs"]]
    assert [layer.rotary_dim == 0 for layer in description.layers] == [block["no_op"] for block in blocks]
    (kept,) = {layer for layer in description.layers if layer.rotary_dim != 0}
    peer.check(replace(description, layers=(kept,) * len(blocks)), peer_config("nemotron-super-49b"))


@pytest.mark.parametrize("name", ["phi-3-medium-128k-su", "phi-3-mini-128k", "phi-4-mini"])
def test_long_sequences_take_the_long_factors(name):
    peer.check(describe(path_of(name)), peer_config(name), stretch=3)


def test_the_lengths_at_which_scalings_switch():
    assert Rope.from_config(path_of("internlm2.5-7b")).scaling == DynamicNTK(2, 32768)
    for name in ("phi-3.5-moe", "minicpm3-4b"):
        stated, scaling = contents(name)["rope_scaling"], Rope.from_config(path_of(name)).scaling
        assert isinstance(scaling, LongRope)
        assert list(scaling.long) == stated["long_factor"]
        assert scaling.trained_length == stated["original_max_position_embeddings"]
        assert scaling.for_length(10**6).attention_factor == stated.get("long_mscale", 1.0)
