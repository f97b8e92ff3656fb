"""Every text family of the installed transformers against its own code, layer by layer."""

import importlib
import inspect
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.models.roformer import modeling_roformer

from ropekit import ConfigError, Rope
from ropekit.axes import PerPair, Sections
from ropekit.configs import describe
from ropekit.configs.tables.text import FAMILIES, TEXT_MODELS
from tests.configs import peer, sweep
from tests.sweeps import sampled

ALL = sweep.families()
REFUSED = {"clvp_encoder": "rotates values too", "hunyuan_vl_text": "not a rotation", "mistral_large4_text": "learned"}
# RoFormer has no setting for its RoPE and takes no positions, so it has a test of its own.
SWEPT = [name for name in ALL if name not in (*REFUSED, "roformer")]
ALWAYS = ("llama", "gemma3_text", "deepseek_v3", "qwen3_vl_text", "ernie4_5_vl_moe_text", "mimi", "gradium_phonon_tts")
WITHOUT_NEWER_KEYS = {"codegen", "esm", "gptj"}

YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 256,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
TWO_BASES = {"rope_theta": 77777.0, "rope_local_base_freq": 3333.0, "rope_scaling": YARN}
MODERNBERT = {"global_rope_theta": 77777.0, "local_rope_theta": 3333.0, "global_attn_every_n_layers": 4}
NEOX = {"rotary_emb_base": 77777, "rotary_pct": 0.75, "rope_scaling": YARN}
LAYER_BASES = [(77777.0, 3333.0, 0)[i % 3] for i in range(sweep.LAYERS)]
OLDER_KEYS = {
    "bamba": {"rope_theta": 77777.0, "rope_scaling": YARN},
    "codegen": {"rotary_dim": 48},
    "cohere2_moe": {"rope_theta": 77777.0},
    "dbrx": {"rope_theta": 77777.0, "attn_config": {"rope_theta": 77777.0, "clip_qkv": 8.0}},
    "dots3_note_text": {"rope_theta": 77777.0, "swa_rope_theta": 3333.0, "swa_qk_rope_head_dim": 64},
    "esm": {"rope_theta": 77777.0},
    "gemma3_text": {**TWO_BASES, "sliding_window_pattern": 4},
    "gemma3n_text": TWO_BASES,
    "gpt_neox": NEOX,
    "gpt_neox_japanese": NEOX,
    "gptj": {"rotary_dim": 48},
    "ministral3": {"rope_theta": 77777.0, "rope_scaling": {**YARN, "llama_4_scaling_beta": 0.1}},
    "minimax_m2": {"rope_theta": 77777.0, "rotary_dim": 48, "rope_scaling": YARN},
    "mistral4": {"rope_parameters": {**YARN, "rope_theta": 77777.0, "llama_4_scaling_beta": 0.1}},
    "modernbert": {**MODERNBERT, "rope_scaling": YARN},
    "modernbert-decoder": {**MODERNBERT, "rope_scaling": YARN},
    "neomme": {"rope_theta": 77777.0},
    "olmo3": {"rope_scaling": YARN},
    "step3p5": {
        "rope_theta": [77777.0 if i % 3 == 2 else 3333.0 for i in range(sweep.LAYERS)],
        "partial_rotary_factors": [0.5 if i % 3 == 2 else 1.0 for i in range(sweep.LAYERS)],
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "t5gemma2_decoder": {**TWO_BASES, "sliding_window_pattern": 4},
    "t5gemma2_text": {**TWO_BASES, "sliding_window_pattern": 4},
    "ultrabert": {"rope_theta": [77777.0 if i % 3 == 2 else 3333.0 for i in range(sweep.LAYERS)]},
}
"""The older keys of the families whose published configs do not use `rope_theta` and `rope_scaling` alone."""

PATTERN_KEYS = {
    "afmoe": {"global_attn_every_n_layers": 3},
    "bailing_hybrid": {"layer_group_size": 4},
    "cohere2": {"sliding_window_pattern": 3},
    "cohere2_moe": {"sliding_window_pattern": 3, "first_k_dense_replace": 2},
    "deepseek_v3": {"rope_interleave": False},
    "deepseek_v4": {"compress_ratios": [0, 0, *[4, 128] * 6], "compress_rope_theta": 3333.0, "qk_rope_head_dim": 32},
    "ergo": {"global_attention_every_n_layers": 3},
    "exaone4": {"sliding_window_pattern": 3},
    "exaone_moe": {"sliding_window_pattern": 3},
    "granite_swa": {"layer_rope_theta": LAYER_BASES},
    "granitemoe_swa": {"layer_rope_theta": LAYER_BASES},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "llama4_text": {"no_rope_layers": [], "no_rope_layer_interval": 3},
    "minimax": {"head_dim": 128},
    "mixtral": {"head_dim": 128},
    "molmo2_text": {"rope_scaling_layers": [3, 7]},
    "muse_glimmer_text": {"layer_rope_theta": [77777.0, 0] * 6 + [0]},
    "qwen3_next": {"full_attention_interval": 3},
    "recurrent_gemma": {"block_types": ["attention", "recurrent"]},
    "smollm3": {"no_rope_layers": [0, 1] * 6 + [1]},
    "youtu": {"qk_rope_head_dim": 32},
}
"""Further keys that the older configs change, mostly those that say which layers have RoPE."""

UNSCALED = {"phi3", "phi4_multimodal", "phimoe", "ernie4_5_vl_moe_text", "recurrent_gemma", "cosmos3_edge_text"}
"""transformers allows them no YaRN."""
WHOLE_HEAD = {"cohere_asr_v2_decoder", "diffusion_gemma_text", "mellum", "solar_open"}
"""Their tables take a fraction, but their attention fails on any other than 1."""
BY_LAYER_TYPE_ONLY = [name for name in SWEPT if FAMILIES[name].keyed]
# transformers cannot read their older keys at all. MiMo's are among the departures.
WITH_OLDER_KEYS = [name for name in SWEPT if name not in (*BY_LAYER_TYPE_ONLY, "cohere_compass_text", "mimo_v2_flash")]


def rotary_classes(model_type):
    code = importlib.import_module(peer.module_of(model_type))
    return [value for name, value in vars(code).items() if re.search(r"(?<!Vision)RotaryEmbedding$", name)]


def takes_a_fraction(model_type):
    sources = [inspect.getsource(cls.compute_default_rope_parameters) for cls in rotary_classes(model_type)]
    return model_type not in WHOLE_HEAD and any("partial_rotary_factor" in source for source in sources)


def shallow(model_type):
    """One layer is enough for further keys where `test_the_defaults_match` has shown that all layers are alike."""
    written = sweep.minimal(model_type)
    description = describe(written)
    alike = len(set(zip(description.kinds, description.layers, strict=True))) == 1
    has_lists = any(model_type in keys for keys in (PATTERN_KEYS, OLDER_KEYS, sweep.NEEDS))
    return sweep.minimal(model_type, layers=1) if alike and not has_lists else written


def other_parameters(model_type, written, base):
    """Another base, and another fraction and other sections where the family has these."""
    changes = {"rope_theta": base}
    rotated = next(layer for layer in describe(written).layers if layer.rotary_dim != 0)
    pairs = (rotated.rotary_dim or rotated.head_dim) // 2
    if "qk_rope_head_dim" not in peer.config_of(written).to_dict() and takes_a_fraction(model_type):
        pairs = rotated.head_dim // 16 * 6
        changes["partial_rotary_factor"] = 2 * pairs / rotated.head_dim
    if isinstance(rotated.axes, PerPair):
        changes["mrope_section"] = [pairs // 4, pairs // 4, pairs - 2 * (pairs // 4)]
    elif rotated.axes and len(rotated.axes.pairs) == 3:
        changes["mrope_section"] = [pairs - 2 * (pairs // 4) + 1, pairs // 4, pairs // 4 - 1]
    return changes


def loaded(written):
    """The reading of a file, for the weights as transformers holds them once it has loaded them."""
    family = FAMILIES[written["model_type"]]
    return describe(written, {"pairing": family.pairing} if family.permuted else {})


def test_the_sweep_finds_the_families_and_few_are_refused():
    assert {"llama", "gptj", "gemma3_text", "deepseek_v3", "qwen2_vl_text", "exaone", *REFUSED} <= set(ALL)
    assert len(REFUSED) <= 0.05 * len(ALL)


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_formula_that_is_not_ours_is_refused(model_type):
    with pytest.raises(ConfigError, match=REFUSED[model_type]):
        Rope.from_config(peer.CONFIG_MAPPING[model_type](), pairing="half")


@pytest.mark.parametrize("model_type", sampled(SWEPT, 3, ALWAYS))
def test_the_defaults_match(model_type):
    written = sweep.minimal(model_type)
    config = peer.config_of(written)
    description = loaded(written)
    assert describe(config).layers == describe(sweep.saved(config)).layers == description.layers
    peer.check(description, config)


@pytest.mark.parametrize("model_type", sampled(WITH_OLDER_KEYS, 5, ALWAYS))
def test_the_older_keys_match(model_type):
    written = shallow(model_type)
    if model_type in OLDER_KEYS:
        written |= OLDER_KEYS[model_type]
    else:
        changes = other_parameters(model_type, written, 77777.0)
        scaling = {} if model_type in UNSCALED else YARN
        scaling = scaling | {key: changes.pop(key) for key in ("mrope_section",) if key in changes}
        written |= changes | {"rope_scaling": scaling or None}
    written |= PATTERN_KEYS.get(model_type, {})
    peer.check(loaded(written), peer.config_of(written))


@pytest.mark.parametrize("model_type", sampled([name for name in SWEPT if name not in WITHOUT_NEWER_KEYS], 7, ALWAYS))
def test_the_newer_keys_match(model_type):
    written = sweep.saved(peer.config_of(shallow(model_type)))
    parameters = written["rope_parameters"]
    entries = [entry for entry in parameters.values() if isinstance(entry, dict)] or [parameters]
    changes = other_parameters(model_type, written, 0.0)
    for i, entry in enumerate(entries):
        entry |= changes | {"rope_theta": 4321.0 * (i + 1)}
    peer.check(describe(written), peer.config_of(written))


@pytest.mark.parametrize("model_type", BY_LAYER_TYPE_ONLY)
@pytest.mark.parametrize("keys", [{"rope_theta": 77777.0}, {"rope_scaling": YARN}], ids=lambda keys: next(iter(keys)))
def test_a_flat_setting_is_refused_where_it_has_no_known_meaning(model_type, keys):
    with pytest.raises(ConfigError, match=f"{next(iter(keys))} is .* for each layer type"):
        describe(sweep.minimal(model_type) | keys)


@pytest.mark.parametrize("model_type", [*SWEPT, "roformer"])
def test_a_default_head_is_told_from_the_quotient_that_equals_it(model_type):
    written = sweep.wider(sweep.minimal(model_type))
    config = peer.config_of(written)
    i, layer = next(pair for pair in enumerate(describe(written, {"axes": None}).layers) if pair[1].rotary_dim != 0)
    config = config.per_layer_config[i]
    stated = config.qk_rope_head_dim if hasattr(config, "qk_nope_head_dim") else getattr(config, "head_dim", None)
    assert layer.head_dim == (stated or config.hidden_size // config.num_attention_heads)


@pytest.mark.parametrize("model_type", [name for name in SWEPT if FAMILIES[name].defaults.get("num_hidden_layers")])
def test_a_nested_config_may_leave_out_its_sizes(model_type):
    written = {"model_type": "wrapper", "text_config": {"model_type": model_type}}
    config = peer.CONFIG_MAPPING[model_type]()
    family = FAMILIES[model_type]
    if not (family.sizes or family.defaults["head_dim"]):
        written["text_config"] |= {"hidden_size": config.hidden_size, "num_attention_heads": config.num_attention_heads}
    assert describe(written).layers == describe(config).layers
    assert not family.sizes or describe(written).max_length == config.max_position_embeddings


@pytest.mark.sweep
def test_a_larger_model_gives_the_rope_of_its_text_model():
    checked = 0
    for model_type, cls in peer.CONFIG_MAPPING.items():
        # The assistant has no valid default config.
        if "text_config" not in cls.sub_configs or model_type == "gemma4_assistant":
            continue
        text = cls().text_config
        if text is None or text.model_type not in SWEPT or text.model_type in sweep.NEEDS:
            continue
        assert describe(cls()).layers == describe(text).layers, model_type
        checked += 1
    assert checked > 80


@pytest.mark.parametrize(
    "model_type", sorted({*TEXT_MODELS, "gemma3", "qwen2_vl"} - {"evollamodel", "exaone4_5", "glm4vmoe_text"})
)
def test_a_text_config_without_a_model_type_takes_the_larger_models_default(model_type):
    text = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 4}
    written = {"model_type": model_type, "text_config": text}
    assert describe(written).family == peer.config_of(written).text_config.model_type


@pytest.mark.parametrize("model_type", [name for name, row in FAMILIES.items() if "no RoPE" in (row.refusal or "")])
def test_a_family_that_is_refused_for_having_no_rope_rotates_nothing(model_type):
    code = importlib.import_module(peer.module_of(model_type))
    classes = [value for name, value in vars(code).items() if name.endswith("Attention") and "Vision" not in name]
    assert not [cls for cls in classes if re.search(r"rotary_\w+\(|rotate_\w+\(", inspect.getsource(cls.forward))]
    with pytest.raises(ConfigError, match="no RoPE"):
        Rope.from_config({"model_type": model_type, "head_dim": 64, "rope_theta": 10000}, pairing="half")


def test_roformer_matches():
    config = peer.CONFIG_MAPPING["roformer"]()
    size = config.hidden_size // config.num_attention_heads
    table = modeling_roformer.RoFormerSinusoidalPositionalEmbedding(100, size).create_weight()
    q = torch.randn(100, size, generator=torch.Generator().manual_seed(0))
    theirs, _ = modeling_roformer.RoFormerSelfAttention.apply_rotary_position_embeddings(table, q, q)
    np.testing.assert_allclose(Rope.from_config(config)(q.numpy(), layout="sd"), theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("llama", {"pairing": "adjacent"}),
        ("llama", {"base": 10010.0}),
        ("llama", {"rotary_dim": 0}),
        ("phi", {"rotary_start": 2}),
        ("deepseek_v3", {"pairing": "half"}),
        ("nanochat", {"scaling": None}),
        ("smollm3", {"rotary_dim": None, "base": 2e6}),
        ("qwen3_next", {"rotary_dim": 64}),
        ("qwen3_vl_text", {"axes": Sections((24, 20, 20))}),
    ],
)
def test_the_sweep_notices_a_misreading(model_type, change):
    written = sweep.minimal(model_type)
    right = describe(written)
    wrong = replace(right, layers=tuple(replace(layer, **change) for layer in right.layers))
    with pytest.raises(AssertionError):
        peer.check(wrong, peer.config_of(written))


# NeoMME's axes need no sections, and the predictor shares its module.
@pytest.mark.parametrize("model_type", sorted(set(SWEPT) - {"neomme", "qwen3_omni_moe_talker_code_predictor"}))
def test_a_family_has_axes_if_its_code_has(model_type):
    theirs = any("mrope_section" in inspect.getsource(cls.__init__) for cls in rotary_classes(model_type))
    ours = any(layer.axes for layer in describe(sweep.minimal(model_type)).layers)
    assert ours == theirs
