"""The cache examples. What they should give comes from stock models that read the same tokens afresh."""

import copy

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from examples import attention_sinks, reuse_document
from examples.attention_sinks import Stream
from ropekit import hf
from tests.hf.hub import TEXT, pretrained
from tests.hf.small import distance, outputs, small_model, tokens


def patched(stock):
    model = copy.deepcopy(stock)
    hf.patch(model)
    return model


@pytest.mark.parametrize("prompt", [1, 3, 30])
def test_a_stream_sees_its_sinks_and_its_window_side_by_side(prompt):
    stock = small_model(num_hidden_layers=1)  # with one layer, a dropped token leaves no trace
    stream, ids = Stream(patched(stock), sinks=4, window=8), tokens(1, 100)
    for part in (ids[:, :prompt], *ids[:, prompt:].split(1, 1)):
        logits = stream.feed(part)
    assert distance(logits, outputs(stock, 0, torch.cat([ids[:, :4], ids[:, -9:]], 1))[0, -1]) < 1e-5


def test_in_bfloat16_a_long_stream_keeps_its_size_and_its_accuracy():
    model, tokenizer = pretrained(dtype=torch.bfloat16)
    hf.patch(model)
    stream, ids = Stream(model, sinks=4, window=28), tokenizer(TEXT, return_tensors="pt").input_ids
    stream.feed(ids[:, :33])
    size, losses = stream.nbytes(), []
    for index in range(33, ids.shape[1] - 1):
        losses.append(-stream.feed(ids[:, index : index + 1]).float().log_softmax(0)[ids[0, index + 1]])
        assert stream.nbytes() == size

    # The peer moves the same pristine keys in float64, with the stock model's tables and rotation.
    hf.unpatch(model)
    reference = type(model.model.rotary_emb)(model.config)
    cos, sin = reference(torch.zeros(1, dtype=torch.float64), torch.tensor([[stream.position - 32]]))
    for layer, pristine in zip(stream.cache.layers, stream.pristine, strict=True):
        truth, _ = apply_rotary_pos_emb(pristine.double(), pristine.double(), cos, sin)
        assert (layer.keys[:, :, :4] - truth).norm() < 2**-8 * truth.norm()  # one rounding
    # A window of the same size without sinks costs more than a nat.
    with torch.no_grad():
        full = torch.nn.functional.cross_entropy(model(ids).logits[0, 33:-1].float(), ids[0, 34:])
    assert torch.stack(losses).mean() < full + 0.5


def test_the_sinks_example_writes_past_its_cache(capsys):
    pretrained()
    attention_sinks.main(["--tokens", "130"])
    assert "After 144 tokens, the cache holds 128" in capsys.readouterr().out


@torch.no_grad()
def test_a_moved_document_is_the_document_read_at_that_offset():
    stock, tokenizer = pretrained()
    model, ids = patched(stock), tokenizer(TEXT, return_tensors="pt").input_ids
    document, question = ids[:, 30:70], ids[:, 70:80]
    cached = reuse_document.read(model, document)
    for offset in (7, 30):
        cache = reuse_document.join(model.config, [reuse_document.read(model, ids[:, :offset]), cached])
        logits = model(question, **{reuse_document.CACHE: cache}).logits
        sees = torch.ones(offset + 50, offset + 50, dtype=torch.bool).tril()
        sees[offset : offset + 40, :offset] = False
        whole = stock(torch.cat([ids[:, :offset], document, question], 1), attention_mask=sees[None, None]).logits
        assert (logits - whole[:, -10:]).abs().max() < 1e-3


def test_the_document_example_answers_at_both_offsets(capsys):
    pretrained()
    reuse_document.main()
    assert capsys.readouterr().out.count("pier 7") == 2
