"""The cache examples. What they should give comes from stock models that read the same tokens afresh."""

import copy

import pytest
import torch

from examples import attention_sinks, reuse_document
from examples.attention_sinks import Stream
from ropekit import hf
from tests.hf.hub import TEXT, pretrained
from tests.hf.small import distance, outputs, small_model, tokens


@pytest.mark.parametrize("prompt", [1, 30])
def test_a_stream_sees_its_sinks_and_its_latest_tokens_side_by_side(prompt):
    model = small_model(num_hidden_layers=1)  # with one layer, a dropped token leaves no trace
    stream, ids = Stream(model, size=12), tokens(1, 60)
    for part in (ids[:, :prompt], *ids[:, prompt:-1].split(1, 1)):
        stream.feed(part)
        assert stream.cache.get_seq_length() <= 12
    latest = stream.cache.get_seq_length() - 4 + 1
    seen = torch.cat([ids[:, :4], ids[:, -latest:]], 1)
    assert distance(stream.feed(ids[:, -1:]), outputs(model, 0, seen)[0, -1]) < 1e-5


@torch.no_grad()
def test_in_bfloat16_a_stream_predicts_nearly_as_well_as_with_the_whole_cache():
    model, tokenizer = pretrained()
    stream, ids = Stream(copy.deepcopy(model).bfloat16(), size=40), tokenizer(TEXT, return_tensors="pt").input_ids
    stream.feed(ids[:, :41])
    stops = torch.arange(43, ids.shape[1], 2)
    streamed = torch.stack([stream.feed(ids[:, stop - 2 : stop]).float() for stop in stops])
    whole = model(ids).logits[0, stops - 1]
    ours, full = (torch.nn.functional.cross_entropy(logits, ids[0, stops]) for logits in (streamed, whole))
    assert ours < full + 0.5


def test_the_sinks_example_writes_past_its_cache(capsys):
    pretrained()
    attention_sinks.main(["--tokens", "12", "--cache-size", "20"])
    assert "After 27 tokens, the cache holds 20." in capsys.readouterr().out


@torch.no_grad()
def test_a_moved_document_is_the_document_read_at_that_offset():
    model, tokenizer = pretrained()
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    document, question = ids[:, 30:70], ids[:, 70:80]
    cached = reuse_document.read(model, document)
    for offset in (7, 30):
        cache = hf.join_caches(model, [reuse_document.read(model, ids[:, :offset]), cached])
        logits = model(question, **{reuse_document.CACHE: cache}).logits
        sees = torch.ones(offset + 50, offset + 50, dtype=torch.bool).tril()
        sees[offset : offset + 40, :offset] = False
        whole = model(torch.cat([ids[:, :offset], document, question], 1), attention_mask=sees[None, None]).logits
        assert (logits - whole[:, -10:]).abs().max() < 1e-3


def test_the_document_example_answers_at_both_offsets(capsys):
    pretrained()
    reuse_document.main()
    assert capsys.readouterr().out.count("pier 7") == 2
