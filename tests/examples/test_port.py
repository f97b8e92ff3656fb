"""The C port is compiled, run on the vectors and checked, as it stands and with bugs planted in it."""

import re
import shutil
import subprocess

import pytest

from tests.cli.running import folder, run
from tests.processes import ROOT

COMPILER = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
needs_compiler = pytest.mark.skipif(COMPILER is None, reason="no C compiler (cc, gcc or clang) is installed")


@needs_compiler
@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ("", "", 0, "No problem found"),
        ("+ i, *b = a + pairs", "+ 2 * i, *b = a + 1", 1, "It pairs neighbours"),
        ("-2.0f * i", "-1.0f * i", 1, "-i / rotary_dim"),
        ("second = *a * s", "second = first * s", 1, "the other's new value"),
        ("positions[t] *", "t % 16 *", 1, "ignores positions"),
    ],
    ids=["right", "pairing", "exponent", "overwritten input", "positions"],
)
def test_the_c_port_is_checked_from_its_output(tmp_path, monkeypatch, old, new, status, words):
    monkeypatch.chdir(folder(tmp_path, rope_theta=5e5))
    code = (ROOT / "examples/port.c").read_text()
    assert not old or code.count(old) == 1
    subprocess.run([COMPILER, "-x", "c", "-", "-o", "port", "-lm"], input=code.replace(old, new), text=True, check=True)
    assert run("vectors", "config.json", "-o", "vectors.safetensors").status == 0
    subprocess.run(["./port", "vectors.safetensors", "out.bin", "500000"], check=True)
    result = run("check", "config.json", "--before", "vectors.safetensors", "--after", "out.bin", "--dtype", "float32")
    assert (result.status, words in " ".join(result.out.split())) == (status, True), result


@needs_compiler
def test_the_commands_in_the_docs_print_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    page = (ROOT / "docs/ports.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", page, re.MULTILINE)
    assert len(steps) == 4
    for line, printed in steps:
        program, *arguments = line.split()
        if program == "ropekit":
            assert run(*arguments)[1:] == (printed, "")
        else:
            subprocess.run([COMPILER if program == "cc" else program, *arguments], check=True)
