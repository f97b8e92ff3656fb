"""Vision towers and diffusion transformers have axes and coordinates, and no length."""

import json

import numpy as np

from ropekit.cli.options import load
from ropekit.cli.plot import draw
from tests.cli.running import QWEN_VL, folder, refusal, run

FLUX = {"_class_name": "FluxTransformer2DModel", "model_type": None, "attention_head_dim": 16}
FLUX |= {"axes_dims_rope": [4, 6, 6], "head_dim": None, "num_hidden_layers": None, "max_position_embeddings": None}
WITH_TOWER = QWEN_VL | {"vision_config": {"embed_dim": 32, "num_heads": 2}}


def test_part_chooses_the_tower_for_every_command(tmp_path):
    source, vision, vectors = folder(tmp_path, **WITH_TOWER), ("--part", "vision"), tmp_path / "v.npz"
    text, tower = (json.loads(run("show", source, "--json", *part).out) for part in ((), vision))
    assert (text["part"], text["kinds"][0]["axes"]) == ("text", "Sections(pairs=(2, 3, 3))")
    assert (tower["coordinates"]["order"], tower["kinds"][0]["axes"]) == (["row", "column"], "Axial(pairs=(4, 4))")
    other = folder(tmp_path, "other", **WITH_TOWER | {"rope_theta": 5e5})
    assert [run("diff", source, other, *part).status for part in ((), vision)] == [1, 0]
    assert run("plot", source, "-o", tmp_path / "a.svg", *vision).status == 0
    assert "2 axes" in (tmp_path / "a.svg").read_text()
    assert run("vectors", source, "-o", vectors, *vision).status == 0
    assert run("check", source, "--before", vectors, "--after", f"{vectors}:expected", *vision).status == 0


def test_a_diffusion_transformer_is_shown_by_its_coordinates(tmp_path):
    source = folder(tmp_path, **FLUX)
    out = run("show", source).out
    assert ("  coordinates       (" in out, "Axial(pairs=(2, 3, 3))" in out, "trained length" in out) == (
        True,
        True,
        False,
    )
    assert "part='vision'" in refusal("show", source, "--part", "text")

    left, right = draw([load(str(source))], None).axes
    assert np.flatnonzero(np.isnan(left.lines[0].get_ydata())).tolist() == [2, 6]  # a line for each axis
    assert right.lines[0].get_xdata()[-1] == 256


def test_the_order_of_the_coordinates_is_a_difference(tmp_path):
    tower = {"num_hidden_layers": None, "max_position_embeddings": None}
    a, b = (folder(tmp_path, name, model_type=name, **tower) for name in ("gemma4_vision", "pixtral"))
    assert "coordinates: (column, row) against (row, column)" in run("diff", a, b).out
