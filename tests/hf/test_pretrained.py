"""Real models, against their stock selves."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from ropekit import hf
from tests.hf.hub import SMOL, TEXT, pretrained


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        (SMOL, AutoModelForCausalLM),
        pytest.param("EleutherAI/pythia-70m", AutoModelForCausalLM, marks=pytest.mark.sweep),
        pytest.param("answerdotai/ModernBERT-base", AutoModelForMaskedLM, marks=pytest.mark.sweep),
    ],
)
@torch.no_grad()
def test_float32_logits_differ_from_stock_by_rounding_alone(name, auto):
    model, tokenizer = pretrained.__wrapped__(name, auto)  # its own copy, which is not kept in memory
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    stock = model(ids).logits
    assert len(hf.patch(model).fused) == model.config.num_hidden_layers
    patched = model(ids).logits
    patched_64 = model.double()(ids).logits
    hf.unpatch(model)
    stock_64 = model(ids).logits
    assert (patched_64 - stock_64).norm() < (stock - stock_64).norm()
    # A few tokens hold most of a float32 run's error, and which ones depends on the processor. The median is steady.
    ours, theirs = ((logits - stock_64).norm(dim=-1).median() for logits in (patched, stock))
    assert ours < 2**0.5 * theirs


def test_smollm2_writes_the_same_greedy_text():
    model, tokenizer = pretrained()
    model = copy.deepcopy(model)
    prompts = tokenizer(
        [TEXT[:60], "Rotary position embedding is"], padding=True, padding_side="left", return_tensors="pt"
    )
    stock = model.generate(**prompts, max_new_tokens=12, do_sample=False)
    hf.patch(model)
    assert torch.equal(model.generate(**prompts, max_new_tokens=12, do_sample=False), stock)


def test_smollm2_trains_to_the_same_losses():
    stock, tokenizer = pretrained()
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[:, :32]
    stock, patched = copy.deepcopy(stock), copy.deepcopy(stock)
    hf.patch(patched)

    def losses(model):
        optimizer = torch.optim.SGD(model.train().parameters(), lr=3e-3)
        for _ in range(4):
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    expected = list(losses(stock))
    assert expected[-1] < 0.95 * expected[0]
    assert list(losses(patched)) == pytest.approx(expected, abs=1e-4)
