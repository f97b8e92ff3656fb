import doctest
import inspect
from importlib import import_module

import pytest

import ropekit
from tests.processes import ROOT

SOURCE = ROOT / "src"
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
    for path in SOURCE.rglob("*.py")
    if ">>>" in path.read_text(encoding="utf-8")
)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(import_module(name))
    assert results.attempted
    assert not results.failed


def test_every_public_function_and_constructor_has_an_example():
    found = [getattr(ropekit, name) for name in (*ropekit.__all__, "hf", "diffusers", "tables")]
    found += [getattr(module, name) for module in found if inspect.ismodule(module) for name in module.__all__]
    found += [getattr(ropekit.Rope, name) for name in vars(ropekit.Rope) if name[0] != "_" or name == "__call__"]
    results = ("ConfigError", "PatchError", "Report", "Shard", "Diagnosis")  # which users get, and do not make
    lacking = [
        f.__name__ for f in found if callable(f) and f.__name__ not in results and ">>>" not in (f.__doc__ or "")
    ]
    assert lacking == []
