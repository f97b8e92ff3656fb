"""The options of every command that reads a model, and the advice that names them."""

import json
import re
from pathlib import Path

import huggingface_hub
import pytest

from ropekit import Rope
from ropekit.axes import Axial
from ropekit.scaling import Llama3, PerAxis
from tests.cli.running import LLAMA, QWEN_VL, UNKNOWN, folder, refusal, run


def shown_rope(*arguments):
    status, out, err = run("show", *arguments, "--json")
    assert (status, err) == (0, "")
    return json.loads(out)["kinds"][0]["rope"]


def test_every_argument_of_rope_has_an_option(tmp_path):
    scaling, axes = PerAxis((Llama3(8, 8192, low_freq_factor=2), None)), Axial((4, 8))
    rope = Rope(32, 5e5, rotary_dim=24, rotary_start=8, pairing="half_per_axis", scaling=scaling, axes=axes)
    options = "--head-dim 32 --base 5e5 --rotary-dim 24 --rotary-start 8 --pairing half_per_axis --axes Axial([4,8])"
    assert shown_rope(folder(tmp_path), *options.split(), "--scaling", repr(scaling)) == repr(rope)


def test_none_removes_a_scaling(tmp_path):
    source = folder(tmp_path, rope_scaling={"rope_type": "linear", "factor": 2})
    assert {shown_rope(source, "--scaling", word) for word in ("None", "none")} == {repr(Rope(16))}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("llama3", "cannot read 'llama3'"),
        ("Llama3(8, 8192", "cannot read"),
        ("Linear(2 + 2)", "cannot read"),
        ("Linear(*[2])", "cannot read"),
        ("Sections((4, 4))", "Sections is not known"),
        ("Linear(open('ran', 'w'))", "open is not known"),
        ("Llama3(8)", "trained_length"),
        ("Linear(-1)", "factor must be positive"),
        ("Divisors([1, 2])", "each of the 8 pairs"),
    ],
)
def test_a_bad_expression_is_refused_and_never_run(tmp_path, monkeypatch, text, words):
    monkeypatch.chdir(tmp_path)
    assert words in refusal("show", folder(tmp_path), "--scaling", text)
    assert not Path("ran").exists()


def test_advice_can_be_followed_in_the_shell(tmp_path):
    params = {"dim": 64, "n_heads": 4, "n_layers": 2, "rope_theta": 5e5, "use_scaled_rope": True}
    (tmp_path / "params.json").write_text(json.dumps(params))
    advice = re.search(r"scaling=(Llama3.*?\))", refusal("show", tmp_path))[1]
    assert "Llama3(factor=8.0" in shown_rope(tmp_path, "--scaling", advice)
    line = refusal("show", folder(tmp_path, head_dim=None, **UNKNOWN), "--pairing", "half")
    assert ("pass head_dim=" in line, "--head-dim" in line) == (True, True)


def test_any_assignment_of_pairs_to_axes_is_read_shown_and_compared(tmp_path):
    source, option = folder(tmp_path), ("--axes", "PerPair((1, 2, 1, 2, 1, 2, 0, 0))")
    assert "PerPair(0: pairs 6-7; 1: pairs 0, 2, 4; 2: pairs 1, 3, 5)" in run("show", source, *option).out
    kind = json.loads(run("show", source, "--json", *option).out)["kinds"][0]
    assert kind["pair_axes"] == [1, 2, 1, 2, 1, 2, 0, 0]
    assert shown_rope(source, "--axes", kind["axes"]) == kind["rope"]
    parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    ernie = folder(tmp_path, "ernie", model_type="ernie4_5_vl_moe_text", rope_parameters=parameters)
    assert "; pairs 0-1, 3, 6-7 differ" in run("diff", ernie, folder(tmp_path, "qwen", **QWEN_VL)).out


def test_revision_and_subfolder_reach_the_sources_that_can_have_them(tmp_path, monkeypatch):
    inner, asked = folder(folder(tmp_path, "outer"), "inner", rope_theta=7e4), []

    def download(hub_id, name, *, revision, subfolder):
        asked.append((hub_id, revision, subfolder))
        return inner / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert shown_rope(inner.parent, "--subfolder", "inner") == repr(Rope(16, 7e4))
    assert run("diff", "owner/model", inner / "config.json", "--revision", "v2", "--subfolder", "text").status == 0
    assert set(asked) == {("owner/model", "v2", "text")}
    assert "for Hub ids only" in refusal("diff", inner, inner, "--revision", "v2")


@pytest.mark.parametrize("command", [["show"], ["show", "--json"], ["plot", "-o", "a.png"], ["vectors", "-o", "a.npz"]])
def test_a_scaling_that_overflows_is_an_error(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(LLAMA | {"rope_scaling": {"rope_type": "dynamic", "factor": 1e308}}))
    assert "overflows float64 at a length of" in refusal(*command, "config.json", "--length", 100_000)


def test_a_missing_argument_is_bad_input():
    assert run("diff").status == 2
