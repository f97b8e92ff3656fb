"""Patches a real model, and shows what exact angles change.

RoPE makes attention depend on distances alone, so a prompt's logits should not change when it starts at a later
position. In a stock model they do, because it computes its angles in float32.
"""

import copy
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

import ropekit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue? Answer in one sentence."
POWERS = (12, 17, 20, 24)
AGREEMENT = 1e-3


def load():
    """Returns the model, a prompt, and a function that decodes tokens to text."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError:
        print(f"{MODEL} could not be downloaded, so this uses a small random model.")
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=256, initializer_range=0.1, **sizes)).eval()
        return model, torch.tensor([list(QUESTION.encode())]), lambda ids: f"tokens {ids[:12].tolist()} ..."
    print(f"{MODEL}, in float32")
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return model, prompt, lambda ids: tokenizer.decode(ids, skip_special_tokens=True)


def logits(model, prompt, start):
    return model(prompt, position_ids=start + torch.arange(prompt.shape[1])[None]).logits


@torch.no_grad()
def main():
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    stock, prompt, decode = load()
    patched = copy.deepcopy(stock)
    print(ropekit.hf.patch(patched))

    answer = patched.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=60, do_sample=False)
    print(f"\n> {QUESTION}\n{decode(answer[0, prompt.shape[1] :])}\n")

    at_zero = {model: logits(model, prompt, 0) for model in (stock, patched)}
    gap = (at_zero[stock] - at_zero[patched]).abs().max().item()
    print(f"From position 0, the stock and the patched logits differ by at most {gap:.1e}.")
    print("Largest change in a logit when the same prompt starts later:\n")
    print(f"{'start':>6}{'stock':>10}{'ropekit':>10}")
    for power in POWERS:
        changes = ((logits(model, prompt, 2**power) - first).abs().max().item() for model, first in at_zero.items())
        print(f"{f'2^{power}':>6}" + "".join(f"{change:>10.1e}" for change in changes))
    if not gap < AGREEMENT:
        sys.exit(f"The logits from position 0 should agree within {AGREEMENT}.")


if __name__ == "__main__":
    main()
