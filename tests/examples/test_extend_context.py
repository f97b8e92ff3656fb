"""The example that compares scalings, on a small random model with one token for each word."""

import shutil

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from examples import extend_context
from ropekit import hf
from ropekit.scaling import Linear
from tests.hf.small import VOCABULARY, small_model, tokens

IDS = tokens(1, 301)
WORDS = " ".join(f"w{index}" for index in IDS[0].tolist())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    small_model(num_hidden_layers=1, max_position_embeddings=160).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def run(folder, file, *options):
    extend_context.main([str(file), "--model", str(folder), "-o", str(file.with_name("plot.svg")), *options])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_it_prints_the_perplexities_of_models_loaded_with_each_scaling(folder, tmp_path, capsys, encoding):
    file = tmp_path / r"$\cost$.txt"
    file.write_text(WORDS, encoding=encoding)
    run(folder, file)
    captured = capsys.readouterr()
    assert "1200/1200" in captured.err
    assert file.name in (tmp_path / "plot.svg").read_text()

    rows = [line.split() for line in captured.out.splitlines() if " to " in line]
    assert rows[-1][:3] == ["275", "to", "300"]
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 160}
    for column, keys in {3: {"rope_type": "default"}, 4: {"rope_type": "linear", "factor": 2.0}, 6: yarn}.items():
        model = AutoModelForCausalLM.from_pretrained(folder, rope_parameters=keys | {"rope_theta": 10000.0})
        losses = torch.nn.functional.cross_entropy(model(IDS).logits[0, :-1], IDS[0, 1:], reduction="none")
        expected = losses.view(12, 25).mean(1).exp().tolist()
        assert [float(row[column]) for row in rows] == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file"),
        (b"w1 w2", [], "has only 2 tokens"),
        (WORDS.encode("utf-16"), [], "not UTF-8"),
        (WORDS.encode("utf-16-le"), [], "not UTF-8"),
        (WORDS.encode(), ["--factor", "0.5"], "--factor must be more than 1"),
        (WORDS.encode(), ["--tokens", "-1"], "--tokens must be more than"),
        (WORDS.encode(), ["-o", "plot.txt"], "--output must be"),
    ],
    ids=["missing", "short", "UTF-16", "UTF-16 without a mark", "factor", "tokens", "output"],
)
def test_bad_input_is_named_and_nothing_is_written(folder, tmp_path, capsys, content, options, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        run(folder, tmp_path / "text", *options)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "plot.svg").exists()


def test_a_model_that_is_already_scaled_is_refused(folder, tmp_path, capsys):
    model = AutoModelForCausalLM.from_pretrained(folder)
    hf.set_scaling(model, Linear(2))
    model.save_pretrained(shutil.copytree(folder, tmp_path / "scaled"))
    (tmp_path / "text").write_text(WORDS)
    with pytest.raises(SystemExit):
        run(tmp_path / "scaled", tmp_path / "text")
    assert "already has a RoPE scaling" in capsys.readouterr().err
