"""Overrides, and the refusals that ask for them: following an error's advice leads to the model's own `Rope`."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import conversion_mapping
from transformers.core_model_loading import PermuteForRope
from transformers.models.mistral_large4.modeling_mistral_large4 import MistralLarge4TextRotaryEmbedding

from ropekit import ConfigError, Rope
from ropekit.axes import Axial, Sections
from ropekit.configs import describe
from ropekit.scaling import DynamicNTK, Frequencies, Linear, Yarn
from tests.configs import peer, sweep
from tests.configs.samples import YARN, config

NANOCHAT = {"model_type": "nanochat", "head_dim": 16}
GEMMA4 = config("gemma4_text", global_head_dim=16, layer_types=["full_attention"] * 6)
DINOV3 = {"model_type": "dinov3_vit", "head_dim": 16}
PIXTRAL = {"model_type": "pixtral", "head_dim": 16}
SENSENOVA = config("qwen3", head_dim=16, rope_theta=5e6, rope_theta_hw=1e4)
COSMOS = {"_class_name": "CosmosTransformer3DModel"}
UNKNOWN = {"model_type": "mystery", "hidden_size": 256, "num_attention_heads": 4, "rope_theta": 1e4}


def family_of(source):
    return source.get("model_type") or source["_class_name"]


@pytest.mark.parametrize("source", [NANOCHAT, GEMMA4, DINOV3, PIXTRAL, SENSENOVA, COSMOS], ids=family_of)
def test_a_scaling_applies_on_top_of_a_familys_own_frequencies(source):
    own = Rope.from_config(source)
    np.testing.assert_allclose(Rope.from_config(source, scaling=Linear(2)).frequencies(), own.frequencies() / 2, 1e-14)
    assert Rope.from_config(source, scaling=None) == own
    given = Frequencies(tuple(own.frequencies() / 3))
    assert Rope.from_config(source, scaling=given) == replace(own, scaling=given)
    with pytest.raises(ConfigError, match="cannot be combined with DynamicNTK"):
        Rope.from_config(source, scaling=DynamicNTK(2, 512))


@pytest.mark.parametrize(("source", "base", "signs"), [(NANOCHAT, 1e4, -1), (GEMMA4, 1e6, [1, 1, 0, 0, 0, 0, 0, 0])])
def test_yarn_keeps_a_familys_direction_and_its_still_pairs(source, base, signs):
    rope, plain = Rope.from_config(source, scaling=Yarn(4, 512)), Rope(16, base, scaling=Yarn(4, 512))
    np.testing.assert_allclose(rope.frequencies(), plain.frequencies() * signs, rtol=1e-14)
    assert rope.attention_factor == plain.attention_factor


def test_yarn_is_refused_where_it_could_go_by_either_of_two_frequencies():
    with pytest.raises(ConfigError, match="cannot be combined with Yarn"):
        Rope.from_config(DINOV3, scaling=Yarn(4, 512))


def test_other_axes_keep_the_own_frequencies_that_do_not_depend_on_them():
    axes = Axial((2, 6))
    expected = math.tau * Rope(16, 100, axes=axes).frequencies()
    np.testing.assert_allclose(Rope.from_config(DINOV3, axes=axes).frequencies(), expected, rtol=1e-14)
    for source in (NANOCHAT, GEMMA4):
        assert Rope.from_config(source, axes=Sections((4, 4))).scaling == Rope.from_config(source).scaling


@pytest.mark.parametrize("source", [NANOCHAT, GEMMA4, PIXTRAL, SENSENOVA], ids=family_of)
def test_other_axes_are_refused_where_a_familys_own_frequencies_would_not_fit(source):
    with pytest.raises(ConfigError, match=r"frequencies of its own.*scaling=Frequencies"):
        Rope.from_config(source, axes=Axial((2, 6)))
    given = {"axes": Axial((2, 6)), "scaling": Frequencies((1.0,) * 8)}
    assert Rope.from_config(source, **given) == replace(Rope.from_config(source), **given)


def test_the_advice_for_learned_frequencies_gives_the_models_tables():
    written = sweep.minimal("mistral_large4_text")
    e = MistralLarge4TextRotaryEmbedding(peer.config_of(written))
    e.alpha.data = torch.linspace(-1, 1, len(e.alpha))
    with pytest.raises(ConfigError, match=r"learned.*e\.alpha\.exp"):
        Rope.from_config(written, layer=0, scaling=Linear(2))
    scaling = Frequencies((e.inv_freq * e.alpha.exp()).tolist(), attention_factor=e.attention_scaling)
    ours = Rope.from_config(written, layer=0, scaling=scaling).cos_sin(np.arange(8))
    for table, theirs in zip(ours, e(torch.zeros(1), torch.arange(8)[None]), strict=True):
        np.testing.assert_allclose(table, theirs[0, :, : len(e.alpha)].detach(), atol=1e-6)
    peer.check(describe(written, {"scaling": Frequencies(e.inv_freq.tolist())}), peer.config_of(written))
    with pytest.raises(ConfigError, match=r"mscale_all_dim.*by hand"):
        Rope.from_config(written | {"rope_parameters": YARN | {"mscale_all_dim": 1}}, scaling=scaling)


def test_two_scalings_that_disagree_are_settled_by_the_callers():
    source = config(rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 5e5}, rope_scaling=YARN)
    with pytest.raises(ConfigError, match="programs differ"):
        Rope.from_config(source, base=5e5)
    assert Rope.from_config(source, scaling=Linear(3)) == Rope(64, 5e5, scaling=Linear(3))


def test_an_unknown_family_is_told_what_ropekit_cannot_know():
    with pytest.raises(ConfigError, match="cannot know how its features pair, nor whether its code has a scaling"):
        Rope.from_config(UNKNOWN)


def test_a_litgpt_config_has_the_head_that_it_states():
    litgpt = {"n_embd": 1024, "n_head": 16, "head_size": 128, "n_layer": 28, "block_size": 4096, "rope_base": 1000000}
    litgpt |= {"rotary_percentage": 1.0, "rope_condense_ratio": 1, "rope_adjustments": None}
    assert Rope.from_config(litgpt, pairing="half") == Rope.from_config(litgpt, pairing="half", base=1e6)
    assert Rope.from_config(litgpt, pairing="half") == Rope(128, 1e6)


@pytest.mark.parametrize(
    ("keys", "override"),
    [
        *(({key: 32}, {"head_dim": 32}) for key in ("d_kv", "qk_dim", "size_per_head", "head_width")),
        ({"num_heads": 8}, {"head_dim": 32}),
        ({"attention": {"head_dim": 32}}, {"head_dim": 32}),
        *(({key: 4}, {"scaling": Linear(4)}) for key in ("scaling_factor", "compress_pos_emb", "beta_fast")),
        ({"original_max_position_embeddings": 512}, {"scaling": Yarn(4, 512)}),
        ({"original_seq_len": 512}, {"scaling": Yarn(4, 512)}),
        ({"axes_dims": [32, 32]}, {"axes": Axial((16, 16))}),
        *(({key: 4}, None) for key in ("sliding_window_pattern", "full_attention_interval", "layer_group_size")),
        ({"global_head_dim": 128}, None),
        ({"max_position_embeddings_hw": 100}, None),
        ({"position_embedding_type": "alibi"}, None),
        ({"linear_attn_config": {"full_attn_layers": [1]}}, None),
        ({"layer_types": ["sliding_attention", "full_attention"]}, None),
        ({"no_rope_layers": []}, None),
    ],
    ids=str,
)
def test_an_unknown_familys_key_that_may_bear_on_the_rotation_is_excused_by_its_own_override_alone(keys, override):
    others = {"pairing": "half", "base": 1e4, "rotary_dim": None, "head_dim": 64, "scaling": None, "axes": None}
    others = {name: value for name, value in others.items() if name not in (override or ())}
    way_out = f".* {next(iter(override))}=$" if override else ""
    with pytest.raises(ConfigError, match=next(iter(keys)) + way_out):
        Rope.from_config(UNKNOWN | keys, **others)
    if override:
        assert Rope.from_config(UNKNOWN | keys, pairing="half", **override) == Rope(**{"head_dim": 64} | override)


def test_an_unknown_familys_other_keys_change_nothing():
    keys = {"v_head_dim": 32, "num_key_value_heads": 2, "num_heads": 4, "sliding_window": 128, "attention_dropout": 0.1}
    keys |= {"position_embedding_type": "rope", "max_window_layers": 4, "routed_scaling_factor": 2.5}
    assert Rope.from_config(UNKNOWN | keys, pairing="half") == Rope(64)


def test_unknown_latent_attention_whose_code_holds_the_base_must_be_given_its_scaling_too():
    source = {"dim": 256, "n_heads": 4, "qk_rope_head_dim": 16}
    with pytest.raises(ConfigError, match="Pass base= and scaling="):
        Rope.from_config(source, pairing="adjacent", base=1e4)
    assert Rope.from_config(source, pairing="half", base=1e4, scaling=None) == Rope(16)


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ({"model_type": "mystery", "backbone": {"lm": config(rope_theta=5e5)}}, r"backbone\.lm"),
        ({"model_type": "mystery", "audio_config": config(rope_theta=5e5)}, "audio_config"),
        ({"model_type": "t5", "encoder": config(rope_theta=5e5)}, "encoder"),
        ({"text_config": {"model_type": "bert"}, "audio_config": config(rope_theta=5e5)}, "audio_config"),
    ],
)
@pytest.mark.parametrize("part", [None, "vision"])
def test_a_refusal_names_each_nested_part_with_rope_keys(source, path, part):
    with pytest.raises(ConfigError, match=f"There are RoPE keys in {path}: pass"):
        Rope.from_config(source, part=part)


@pytest.mark.parametrize("model_type", ["bert", "clip_vision_model"])
@pytest.mark.parametrize("keys", [{"position_embedding_type": "rotary"}, {"rope_theta": 100}, {"auto_map": {"a": "b"}}])
def test_a_model_that_may_bring_its_own_code_is_not_told_flatly_that_it_has_no_rope(model_type, keys):
    with pytest.raises(ConfigError, match=r"has no RoPE$"):
        Rope.from_config({"model_type": model_type})
    with pytest.raises(ConfigError, match=f"no RoPE in its usual code. But {next(iter(keys))} is"):
        Rope.from_config({"model_type": model_type, **keys})


PERMUTED = {
    "gradium_phonon_tts": ("gradium_phonon_tts", None),
    "kimi_k25": ("kimi_k25", "vision"),
    "mistral_large4": ("mistral_large4", "vision"),
    "step3p5_vision": ("step3p7", "vision"),
}
"""For each conversion that reorders q and k as transformers loads them, the model and its part."""


def test_no_other_conversion_of_transformers_reorders_queries_and_keys():
    found = {
        name
        for name, steps in conversion_mapping._build_checkpoint_conversion_mapping().items()
        if any(isinstance(op, PermuteForRope) for step in steps for op in getattr(step, "operations", ()))
    }
    assert found == set(PERMUTED)


@pytest.mark.parametrize(("model_type", "part"), PERMUTED.values())
def test_a_file_describes_the_weights_on_disk_and_a_loaded_config_those_in_memory(tmp_path, model_type, part):
    loaded = peer.CONFIG_MAPPING[model_type]()
    loaded.save_pretrained(tmp_path)
    on_disk, in_memory = (Rope.from_config(source, part=part) for source in (tmp_path, loaded))
    assert Rope.from_config(loaded.to_dict(), part=part) == in_memory
    written = json.loads((tmp_path / "config.json").read_bytes())
    assert Rope.from_config(written, part=part) == on_disk

    def permute(x):
        return PermuteForRope()._permute_for_rope(x.flatten(), SimpleNamespace(num_attention_heads=6)).view(6, -1)

    x = torch.randn(6, on_disk.head_dim, generator=torch.Generator().manual_seed(0))
    where = {"coords": torch.tensor(peer.COORDS[:, :2])} if part else {}
    torch.testing.assert_close(permute(on_disk(x, layout="sd", **where)), in_memory(permute(x), layout="sd", **where))


def test_kimis_own_names_for_its_towers_sizes_are_read():
    tower = {"model_type": "", "vt_hidden_size": 1152, "vt_num_attention_heads": 16, "vt_num_hidden_layers": 27}
    rope = Rope.from_config({"model_type": "kimi_k25", "vision_config": tower}, part="vision")
    assert (rope.head_dim, rope.pairing) == (72, "adjacent")
