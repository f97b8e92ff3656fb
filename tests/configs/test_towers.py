"""Every vision tower with RoPE in the installed transformers, against its own forward pass."""

import importlib
import inspect
from dataclasses import replace

import pytest

from ropekit import ConfigError, Rope
from ropekit.axes import Axial
from ropekit.configs import describe
from ropekit.configs.tables.vision import NOMIC_VISION, TOWERS
from tests.configs import peer, sweep
from tests.configs.samples import config
from tests.configs.small_towers import rotary_towers, small_config, small_tower
from tests.configs.test_published import FOLDER, contents, path_of
from tests.configs.vision_peer import TOLERANCE, error
from tests.sweeps import sampled

REFUSED = {"vjepa2": "not a rotation", "lightglue": "learned"}
READ = [name for name in rotary_towers() if name not in REFUSED]
QWEN = {"model_type": "qwen3_vl_vision", "hidden_size": 64, "num_heads": 2, "depth": 3}
EXPECTED = Rope(32, axes=Axial((8, 8)))


def test_the_table_holds_the_towers_of_transformers_and_few_are_refused():
    assert {name for name, row in TOWERS.items() if not row.refusal} == {*READ, NOMIC_VISION}
    assert len(READ) >= 0.9 * len(rotary_towers())


@pytest.mark.parametrize("model_type", sampled(READ, 3, always=("qwen3_vl_vision", "pixtral", "dinov3_vit")))
def test_a_tower_rotates_as_its_own_code_does(model_type):
    small = small_tower(model_type, rope_theta=777.0)
    rope = Rope.from_config(small.model.config, layer=2)
    assert rope.base == 777
    assert error(rope, small) < TOLERANCE
    assert len(TOWERS[model_type].coordinates.order) == small.coords.shape[1]


@pytest.mark.parametrize("model_type", READ)
def test_a_towers_defaults_are_those_of_transformers(model_type):
    saved = sweep.saved(peer.CONFIG_MAPPING[model_type]())
    bare = {key: value for key, value in saved.items() if not key.startswith("rope_") and key != "head_dim"}
    assert describe(bare).layers == describe(saved).layers
    if TOWERS[model_type].sizes:
        assert Rope.from_config({"vision_config": {"model_type": model_type}}, part="vision") == Rope.from_config(saved)


@pytest.mark.parametrize(
    "change",
    [{"pairing": "adjacent"}, {"base": 10100.0}, {"axes": Axial((7, 9))}],
    ids=lambda change: next(iter(change)),
)
def test_the_comparison_notices_a_misreading(change):
    small = small_tower("qwen3_vl_vision")
    assert error(replace(Rope.from_config(small.model.config), **change), small) > 10 * TOLERANCE


def test_a_towers_convolution_layers_have_no_rope():
    saved = sweep.saved(peer.CONFIG_MAPPING["lfm3_vl_vision"]())
    for source in (saved, saved | {"layer_types": None}):
        assert [layer.rotary_dim == 0 for layer in describe(source).layers] == [
            kind == "conv" for kind in saved["layer_types"]
        ]


@pytest.mark.parametrize("model_type", [name for name, row in TOWERS.items() if "no RoPE" in (row.refusal or "")])
def test_a_tower_that_is_refused_for_having_no_rope_rotates_nothing(model_type):
    code = importlib.import_module(peer.module_of(model_type))
    classes = {name: value for name, value in vars(code).items() if name.endswith("Attention")}
    own = [cls for name, cls in classes.items() if "Vision" in name] or classes.values()
    assert own and not any("rotary" in inspect.getsource(cls.forward) for cls in own)
    with pytest.raises(ConfigError, match="no RoPE"):
        Rope.from_config(peer.CONFIG_MAPPING[model_type]())


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_tower_that_no_rope_can_express_is_refused_whatever_the_overrides(model_type):
    with pytest.raises(ConfigError, match=REFUSED[model_type]):
        Rope.from_config(peer.CONFIG_MAPPING[model_type](), pairing="adjacent", axes=None)


@pytest.mark.parametrize(
    ("model_type", "path"),
    [
        ("qwen2_5_vl", ["vision_config"]),
        ("qwen2_5_omni", ["thinker_config", "vision_config"]),
        ("colqwen2", ["vlm_config", "vision_config"]),
        ("mistral3", ["vision_config"]),
        ("sam3_video", ["detector_config", "vision_config", "backbone_config"]),
        ("deepseek_ocr2", ["vision_config", "encoder_config"]),
        ("pe_video", ["video_config"]),
        ("chmv2", ["backbone_config"]),
    ],
)
def test_the_vision_part_of_a_larger_model_is_its_tower(model_type, path):
    whole = tower = sweep.saved(peer.CONFIG_MAPPING[model_type]())
    for key in path:
        tower = tower[key]
    description = describe(whole, part="vision")
    assert (description.part, description.family) == ("vision", tower["model_type"])
    assert description.layers == describe(tower).layers


@pytest.mark.parametrize("inner_type", [None, "qwen3_vl", "qwen3_vl_vision"])
def test_a_tower_may_have_its_larger_models_type_or_none(inner_type):
    tower = QWEN | {"model_type": inner_type}
    whole = {"model_type": "qwen3_vl", "text_config": config("qwen3_vl_text", head_dim=128), "vision_config": tower}
    assert Rope.from_config(whole, part="vision", layer=2) == EXPECTED
    assert Rope.from_config(whole).head_dim == Rope.from_config(whole, part="text").head_dim == 128
    assert not inner_type or Rope.from_config(tower) == EXPECTED


def test_mistrals_own_format_has_pixtrals_frequencies_and_adjacent_pairs():
    tower = {"hidden_size": 64, "num_attention_heads": 2, "rope_theta": 1e4}
    params = {"dim": 256, "n_heads": 4, "hidden_dim": 512, "vision_encoder": tower}
    assert Rope.from_config(params, part="vision") == Rope.from_config(
        tower | {"model_type": "pixtral"}, pairing="adjacent"
    )


def test_the_pairing_alone_keeps_a_towers_axes():
    dino = small_config("dinov3_vit")
    assert Rope.from_config(dino, pairing="half") == Rope.from_config(dino)


def test_a_tower_whose_file_names_another_models_type_is_read_as_its_own():
    clip = {"model_type": "clip_vision_model", "hidden_size": 1280, "num_attention_heads": 16, "rope_mode": "3d"}
    minimax = {"model_type": "minimax_m3_vl", "vision_config": clip}
    assert Rope.from_config(minimax, part="vision") == Rope(80, rotary_dim=78, axes=Axial((13, 13, 13)))


def test_nomics_vision_model_has_timms_rope_and_not_that_of_its_text_model():
    nomic = {"model_type": "nomic_bert", "img_size": 224, "n_embd": 128, "n_head": 4, "use_rotary_pos_emb": True}
    nomic |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 0, "rotary_emb_interleaved": False}
    assert Rope.from_config(nomic) == Rope.from_config(nomic, part="vision") == replace(EXPECTED, pairing="adjacent")


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        (QWEN, {"part": "text"}, "no text layers"),
        (config("qwen2_vl"), {"part": "vision"}, "has no vision_config"),
        ({"vision_config": {"model_type": "siglip_vision_model"}}, {"part": "vision"}, "no RoPE"),
        ({"vision_config": {"model_type": "mystery"}}, {"part": "vision"}, "model_type is 'mystery'.*by hand"),
        ({"model_type": "mystery", "vision_config": QWEN}, {}, "part='vision'"),
        (config("mystery", rope_theta=100, patch_size=16), {"pairing": "half"}, "pairing= and axes="),
        (config("mystery", rope_parameters={"rope_type": "axial"}), {"pairing": "half"}, "pairing= and axes="),
        (QWEN | {"rope_thetha": 100}, {}, "meant rope_theta"),
        (QWEN | {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor is 0.5"),
        (QWEN | {"rope_parameters": {"partial_rotary_factor": 0.5}}, {}, "partial_rotary_factor is 0.5"),
        (QWEN | {"rope_parameters": {"rope_type": "linear", "factor": 2}}, {}, "no such scaling"),
        (QWEN | {"per_layer_config": {"1": {"head_dim": 16}}}, {}, "per_layer_config"),
        (QWEN | {"head_dim": 30}, {}, "multiple of 4"),
        (QWEN | {"head_dim": 10**9}, {}, "at most 65,536"),
        (QWEN | {"depth": 10**9}, {}, "at most 4,096"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(source, keywords, message):
    with pytest.raises(ConfigError, match=message):
        Rope.from_config(source, **keywords)


def test_an_unknown_tower_is_read_with_its_pairing_and_axes():
    source = config("mystery", head_dim=32, rope_theta=1e4, patch_size=16)
    assert Rope.from_config(source, pairing="half", axes=Axial((8, 8))) == EXPECTED


@pytest.mark.parametrize("keywords", [{"part": "audio"}, {"head_dim": 10**9}])
def test_a_bad_part_or_an_absurd_head_is_the_callers_error(keywords):
    with pytest.raises(ValueError, match=f"^{next(iter(keywords))} must be"):
        Rope.from_config(QWEN, **keywords)


@pytest.mark.skipif(not FOLDER, reason="ROPEKIT_TEST_CONFIGS names no folder of published configs")
@pytest.mark.parametrize(
    "name",
    [
        *("devstral-small-2-24b", "gemma-4-26b-a4b", "glm-4.1v-9b", "llama-4-scout", "qwen2-vl-7b", "qwen2.5-vl-7b"),
        *("qwen3-vl-2b", "qwen3.5-27b"),
    ],
)
def test_a_published_tower_is_read_as_transformers_reads_it(name):
    assert (
        describe(path_of(name), part="vision").layers == describe(peer.config_of(contents(name)).vision_config).layers
    )
