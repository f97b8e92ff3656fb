"""The C port is compiled, run on the vectors and checked, as it stands and with bugs planted in it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cli.running import GEMMA, LLAMA3, LONGROPE, QWEN_VL, YARN, folder, run
from tests.processes import ROOT

COMPILER = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
pytestmark = pytest.mark.skipif(COMPILER is None, reason="no C compiler (cc, gcc or clang) is installed")
CODE = (ROOT / "examples/port.c").read_text()
LONG = {"max_position_embeddings": 2**17, "head_dim": 64}


def compiled(code, path):
    subprocess.run([COMPILER, "-x", "c", "-", "-o", path, "-lm"], input=code, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    return compiled(CODE, tmp_path_factory.mktemp("port") / "port")


def checked(port, *options, layer=(), kind=()):
    Path("rope.json").write_text(run("show", "config.json", "--json", *options).out)
    assert run("vectors", "config.json", "-o", "v.safetensors", *options, *layer).status == 0
    subprocess.run([port, "rope.json", "v.safetensors", "out.bin", *kind], check=True)
    dumps = ("--before", "v.safetensors", "--after", "out.bin", "--dtype", "float32")
    return run("check", "config.json", *dumps, "--exact", *options, *layer)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        (LONG | {"rope_scaling": LLAMA3, "rope_theta": 5e5}, ""),
        (LONG | {"rope_scaling": YARN}, ""),
        ({"rope_scaling": LONGROPE}, "--length 4096"),
        ({}, f"--length {2**31}"),
        ({}, "--pairing adjacent --rotary-start 4 --rotary-dim 8"),
        (QWEN_VL, ""),
        ({}, "--axes PerPair((1,2,1,2,1,2,0,0))"),
        ({}, "--pairing half_per_axis --axes Axial((3,5)) --scaling Linear(0.16) --length 256"),
    ],
    ids=["llama3", "yarn", "longrope", "farthest", "slice", "sections", "per pair", "fractions"],
)
def test_the_c_port_is_exact(port, tmp_path, monkeypatch, changes, options):
    monkeypatch.chdir(folder(tmp_path, **changes))
    assert (result := checked(port, *options.split())).status == 0, result


def test_the_c_port_takes_each_kind_of_layer(port, tmp_path, monkeypatch):
    monkeypatch.chdir(folder(tmp_path, **GEMMA))
    assert checked(port, layer=("--layer", 5), kind="1").status == 0
    assert "the RoPE of layers 0-4, 6-10" in checked(port, layer=("--layer", 5)).out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("double angle", "float angle", "It is not exact from position"),
        ('"half") == 0', '"half") != 0', "It pairs neighbours"),
        ("= a * s + b * c", "= head[rope->first[i]] * s + b * c", "the other's new value"),
        ("coordinates[t * rope->axes + rope->axis[i]]", "t % (tokens / 2)", "ignores positions"),
    ],
    ids=["float angles", "pairing", "overwritten input", "positions"],
)
def test_a_bug_in_the_c_port_is_named(tmp_path, monkeypatch, old, new, words):
    monkeypatch.chdir(folder(tmp_path, rope_theta=5e5))
    assert CODE.count(old) == 1
    result = checked(compiled(CODE.replace(old, new), tmp_path / "port"))
    assert (result.status, words in " ".join(result.out.split())) == (1, True), result


def test_the_commands_in_the_docs_print_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    page = (ROOT / "docs/ports.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    steps = re.findall(r"^\$ ([^>\n]*)(?:> (.*))?\n((?:(?!\$ |```).*\n)*)", page, re.MULTILINE)
    assert steps
    for line, redirected, printed in steps:
        program, *arguments = line.split()
        if redirected:
            Path(redirected).write_text(run(*arguments).out)
        elif program == "ropekit":
            assert run(*arguments)[1:] == (printed, "")
        else:
            subprocess.run([COMPILER if program == "cc" else program, *arguments], check=True)
