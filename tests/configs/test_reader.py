"""Keys, layers, overrides and refusals."""

import copy

import pytest

from ropekit import ConfigError, Rope
from ropekit.axes import Sections
from ropekit.configs import describe
from ropekit.scaling import NTK, Linear, Yarn
from tests.configs.samples import LLAMA3, YARN, config

FULL, SLIDING = "full_attention", "sliding_attention"
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
GEMMA = config("gemma3_text", rope_scaling={"rope_type": "linear", "factor": 8})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (config(head_dim=None), Rope(64)),
        (config("ernie4_5", head_dim=None), Rope(64, 5e5, pairing="adjacent")),
        (config(head_dim=32.0), Rope(32)),
        (config("LLaMA"), Rope(64)),
        (config("gpt_neox", rotary_pct=0.5, partial_rotary_factor=0.5), Rope(64, rotary_dim=32)),
        (config("phi", rotary_dim=16), Rope(64, rotary_dim=16)),
        (config("phi", rotary_dim=16, rope_parameters={"partial_rotary_factor": 0.75}), Rope(64, rotary_dim=48)),
        (config("gptj", rotary_dim=None), Rope(64, pairing="adjacent")),
        (config("chatglm", kv_channels=64, rope_ratio=500), Rope(64, 5e6, rotary_dim=32, pairing="adjacent")),
        (config("modernbert", global_rope_theta=777, local_rope_theta=None), Rope(64, 777)),
        (config("exaone4", sliding_window=None, sliding_window_pattern=None), Rope(64)),
        (config("nomic_bert", rotary_emb_fraction=0.5, rotary_emb_base=500), Rope(64, 500, rotary_dim=32)),
        (config(rope_scaling={**YARN, "factor": None}), Rope(64, scaling=Yarn(4, 4096))),
        (config(rope_scaling={"type": "yarn", "factor": 4}), Rope(64, scaling=Yarn(4, 16384))),
        (config(rope_scaling={**YARN, "type": "default", "finetuned": True}), Rope(64, scaling=Yarn(4, 4096))),
        (
            config("sarvam_mla", rope_scaling={**YARN, "rope_type": "deepseek_yarn"}),
            Rope(64, pairing="adjacent", scaling=Yarn(4, 4096)),
        ),
        (
            config("hunyuan_v1_moe", rope_scaling={"type": "dynamic", "alpha": 1000, "factor": 1, "beta_fast": 32}),
            Rope(64, scaling=NTK(1000)),
        ),
        (
            {"model_type": "omni", "thinker_config": {"text_config": config("cohere")}},
            Rope(64, 5e5, pairing="adjacent"),
        ),
        ({"model_type": "internvl_chat", "llm_config": config("qwen2", rope_theta=1e6)}, Rope(64, 1e6)),
        ({"model_type": "llava", "text_config": {"max_position_embeddings": 4096}}, Rope(128)),
        (config(decoder_config=config("cohere"), vision_config={"rope_theta": 100}), Rope(64)),
    ],
)
def test_keys_give_the_rope_that_they_mean(source, expected):
    before = copy.deepcopy(source)
    assert Rope.from_config(source) == expected
    assert source == before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "model_type is missing.*pairing="),
        (config("mystery", rope_theta=1e4), "model_type 'mystery' is unknown.*pairing="),
        (config("mystery"), "no RoPE"),
        (config(7), "model_type is 7"),
        (config("falcon", alibi=True), "alibi is True.*no RoPE"),
        (config("esm"), "position_embedding_type.*no RoPE"),
        (config("granitemoehybrid", position_embedding_type="nope"), "position_embedding_type is 'nope'.*no RoPE"),
        (config("olmo_hybrid", rope_parameters={"rope_theta": None}), "rope_theta is missing or null.*no RoPE"),
        (config(rope_theta=None), "rope_theta is missing.*base="),
        (config(rope_parameters={"rope_theta": None}), "rope_theta is missing.*base="),
        (config("smollm3", no_rope_layers=[0] * 6), "no RoPE in any layer"),
        (config("chatglm", rope_ratio=16), "rope_ratio is 16.*Linear"),
        (config("chatglm", position_encoding_2d=True), "position_encoding_2d"),
        (config("modernbert", rope_parameters={"rope_theta": 5}), "rope_parameters.*each layer type"),
        (config(rope_scaling={"type": "magic", "factor": 2}), r"rope_scaling\.type is 'magic'.*yarn.*scaling="),
        (config(rope_scaling={**YARN, "beta_fats": 16}), r"rope_scaling\.beta_fats.*remove"),
        (config(rope_parameters={"rope_type": "default", "factor": 8}), r"rope_parameters\.factor"),
        (config(rope_scaling={"factor": 8}), r"rope_scaling\.factor.*without a rope_type"),
        (config(rope_scaling={**YARN, "type": "linear"}), "rope_type is 'yarn', but rope_scaling.type is 'linear'"),
        (config(rope_parameters={"rope_type": "linear", "factor": 2}, rope_scaling=YARN), "'linear', but .*'yarn'"),
        (
            config(rope_parameters=YARN, rope_scaling=YARN | {"factor": 8}),
            "factor is 4.0, but rope_scaling.factor is 8",
        ),
        (config(rope_parameters=YARN, rope_scaling={"type": "default"}), "'yarn', but .*'default'"),
        (config(rope_scaling="yarn"), "rope_scaling is 'yarn', but must be an object"),
        (config(rope_scaling={**YARN, "beta_fast": 1, "beta_slow": 2}), "beta_fast must be at least beta_slow"),
        (config(rope_scaling={**YARN, "beta_slow": 1e-320}), "make no valid RoPE"),
        (config(rope_scaling={**YARN, "truncate": "false"}), "truncate is 'false', but must be true or false"),
        (config(rope_scaling={**YARN, "extrapolation_factor": 2}), "extrapolation_factor"),
        (config(rope_scaling=YARN, rope_theta=1), "rope_theta is 1"),
        (config(rope_scaling=YARN, original_max_position_embeddings=2048), "is 2048, but rope_scaling.* is 4096"),
        (config(rope_scaling={**LONGROPE, "long_factor": [1] * 31}), "long_factor .* 31 entries, but must have 32"),
        (config(rope_scaling={**LONGROPE, "long_factor": [1] * 31 + ["2"]}), r"long_factor\[31\] is '2'"),
        (config(rope_scaling={**LONGROPE, "short_mscale": 1.2}), "long_mscale is missing"),
        (config(rope_scaling={"type": "mrope"}), "mrope_section is missing"),
        (config("qwen2_vl", rope_scaling={"mrope_section": [8, 8, 8]}), "mrope_section.*32 pairs"),
        (config("nanochat", rope_scaling={"type": "dynamic", "factor": 2}), "type is 'dynamic'.*other way"),
        (config("gpt_neox", rope_theta=1e4, rotary_emb_base=1e6), "rope_theta is .*, but rotary_emb_base is"),
        (config(rotary_dim=16, partial_rotary_factor=0.5), "rotary_dim is 16, but partial_rotary_factor"),
        (config(rotary_dim=128), "rotary_dim is 128, but must be at most 64"),
        (config(partial_rotary_factor=50), "partial_rotary_factor is 50, but must be from 0 to 1"),
        (config(partial_rotary_factor=0.3), "partial_rotary_factor is 0.3, so 19 features"),
        (config(head_dim=63), "head_dim is 63"),
        (config(head_dim=64.5), "head_dim is 64.5, but must be a whole number"),
        (config(head_dim=65_538), "head_dim is 65538, but must be at most 65,536"),
        (config(head_dim=None, hidden_size=2**40), "hidden_size.*65,536"),
        (config(head_dim=None, hidden_size=None), "hidden_size is missing.*head_dim="),
        (config(num_hidden_layers=10**9), "num_hidden_layers.*at most 4,096"),
        (config(num_hidden_layers=None, layer_types=[FULL] * 5000), "layer_types.*at most 4096"),
        (config("qwen3_next", num_hidden_layers=None), "num_hidden_layers is missing"),
        (config(layer_types=[FULL] * 5), "layer_types.*5 entries, but must have at least 6"),
        (config(layer_types=[FULL] * 5 + ["new_attention"]), r"layer_types\[5\] is 'new_attention'"),
        (config("smollm3", no_rope_layers=[1, 0]), "no_rope_layers.*2 entries"),
        (config("exaone4", sliding_window_pattern="LLX"), "sliding_window_pattern is 'LLX'"),
        (config("deepseek_v4", compress_ratios=[0, 0, 4, 8, 4, 4]), r"compress_ratios\[3\] is 8"),
        (config("granite_swa", layer_rope_theta=[1e4] * 5 + ["x"]), r"layer_rope_theta\[5\]"),
        (config(per_layer_config={"6": {"head_dim": 32}}), "per_layer_config.6"),
        (
            config(num_hidden_layers=100, per_layer_config={i: {"rope_theta": i + 2} for i in range(100)}),
            "more than 64",
        ),
        (config("gemma3_text", rope_parameters={FULL: {}}), r"rope_parameters\.sliding_attention is missing"),
        (config(rope_parameters={FULL: {"rope_theta": 5}, SLIDING: {}}), "layer_types is missing"),
        ({"text_config": config(rope_theta="big")}, r"text_config\.rope_theta is 'big'"),
        ({"text_config": config(), "rope_scaling": YARN}, r"rope_scaling\.factor.*Move the scaling"),
        ({"text_config": "llama"}, "text_config is 'llama'"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused_by_name(source, message):
    with pytest.raises(ConfigError, match=message):
        Rope.from_config(source)


@pytest.mark.parametrize(
    ("parameters", "key"),
    [
        *((LLAMA3, key) for key in LLAMA3 if key != "rope_type"),
        *((LONGROPE, key) for key in ("short_factor", "long_factor")),
        *(({"rope_type": name}, "factor") for name in ("linear", "dynamic", "yarn")),
    ],
)
@pytest.mark.parametrize("section", ["rope_parameters", "rope_scaling"])
def test_a_missing_parameter_is_named(section, parameters, key):
    rest = {name: value for name, value in parameters.items() if name != key}
    with pytest.raises(ConfigError, match=rf"{section}\.{key} is missing"):
        Rope.from_config(config(**{section: rest}))


@pytest.mark.parametrize("bad", ["8", True, [8], {"value": 8}, -8, float("nan"), float("inf"), 10**400])
def test_anything_but_a_fitting_number_is_refused_in_every_numeric_key(bad):
    top = ("rope_theta", "head_dim", "num_hidden_layers", "max_position_embeddings", "partial_rotary_factor")
    inner = ("factor", "original_max_position_embeddings", "beta_fast", "attention_factor", "mscale", "rope_theta")
    sources = [(key, config(**{key: bad})) for key in top]
    sources += [(rf"rope_scaling\.{key}", config(rope_scaling={**YARN, key: bad})) for key in inner]
    for key, source in sources:
        with pytest.raises(ConfigError, match=f"{key} is "):
            Rope.from_config(source)


def test_a_config_that_holds_itself_is_refused():
    source = {}
    source["text_config"] = source
    with pytest.raises(ConfigError, match="nested more than"):
        Rope.from_config(source)


def test_the_error_for_layers_that_differ_lists_their_kinds():
    kinds = r"sliding_attention \(.*base 10000\) at 0, 1, 2, 3, 4; full_attention \(.*base 1000000, Linear\) at 5"
    with pytest.raises(ConfigError, match=f"pass layer=.*{kinds}"):
        Rope.from_config(GEMMA)


def test_a_layer_without_rope_is_the_identity_whatever_the_overrides():
    source = config("smollm3", no_rope_layers=[1, 1, 0, 1, 1, 1])
    assert Rope.from_config(source, layer=2) == Rope(64, rotary_dim=0)
    assert Rope.from_config(source, layer=2, rotary_dim=32, axes=Sections((8, 8))) == Rope(64, rotary_dim=0)
    with pytest.raises(ConfigError, match=r"no RoPE\) at 2"):
        Rope.from_config(source)


@pytest.mark.parametrize(("pattern", "full"), [("LLG", [2, 5]), ("lg", [1, 3, 5]), (4, [3])])
def test_exaone_spells_its_pattern_in_letters_or_as_a_period(pattern, full):
    layers = describe(config("exaone4", sliding_window_pattern=pattern)).layers
    assert [i for i, layer in enumerate(layers) if layer.rotary_dim == 0] == full


def test_a_config_that_does_not_count_its_like_layers_serves_any_index():
    assert Rope.from_config({"model_type": "olmo2", "head_dim": 64}, layer=31) == Rope(64)


@pytest.mark.parametrize(("layer", "kind"), [(6, ValueError), (-1, ValueError), ("0", TypeError), (True, TypeError)])
def test_a_bad_layer_is_the_callers_error(layer, kind):
    with pytest.raises(kind, match="layer must be") as raised:
        Rope.from_config(GEMMA, layer=layer)
    assert not isinstance(raised.value, ConfigError)


@pytest.mark.parametrize(
    ("overrides", "kind"),
    [
        ({"theta": 5}, TypeError),
        ({"base": -1}, ValueError),
        ({"pairing": "neox"}, ValueError),
        ({"scaling": 2}, TypeError),
    ],
)
def test_a_bad_override_is_the_callers_error(overrides, kind):
    with pytest.raises(kind, match=next(iter(overrides))) as raised:
        Rope.from_config(config(), **overrides)
    assert not isinstance(raised.value, ConfigError)


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        (config(rope_scaling=YARN), {"base": 5e5, "scaling": None}, Rope(64, 5e5)),
        (config(), {"rotary_dim": 0}, Rope(64, rotary_dim=0)),
        (GEMMA, {"base": 5e5, "scaling": None}, Rope(64, 5e5)),
        (config(rope_scaling={"type": "magic", "x": 1}), {"scaling": Linear(2)}, Rope(64, scaling=Linear(2))),
        (config(partial_rotary_factor=0.3), {"rotary_dim": 20}, Rope(64, rotary_dim=20)),
        ({"model_type": "llama"}, {"head_dim": 32}, Rope(32)),
        (config("qwen2_vl"), {"axes": None}, Rope(64, 1e6)),
        (config("mystery", rope_theta=5e5, rotary=True), {"pairing": "adjacent"}, Rope(64, 5e5, pairing="adjacent")),
        (config("mystery"), {"pairing": "half", "base": 100}, Rope(64, 100)),
        (config("mystery", rope_theta=5e5, qk_rope_head_dim=16), {"pairing": "half"}, Rope(16, 5e5)),
    ],
)
def test_overrides_replace_arguments_and_lead_past_refusals(source, overrides, expected):
    assert Rope.from_config(source, **overrides) == expected


def test_a_base_override_reaches_a_family_that_rotates_the_other_way():
    assert list(Rope.from_config(config("nanochat", head_dim=4), base=100).frequencies()) == [-1, -0.1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "rope_theta is missing"),
        ({"rope_theta": 1e4, "rope_ratio": 50}, "rope_ratio is 50"),
        ({"rope_theta": 1e4, "alibi": True}, "alibi is True"),
        ({"rope_theta": 1e4, "use_rope": False}, "use_rope is False"),
        ({"rope_theta": 1e6, "rope_local_base_freq": 1e4}, "sliding_window_pattern is missing"),
    ],
)
def test_an_unknown_family_gets_no_defaults_and_no_unread_keys(keys, message):
    with pytest.raises(ConfigError, match=message):
        Rope.from_config(config("mystery", **keys), pairing="half")


@pytest.mark.parametrize(
    "keys", [{"rope_theta": 777, "rope_local_base_freq": 333}, {"global_rope_theta": 777, "local_rope_theta": 333}]
)
def test_an_unknown_family_may_have_two_bases(keys):
    layers = describe(config("mystery", layer_types=[SLIDING, FULL] * 3, **keys), {"pairing": "half"}).layers
    assert [layer.base for layer in layers] == [333, 777] * 3


def test_a_description_has_the_family_the_kinds_and_the_lengths():
    description = describe({"model_type": "gemma3", "text_config": {**GEMMA, "rope_scaling": YARN}})
    assert (description.family, description.kinds) == ("gemma3_text", (SLIDING,) * 5 + (FULL,))
    assert (description.trained_length, description.max_length) == (4096, 16384)
