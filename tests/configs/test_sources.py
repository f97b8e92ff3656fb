"""Files, folders and Hub ids, and files as people save them."""

import json
import re
import subprocess
import sys

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from ropekit import ConfigError, Rope
from ropekit.configs import describe
from ropekit.scaling import Llama3
from tests.configs.samples import LLAMA3, config

CONFIG = config(rope_theta=500000.0, rope_scaling=LLAMA3)
TEXT = json.dumps(CONFIG, indent=2)
EXPECTED = Rope(64, 500000, scaling=Llama3(8, 8192))


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(TEXT)
    return path


def test_a_file_and_its_folder_give_the_same_rope_by_any_kind_of_path(file, monkeypatch):
    monkeypatch.chdir(file.parent.parent)
    monkeypatch.setenv("HOME", str(file.parent))
    relative = f"{file.parent.name}/config.json"
    for source in (file, str(file), file.parent, f"{file.parent}/", relative, "~/config.json"):
        assert Rope.from_config(source) == EXPECTED


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace(".0", "").encode(),
        TEXT.replace("8192", "8192.0").replace("500000.0", "5E5").encode(),
        TEXT.replace("llama3", "Llama3").replace('"llama"', '"LLAMA"').encode(),
        TEXT.replace("{", '{"rope_parameters": null, "note": "é", "note": 1, "limit": Infinity,', 1).encode(),
        TEXT.replace("{", '{"rope_parameters": {}, "rope_theta": 500000,', 1).encode(),
    ],
)
def test_another_way_to_save_the_file_gives_the_same_rope(file, data):
    file.write_bytes(data)
    assert Rope.from_config(file) == EXPECTED


@pytest.mark.parametrize("empty", [None, {}, {"rope_type": "default"}, {"type": None}])
def test_an_empty_rope_scaling_is_no_scaling(empty):
    assert Rope.from_config(config(rope_scaling=empty)) == Rope(64)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{\n  "model_type": "llama"\n  "head_dim": 64\n}', "line 3, column 3"),
        (b"", "line 1, column 1"),
        (b"[1, 2]", "holds a list"),
        (b'{"name": "\xe9"}', "byte 10 is not UTF-8"),
        (b"[" * 200_000, "nested too deeply"),
        (TEXT.replace("500000.0", '"500000"').encode(), "rope_theta is '500000', but must be a number"),
        (TEXT.replace("{", '{"rope_scaling": null,', 1).encode(), "rope_scaling appears twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_place(file, data, message):
    file.write_bytes(data)
    with pytest.raises(ConfigError, match=f"{re.escape(str(file))}: .*{message}"):
        Rope.from_config(file)


def test_a_file_may_have_16_mib_and_no_more(file):
    file.write_text(TEXT.ljust(16 * 2**20))
    assert Rope.from_config(file) == EXPECTED
    file.write_text(TEXT.ljust(16 * 2**20 + 1))
    with pytest.raises(ConfigError, match="16 MiB"):
        Rope.from_config(file)


def test_a_missing_file_is_named_and_not_sought_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args, **options: pytest.fail("asked the Hub"))
    for source in (tmp_path, tmp_path / "config.json", "model/config.json", "./owner/name", "a/b/c", "model"):
        with pytest.raises(ConfigError, match=rf"{re.escape(str(source).removeprefix('./'))}.*: No such file"):
            Rope.from_config(source)


@pytest.mark.parametrize("source", [None, 5, b"config.json", [CONFIG]])
def test_a_source_of_another_type_is_a_type_error(source):
    with pytest.raises(TypeError, match="source must be"):
        Rope.from_config(source)


def test_a_hub_id_fetches_the_config_alone_unless_it_is_a_local_folder(file, monkeypatch):
    asked = []
    monkeypatch.chdir(file.parent)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args, **options: asked.append(args) or str(file))
    assert Rope.from_config("owner/model-1.5") == EXPECTED
    (file.parent / "owner/model-1.5").mkdir(parents=True)
    (file.parent / "owner/model-1.5/config.json").write_text(json.dumps(config()))
    assert Rope.from_config("owner/model-1.5") == Rope(64)
    assert asked == [("owner/model-1.5", "config.json")]


PARAMS = {"dim": 256, "n_heads": 4, "n_layers": 2, "rope_theta": 1e6}


def test_params_json_is_read_as_a_file_and_in_a_folder_that_has_no_config_json(file):
    params = file.with_name("params.json")
    params.write_text(json.dumps(PARAMS))
    assert Rope.from_config(file.parent) == EXPECTED
    file.unlink()
    assert Rope.from_config(params) == Rope.from_config(file.parent) == Rope(64, 1e6, pairing="adjacent")


def test_a_subfolder_is_looked_for_in_a_folder(file):
    assert Rope.from_config(file.parent.parent, subfolder=file.parent.name) == EXPECTED
    with pytest.raises(ConfigError, match="absent: No such file"):
        Rope.from_config(file.parent, subfolder="absent")


@pytest.mark.parametrize("keywords", [{"revision": "main"}, {"subfolder": "text"}, {"revision": 1}, {"subfolder": 1}])
def test_a_revision_or_subfolder_that_cannot_apply_is_the_callers_error(file, keywords):
    for source in (file, CONFIG):
        with pytest.raises((ValueError, TypeError), match=f"^{next(iter(keywords))} "):
            Rope.from_config(source, **keywords)


@pytest.mark.parametrize("absence", [EntryNotFoundError, LocalEntryNotFoundError])
def test_the_hub_is_asked_for_params_json_only_if_it_says_that_config_json_is_absent(file, monkeypatch, absence):
    def download(hub_id, name, revision, subfolder):
        assert (hub_id, revision, subfolder) == ("owner/name", "v2", "original")
        if name != "params.json":
            raise absence("absent")
        return str(file)

    file.write_text(json.dumps(PARAMS))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    if absence is EntryNotFoundError:
        assert (
            describe("owner/name", revision="v2", subfolder="original").origin == "owner/name@v2/original/params.json"
        )
    else:
        with pytest.raises(ConfigError, match=r"no config\.json: absent"):
            Rope.from_config("owner/name", revision="v2", subfolder="original")


def test_a_hub_that_fails_or_is_not_installed_is_reported(monkeypatch):
    def fail(*args, **options):
        raise OSError("gated")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(ConfigError, match=r"owner/name: no such file or folder.*gated"):
        Rope.from_config("owner/name")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ConfigError, match="pip install huggingface_hub"):
        Rope.from_config("owner/name")


def test_a_model_on_the_hub():
    try:
        rope = Rope.from_config("HuggingFaceTB/SmolLM2-135M-Instruct")
    except ConfigError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            pytest.skip(f"the Hub cannot be reached: {error.__cause__}")
        raise
    assert rope == Rope(64, 100000)


def test_reading_imports_no_framework_and_runs_no_code_of_the_model(file):
    file.write_text(json.dumps(CONFIG | {"auto_map": {"AutoConfig": "configuration.Config"}}))
    (file.parent / "configuration.py").write_text("raise SystemExit('ran the code of the model')")
    program = (
        "import sys, ropekit; print(ropekit.Rope.from_config(sys.argv[1]).base, "
        "*{'torch', 'transformers', 'numba', 'huggingface_hub'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", program, file.parent], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["500000.0"]
