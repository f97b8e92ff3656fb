import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from examples.paged_engine import Engine
from tests.hf.hub import TEXT, pretrained


def generated(model, prompts, new_tokens):
    options = {"max_new_tokens": new_tokens, "do_sample": False}
    return [
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
        for ids in (torch.tensor([p]) for p in prompts)
    ]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_smollm2_gives_the_tokens_of_generate(compiled):
    model, tokenizer = pretrained()
    prompts = tokenizer([TEXT[:90], "The capital of France is", "One, two, three,"]).input_ids
    assert Engine(model, pages=12, page_size=4, batch=2, compiled=compiled).generate(prompts, 5) == generated(
        model, prompts, 5
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_small_qwen3_gives_the_tokens_of_generate_as_requests_join_leave_and_reuse_pages(compiled):
    torch.compiler.reset()
    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    config = Qwen3Config(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3, eos_token_id=5)
    model = Qwen3ForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    prompts = [torch.randint(24, (length,)).tolist() for length in (9, 1, 17, 4, 6, 2, 11)]
    engine = Engine(model, pages=16, page_size=4, batch=3, compiled=compiled)
    results = engine.generate(prompts, 12)
    assert results == generated(model, prompts, 12)
    assert len({len(result) - len(prompt) for result, prompt in zip(results, prompts, strict=True)}) > 1
    assert sorted(engine.free) == list(range(16))
    with pytest.raises(ValueError, match="must fit the cache"):
        engine.generate(prompts, 60)
