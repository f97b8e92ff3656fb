"""What a GGUF file's keys and tensors mean. The peers are transformers and the formula of ggml's kernel in mpmath."""

import gguf
import mpmath as mp
import numpy as np
import pytest
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ropekit import ConfigError, Rope
from ropekit.axes import Interleaved, Sections
from ropekit.configs.gguf import read
from ropekit.configs.tables.gguf import ARCHITECTURES, WITHOUT_ROPE
from ropekit.scaling import Linear, Proportional
from ropekit.weights import convert
from tests.configs.gguf_files import write

TYPE, FACTOR, TRAINED, MAGNITUDE, MULTIPLIER = (
    f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length", "attn_factor", "yarn_log_multiplier")
)
WINDOW, PATTERN, SECTIONS = "attention.sliding_window", "attention.sliding_window_pattern", "rope.dimension_sections"
YARN = {TYPE: "yarn", FACTOR: 4.0, TRAINED: 1024}
FIXED, SHORT, LONG = (1 + np.arange(8, dtype=np.float32) * step for step in (0.5, 0.125, 3))
BOTH = {"rope_factors_short": SHORT, "rope_factors_long": LONG}
# What an architecture cannot be read without.
NEEDS = {"rope.dimension_count": 16, SECTIONS: [4, 2, 2, 0], PATTERN: [False, False]}


def ropes(path):
    return [Rope(**vars(layer)) for layer in read(path).layers]


def ggml(divisors, factor, yarn, magnitude):
    """The frequencies and the magnitude that ggml's kernel gives a head of 16 at base 10000, trained to 1024."""
    low, high = (8 * mp.log(1024 / (2 * mp.pi * turns), 10000) for turns in (32, 1))
    low, high = mp.floor(low), mp.ceil(high)
    frequencies = []
    for i, divisor in enumerate(divisors):
        kept = min(1, max(0, (high - i) / (high - low))) if yarn else 0
        frequencies.append(mp.power(10000, -mp.mpf(i) / 8) / float(divisor) * (kept + (1 - kept) / mp.mpf(factor)))
    return np.array(frequencies, float), float(magnitude * (1 + mp.log(factor) / 10 if yarn else 1))


@pytest.mark.parametrize("magnitude", [1.0, 1.25])
@pytest.mark.parametrize("tensors", [{}, {"rope_freqs": FIXED}, BOTH], ids=["plain", "fixed", "long and short"])
@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({}, 1),
        ({FACTOR: 0.0}, 1),
        ({TYPE: "none", FACTOR: 4.0}, 1),
        ({TYPE: "yarn"}, 1),
        ({FACTOR: 4.0}, 4),
        ({"rope.scale_linear": 4.0}, 4),
        ({TYPE: "linear", FACTOR: 4.0, "rope.scale_linear": 2.0}, 4),
        (YARN, 4),
    ],
    ids=str,
)
def test_divisors_are_never_lost_whatever_they_meet(tmp_path, keys, factor, tensors, magnitude):
    rope = Rope.from_config(write(tmp_path, "llama", keys | {TRAINED: 1024, MAGNITUDE: magnitude}, tensors))
    for length, name in ((1024, "rope_factors_short"), (1025, "rope_factors_long")):
        divisors = tensors.get(name, tensors.get("rope_freqs", [1] * 8))
        frequencies, attention_factor = ggml(divisors, factor, keys.get(TYPE) == "yarn", magnitude)
        np.testing.assert_allclose(rope.for_length(length).frequencies(), frequencies, rtol=1e-14)
        assert rope.for_length(length).attention_factor == pytest.approx(attention_factor, rel=1e-14)


@pytest.mark.parametrize("name", sorted(ARCHITECTURES))
def test_no_architecture_drops_the_divisors(tmp_path, name):
    keys = NEEDS | {"attention.rope_pattern": True, "attention.recurrent_layers": False}
    keys["block_count"] = ARCHITECTURES[name].rope_depth or 2
    path = write(tmp_path, name, keys, {"rope_freqs": FIXED})
    if name == "deepseek2":
        with pytest.raises(ConfigError, match="divisors"):
            read(path)
    else:
        np.testing.assert_allclose(Rope.from_config(path).frequencies(), ggml(FIXED, 1, False, 1)[0], rtol=1e-14)


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 1}], ids=["whole", "split"])
def test_llama_3_scaling_survives_as_a_tensor_of_divisors(tmp_path, options):
    scaling = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=5e5)
    scaling["original_max_position_embeddings"] = 8192
    config = AutoConfig.for_model("llama", rope_parameters=scaling, max_position_embeddings=131072)
    expected = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0].numpy()
    divisors = (5e5 ** -(np.arange(64) / 64) / expected).astype(np.float32)
    np.testing.assert_allclose(divisors[[28, 32, 63]], [1, 2.694530, 8], rtol=1e-6)

    keys = {"attention.key_length": 128, "rope.freq_base": 5e5}
    rope = Rope.from_config(write(tmp_path, "llama", keys, {"output": [0.0], "rope_freqs": divisors}, **options))
    np.testing.assert_allclose(rope.frequencies(), expected, rtol=2**-23)
    np.testing.assert_allclose(rope.frequencies()[[28, 32, 63]], [3.211446e-3, 5.248462e-4, 3.068926e-7], rtol=1e-6)


def test_the_weights_of_a_permuted_file_give_the_original_scores(tmp_path):
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, 5, 1, 16))
    original, path = Rope(16), write(tmp_path)
    moved = (convert(x, original, to="adjacent", heads=1, axis=-1) for x in (q, k))
    got = np.einsum("mhd,nhd->mn", *Rope.from_config(path)(*moved, layout="shd"))
    np.testing.assert_allclose(got, np.einsum("mhd,nhd->mn", *original(q, k, layout="shd")), atol=1e-13)
    assert read(path).permuted


@pytest.mark.parametrize(
    ("architecture", "keys", "parameters"),
    [
        ("qwen2", {}, {}),
        ("qwen2", {TRAINED: None, "context_length": 1024}, {}),
        ("gpt-oss", {"rope.scaling.yarn_truncate": False}, {"truncate": False}),
        (
            "qwen2",
            {"rope.scaling.yarn_beta_fast": 8.0, "rope.scaling.yarn_beta_slow": 4.0},
            {"beta_fast": 8.0, "beta_slow": 4.0},
        ),
        ("qwen2", {"rope.scaling.yarn_attn_factor": 1.1386294, "rope.scaling.yarn_ext_factor": 1.0}, {}),
        ("mistral3", {MULTIPLIER: 1.0}, {"mscale": 1.0, "mscale_all_dim": 1.0}),
        ("mistral3", {MULTIPLIER: 0.5}, {"mscale": 1.0, "mscale_all_dim": 0.5}),
        ("mistral3", {MULTIPLIER: 0.0}, {}),
        ("deepseek2", {MULTIPLIER: 0.0707, "rope.dimension_count": 16}, {"mscale": 0.707, "mscale_all_dim": 0.707}),
    ],
)
def test_yarn_agrees_with_transformers(tmp_path, architecture, keys, parameters):
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=1024, rope_theta=1e4) | parameters
    config = AutoConfig.for_model("llama", head_dim=16, max_position_embeddings=4096, rope_parameters=yarn)
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
    rope = Rope.from_config(write(tmp_path, architecture, YARN | keys))
    np.testing.assert_allclose(rope.frequencies(), frequencies, rtol=1e-6)
    assert rope.attention_factor == pytest.approx(attention_factor, rel=1e-7)
    assert (rope.softmax_factor == 1) == (architecture != "deepseek2")


@pytest.mark.parametrize("mscale", [1, 0.707])
def test_latent_attention_has_its_slice_as_the_head_and_scales_the_softmax(tmp_path, mscale):
    keys = YARN | {FACTOR: 40.0, MULTIPLIER: 0.1 * mscale, "attention.key_length": 576, "rope.dimension_count": 64}
    rope = Rope.from_config(write(tmp_path, "deepseek2", keys))
    assert (rope.head_dim, rope.rotary_dim, rope.pairing, rope.attention_factor) == (64, None, "adjacent", 1)
    assert rope.softmax_factor == pytest.approx(float((1 + mscale * mp.log(40) / 10) ** 2), rel=1e-7)


@pytest.mark.parametrize(
    ("architecture", "keys", "expected"),
    [
        ("llama", {}, Rope(16, pairing="adjacent")),
        ("qwen3", {"attention.key_length": 32, "rope.freq_base": 1e6}, Rope(32, 1e6)),
        ("gptneox", {"rope.dimension_count": 4}, Rope(16, rotary_dim=4)),
        ("qwen2vl", {SECTIONS: [2, 3, 3, 0]}, Rope(16, axes=Sections((2, 3, 3)))),
        ("qwen3vl", {SECTIONS: [4, 2, 2, 0]}, Rope(16, axes=Interleaved((4, 2, 2)))),
        ("glm4", {SECTIONS: [0, 0, 0, 0]}, Rope(16, pairing="adjacent")),
        ("glm4", {SECTIONS: [2, 3, 3, 0]}, Rope(16, axes=Sections((2, 3, 3)))),
        ("gemma3", {FACTOR: 8.0, "rope.freq_base": 1e6}, Rope(16, 1e6, scaling=Linear(8))),
        ("granite", {"rope.scaling.finetuned": False}, Rope(16, rotary_dim=0)),
        ("exaone4", {}, Rope(16)),
    ],
)
def test_a_model_whose_layers_are_alike_needs_no_layer(tmp_path, architecture, keys, expected):
    assert Rope.from_config(write(tmp_path, architecture, keys)) == expected


@pytest.mark.parametrize(
    ("architecture", "family"),
    [
        ("gemma2", "gemma2"),
        ("gemma3", "gemma3_text"),
        ("gemma3n", "gemma3n_text"),
        ("cohere2", "cohere2"),
        ("olmo2", "olmo3"),
        ("gpt-oss", "gpt_oss"),
        ("llama4", "llama4_text"),
        ("modern-bert", "modernbert"),
        ("qwen3next", "qwen3_next"),
    ],
)
def test_the_kinds_of_layers_are_those_of_transformers(tmp_path, architecture, family):
    expected = AutoConfig.for_model(family).layer_types
    assert list(read(write(tmp_path, architecture, {"block_count": len(expected), WINDOW: 8})).kinds) == expected


@pytest.mark.parametrize(
    ("architecture", "keys", "turning"),
    [
        ("smollm3", {}, "111011"),
        ("smollm3", {"attention.rope_pattern": [False, True] * 3}, "010101"),
        ("llama4", {}, "111011"),
        ("llama4", {WINDOW: 0, "attention.rope_pattern": [True] * 6}, "111111"),
        ("cohere2", {}, "111011"),
        ("cohere2", {PATTERN: 3}, "110110"),
        ("cohere2", {PATTERN: 1}, "000000"),
        ("cohere2", {PATTERN: 0}, "111111"),
        ("exaone4", {"block_count": 64, WINDOW: 8}, "1110" * 16),
        ("qwen3next", {}, "000100"),
        ("qwen3next", {"full_attention_interval": 2}, "010101"),
        ("qwen3next", {"attention.recurrent_layers": [False, True, True] * 2}, "100100"),
        ("lfm2", {"attention.head_count_kv": [0, 0, 2, 0, 2, 0]}, "001010"),
        ("glm4moe", {"nextn_predict_layers": 1}, "11111"),
    ],
)
def test_layers_without_rope_are_the_identity(tmp_path, architecture, keys, turning):
    layers = ropes(write(tmp_path, architecture, {"block_count": 6} | keys))
    assert "".join("0" if rope.rotary_dim == 0 else "1" for rope in layers) == turning


@pytest.mark.parametrize(
    ("architecture", "keys", "sliding"),
    [
        ("gemma3", {}, Rope(16, 1e4)),
        ("gemma3", {"rope.freq_base_swa": 2e4}, Rope(16, 2e4)),
        ("olmo2", {}, Rope(16, 1e6)),
        ("gemma2", {}, Rope(16, 1e6, scaling=Linear(8))),
    ],
)
def test_sliding_layers_take_the_base_and_scaling_of_their_architecture(tmp_path, architecture, keys, sliding):
    path = write(tmp_path, architecture, {WINDOW: 8, PATTERN: 2, "rope.freq_base": 1e6, FACTOR: 8.0} | keys)
    assert [Rope.from_config(path, layer=i) for i in (0, 1)] == [sliding, Rope(16, 1e6, scaling=Linear(8))]


def test_gemma_4_has_two_sizes_of_head_and_stops_pairs_with_huge_divisors(tmp_path):
    keys = {PATTERN: [True, False], "attention.key_length": 32, "attention.key_length_swa": 16, "rope.freq_base": 1e6}
    keys |= {"rope.dimension_count": 32, "rope.dimension_count_swa": 16}
    path = write(tmp_path, "gemma4", keys, {"rope_freqs": [1] * 4 + [1e30] * 12})
    assert ropes(path) == [Rope(16), Rope(32, 1e6, scaling=Proportional(0.25))]
    with pytest.raises(ConfigError, match="sliding_attention"):
        Rope.from_config(path)


@pytest.mark.parametrize(("keys", "trained"), [({}, 4096), (YARN, 1024), ({FACTOR: 4.0}, None)])
def test_the_trained_length_is_given_only_where_the_file_tells_it(tmp_path, keys, trained):
    description = read(write(tmp_path, "qwen2", keys))
    assert (description.family, description.trained_length, description.max_length) == ("qwen2", trained, 4096)


def test_the_architectures_are_spelled_as_in_the_gguf_package():
    assert set(ARCHITECTURES) | WITHOUT_ROPE <= set(gguf.MODEL_ARCH_NAMES.values())


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "message"),
    [
        ("qwen9", {}, {}, "'qwen9', which ropekit does not know"),
        ("gpt2", {}, {}, "does not use RoPE"),
        ("baichuan", {"block_count": 40}, {}, "40 layers, and llama.cpp gives baichuan RoPE only with 32"),
        ("llama", {"block_count": None}, {}, "llama.block_count is missing"),
        ("llama", {"block_count": 2**31}, {}, "block_count must be from 1 to 512"),
        ("llama", {"nextn_predict_layers": 2}, {}, "block_count must be from 3"),
        ("llama", {"attention.head_count": 0}, {}, "head_count must be at least 1"),
        ("llama", {"attention.head_count_kv": [2]}, {}, "head_count_kv must have a value for each"),
        ("llama", {"attention.key_length": 2**31}, {}, "key_length must be at most"),
        ("llama", {"embedding_length": None}, {}, "embedding_length is missing"),
        ("llama", {"rope.dimension_count": 7}, {}, "dimension_count must be even"),
        ("llama", {"rope.dimension_count": 18}, {}, "dimension_count must be even and from 2 to the head's 16"),
        ("llama", {"rope.freq_base": "10000"}, {}, "freq_base must be a number"),
        ("llama", {"rope.freq_base": float("nan")}, {}, "freq_base must be finite"),
        ("llama", {"rope.freq_base": 0.0}, {}, "freq_base must be positive"),
        ("llama", {TYPE: "dynamic"}, {}, "scaling.type must be"),
        ("llama", {TYPE: 2}, {}, "scaling.type must be a string"),
        ("llama", {FACTOR: -2.0}, {}, "scaling.factor must be positive"),
        ("gemma3", {"rope.global.freq_base": 1e6}, {}, "gemma3.rope.global.freq_base is not a key"),
        ("llama", YARN | {"rope.scaling.yarn_attn_factor": 0.9}, {}, "yarn_attn_factor is 0.9"),
        ("llama", YARN | {"rope.scaling.yarn_ext_factor": 0.5}, {}, "yarn_ext_factor must be 1"),
        ("llama", YARN | {"rope.scaling.yarn_truncate": "no"}, {}, "yarn_truncate must be true or false"),
        ("llama", YARN | {MULTIPLIER: 0.1}, {}, "no known meaning"),
        ("deepseek2", YARN | NEEDS, {}, "yarn_log_multiplier is missing"),
        ("deepseek2", {FACTOR: 2.0} | NEEDS, {}, "must be YaRN alone"),
        ("gemma3", {WINDOW: 8, MAGNITUDE: 1.5}, {}, "attn_factor may or may not"),
        ("llama4", {WINDOW: 0}, {}, "sliding_window is 0"),
        ("exaone4", {WINDOW: 8}, {}, "unclear which layers"),
        ("qwen2vl", {}, {}, "dimension_sections is missing"),
        ("qwen2vl", {SECTIONS: [2, 2, 2, 0]}, {}, "must share out 8 pairs"),
        ("qwen2vl", {SECTIONS: [2, 2, 2, 2]}, {}, "among three axes"),
        ("qwen3vl", {SECTIONS: [2, 3, 3, 0]}, {}, "dimension_sections: .* cannot be interleaved"),
        ("qwen35", NEEDS | {"rope.section_order": "zyxt"}, {}, "section_order is 'zyxt'"),
        ("gemma4", {}, {"rope_freqs": FIXED}, "sliding_window_pattern is missing"),
        ("gemma4", NEEDS, {}, "rope_freqs.weight is missing"),
        ("phi3", {TYPE: "longrope"}, {}, "rope_factors_long.weight are missing"),
        ("phi3", {}, {"rope_factors_long": LONG}, "got rope_factors_long.weight"),
        ("llama", {}, BOTH | {"rope_freqs": FIXED}, "the divisors must be"),
        ("llama", {}, {"blk.0.rope_freqs": FIXED}, "got blk.0.rope_freqs.weight"),
        ("llama", {}, {"rope_freqs": FIXED[:7]}, "each of the 8 pairs, got 7"),
        ("llama", {}, {"rope_freqs": FIXED.astype(np.float16)}, "of type F16"),
        ("llama", {}, {"rope_freqs": FIXED - 1}, r"rope_freqs.weight\[0\] must be positive"),
        ("llama", {}, {"rope_freqs": FIXED * np.nan}, "must be finite"),
    ],
)
def test_what_is_not_certain_is_refused_by_file_and_key(tmp_path, architecture, keys, tensors, message):
    with pytest.raises(ConfigError, match=rf"model\.gguf: .*{message}"):
        Rope.from_config(write(tmp_path, architecture, keys, tensors))


def test_baichuan_7b_has_adjacent_pairs_from_the_converter(tmp_path):
    path = write(tmp_path, "baichuan", {"block_count": 32})
    assert Rope.from_config(path) == Rope(16, pairing="adjacent")
    assert read(path).permuted


def test_a_block_for_multi_token_prediction_follows_the_last_layer(tmp_path):
    path = write(tmp_path, "glm4moe", {"block_count": 3, "nextn_predict_layers": 1, "rope.freq_base": 1e6})
    assert Rope.from_config(path, layer=2) == Rope(16, 1e6)


def test_a_file_says_how_its_queries_are_scaled(tmp_path):
    assert read(write(tmp_path, "mistral3")).query_scale is None
    path = write(tmp_path, "mistral3", YARN | {"attention.temperature_scale": 0.25})
    assert read(path).query_scale.startswith("1 + 0.25 * ln(1 + floor(p / 1024)) at")
    assert "floor((p + 1) / 8192)" in read(write(tmp_path, "llama4")).query_scale


def test_a_scaling_keeps_the_pairs_of_gemma_4_still(tmp_path):
    path = write(tmp_path, "gemma4", {PATTERN: [False, False]}, {"rope_freqs": [1, 1] + [1e30] * 6})
    assert Rope.from_config(path, scaling=Linear(2)) == Rope(16, scaling=Proportional(0.25, factor=2))
