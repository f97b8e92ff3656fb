from xml.etree import ElementTree

import numpy as np
import pytest

from ropekit.cli.options import load
from ropekit.cli.plot import draw
from tests.cli.running import DYNAMIC, GEMMA, LLAMA3, SMOLLM3, folder, refusal, run
from tests.configs.gguf_files import write
from tests.diagnosis.ports import peer_frequencies


def labels(*sources):
    return [text.get_text() for text in draw([load(str(source)) for source in sources], None).legends[0].get_texts()]


def test_the_lines_are_the_wavelengths_of_transformers_and_their_mean_score(tmp_path):
    left, right = draw([load(str(folder(tmp_path, rope_scaling=LLAMA3)))], None).axes
    scaled, unscaled, trained = (line.get_ydata() for line in left.lines)
    frequencies = peer_frequencies(16, **LLAMA3)[0]
    np.testing.assert_allclose(scaled, 2 * np.pi / frequencies, rtol=1e-6)
    np.testing.assert_allclose(unscaled, 2 * np.pi / peer_frequencies(16)[0], rtol=1e-6)
    assert trained[0] == 1024

    distances, scores = right.lines[0].get_data()
    assert (distances[0], distances[-1]) == (1, 4096)
    steps = np.linspace(-6, 6, 20001)
    for distance, score in zip(distances[::57], scores[::57], strict=True):
        raw = np.cos(np.outer(distance * (1 + steps / 4), frequencies)).mean(axis=1)
        assert score == pytest.approx(np.average(raw, weights=np.exp(-(steps**2) / 2)), abs=1e-6)


def test_each_rope_of_each_model_gets_a_line(tmp_path):
    sources = [folder(tmp_path, name, **changes) for name, changes in {"g": GEMMA, "s": SMOLLM3}.items()]
    assert labels(*sources, folder(tmp_path, "d", rope_scaling=DYNAMIC) / "config.json") == [
        "g, sliding_attention: base 10,000",
        "g, full_attention: base 1,000,000, Linear scaling",
        "s: base 10,000",
        "d: base 10,000, DynamicNTK scaling at 4,096 tokens",
    ]


def test_sources_of_one_name_are_told_apart(tmp_path):
    assert len(set(labels(*(folder(folder(tmp_path, name)) for name in "ab")))) == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF")])
def test_the_name_chooses_the_format(tmp_path, name, start):
    still = write(tmp_path, tensors={"rope_freqs": [1, 1] + [1e30] * 6})
    assert run("plot", still, "-o", tmp_path / name) == (0, "", "")
    assert (tmp_path / name).read_bytes().startswith(start)


def test_names_are_drawn_as_text(tmp_path):
    output = tmp_path / "a.svg"
    assert run("plot", folder(tmp_path, "_$\\frac{$<b>\x1b"), "-o", output).status == 0
    assert ElementTree.parse(output).getroot().tag.endswith("svg")
    assert r"_$\frac{$&lt;b&gt;\x1b: base" in output.read_text()


@pytest.mark.parametrize(
    ("output", "words"),
    [("absent/a.png", "absent does not exist"), ("a", "must end in"), ("model/config.json", "must end in")],
)
def test_a_bad_output_is_named_and_nothing_is_written(tmp_path, output, words):
    source = folder(tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert words in refusal("plot", source, "-o", tmp_path / output)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_bad_source_leaves_the_old_picture(tmp_path):
    output = tmp_path / "a.png"
    output.write_text("old")
    assert "absent.json" in refusal("plot", folder(tmp_path), tmp_path / "absent.json", "-o", output)
    assert output.read_text() == "old"
