"""Each known transformer of diffusers, against its own forward pass."""

import inspect
import json
from pathlib import Path

import pytest

from ropekit import ConfigError, Rope
from ropekit.axes import Axial
from ropekit.configs import describe
from ropekit.configs.tables.vision import DIFFUSION
from tests.configs.small_diffusers import model_class, rotary_models, small_transformer
from tests.configs.test_remote_code import FOLDER, published
from tests.configs.vision_peer import TOLERANCE, error
from tests.sweeps import sampled

READ = sorted(name for name, row in DIFFUSION.items() if not row.refusal and name != "WanModel")  # Wan's own class
FLUX = {"_class_name": "FluxTransformer2DModel", "attention_head_dim": 32, "axes_dims_rope": [8, 12, 12]}
EXPECTED = Rope(32, pairing="adjacent", axes=Axial((4, 6, 6)))


def defaults(name):
    parameters = inspect.signature(model_class(name).__init__).parameters
    return {key: parameter.default for key, parameter in parameters.items() if key != "self"}


def test_every_model_of_diffusers_that_speaks_of_rope_has_a_row():
    assert {"FluxTransformer2DModel", "StableAudioDiTModel"} <= set(rotary_models()) <= set(DIFFUSION)


@pytest.mark.parametrize("name", sampled(READ, 4, always=("FluxTransformer2DModel", "WanTransformer3DModel")))
def test_a_transformer_rotates_as_its_own_code_does(name):
    base = {key: 777 for key in defaults(name) if key in ("rope_theta", "rope_base", "theta")}
    small = small_transformer(name, **base)
    assert error(Rope.from_config(small.model), small) < TOLERANCE
    assert len(describe(small.model).coordinates.order) == small.coords.shape[1]
    assert DIFFUSION[name].fixed_base == (not base)


# HiDream's default axes do not fit its own head, so its config must state them.
@pytest.mark.parametrize("name", [name for name in READ if name != "HiDreamImageTransformer2DModel"])
def test_missing_keys_take_the_defaults_of_diffusers(name):
    bare = {"_class_name": name, "use_rotary_positional_embeddings": True}
    assert describe(bare).layers == describe(defaults(name) | bare).layers


@pytest.mark.parametrize("name", [name for name, row in DIFFUSION.items() if row.refusal == "which has no RoPE"])
def test_a_model_that_is_refused_for_having_no_rope_has_none(name):
    assert "rotary" not in inspect.getsource(model_class(name)).lower()
    with pytest.raises(ConfigError, match="no RoPE"):
        Rope.from_config({"_class_name": name})


def test_a_pipelines_folder_gives_its_transformer(tmp_path):
    for name in ("transformer", "transformer_2"):
        (tmp_path / name).mkdir()
    (tmp_path / "transformer/config.json").write_text(json.dumps(FLUX))
    (tmp_path / "transformer_2/config.json").write_text(json.dumps(FLUX | {"axes_dims_rope": [16, 8, 8]}))
    assert Rope.from_config(tmp_path) == Rope.from_config(tmp_path / "transformer", part="vision", layer=30) == EXPECTED
    assert Rope.from_config(tmp_path, subfolder="transformer_2").axes == Axial((8, 4, 4))


def test_a_built_models_config_names_no_class_so_the_model_is_asked_for():
    model = small_transformer("WanTransformer3DModel").model
    with pytest.raises(ConfigError, match="pass the model itself"):
        Rope.from_config(model.config, pairing="adjacent")
    assert Rope.from_config(type(model).from_config(model.config | {"_class_name": ""}).config) == Rope.from_config(
        model
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"axes_dims_rope": [8, 12, 14]}, "axes_dims_rope.*add up to the head's 32"),
        ({"axes_dims_rope": [7, 13, 12]}, "axes_dims_rope.*even"),
        ({"axes_dim_rope": [16, 8, 8]}, "meant axes_dims_rope"),
        ({"rope_theta": 500}, "rope_theta is 500"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        ({"_class_name": "CogVideoXTransformer3DModel"}, "use_rotary_positional_embeddings.*no RoPE"),
        ({"_class_name": "MochiTransformer3DModel"}, "learned"),
        ({"_class_name": "NewTransformer2DModel"}, "'NewTransformer2DModel', an unknown model.*axes="),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        Rope.from_config(FLUX | keys)


@published
@pytest.mark.parametrize(("name", "pairs"), [("flux.1-dev", (8, 28, 28)), ("wan2.2", (22, 21, 21))])
def test_a_published_transformer(name, pairs):
    rope = Rope.from_config(Path(FOLDER, f"{name}-transformer.json"))
    assert rope == Rope(128, pairing="adjacent", axes=Axial(pairs))
