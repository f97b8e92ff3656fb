import re
import sys
from types import ModuleType

import pytest

import ropekit
from tests.hf.hub import pretrained
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


# A page's examples build on each other, but each of the README's stands alone.
RUNS = {f"README.md, {i}": [code] for i, code in enumerate(examples(PAGES[0]))}
RUNS |= {page.name: examples(page) for page in PAGES[1:] if examples(page)}


@pytest.mark.parametrize("name", RUNS)
def test_a_pages_examples_run_from_top_to_bottom(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", ModuleType("example"))
    for code in RUNS[name]:
        for model in re.findall(r"HuggingFaceTB/[\w-]+", code):
            pretrained(model)  # skips without the hub
        exec(compile(code, name, "exec"), vars(sys.modules["example"]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for target in re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text(encoding="utf-8")


def test_the_reference_names_everything_that_is_public():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    members = [getattr(ropekit, name) for name in (*ropekit.__all__, "diffusers", "hf", "tables", "torch_ops")]
    names = [*ropekit.__all__, *(name for member in members for name in getattr(member, "__all__", ()))]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
