"""Shows, on real models, what exact angles change and how far `hf.extend` reads.

RoPE makes attention depend on distances alone, so a prompt's logits should not change when it starts at a later
position. In a stock model they do, because it computes its angles in float32.

Then a model reads a text of twice its trained length, and is asked for a phrase that was planted near the start.
"""

import copy
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

import ropekit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue? Answer in one sentence."
POWERS = (12, 17, 20, 24)
AGREEMENT = 1e-3

SHORT_MODEL = "HuggingFaceTB/SmolLM-135M-Instruct"  # trained on 2,048 tokens, so a CPU gets past that quickly
TOKENS, PLANTED_AT = 4096, 300
OPENING, PHRASE = "\nThe secret pass phrase is", " purple tiger eats seven lemons"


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
def show_drift():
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


def show_recall():
    try:
        tokenizer = AutoTokenizer.from_pretrained(SHORT_MODEL)
        model = AutoModelForCausalLM.from_pretrained(SHORT_MODEL, dtype=torch.float32)
    except OSError:
        print(f"\n{SHORT_MODEL} could not be downloaded, so the part on long texts is left out.")
        return
    pieces = topics["types"], f"{OPENING}{PHRASE}.\n", OPENING, PHRASE
    text, planted, question, answer = tokenizer(pieces).input_ids
    ids = (text[:PLANTED_AT] + planted + text[PLANTED_AT:])[: TOKENS - len(question)] + question
    prompt = torch.tensor([ids])

    def reply():
        out = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=len(answer), do_sample=False
        )
        return tokenizer.decode(out[0, len(ids) :]).strip()

    print(
        f"\n{SHORT_MODEL} was trained on {model.config.max_position_embeddings:,} tokens, and now reads {len(ids):,}."
    )
    print(f"At token {PLANTED_AT} the text says: {OPENING.strip()}{PHRASE}.")
    print(f"It ends with: {OPENING.strip()} ...\n", flush=True)
    print(f"{'stock':>18}: {reply()!r}", flush=True)
    ropekit.hf.extend(model)
    print(f"{'hf.extend(model)':>18}: {reply()!r}")


def main():
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    show_drift()
    show_recall()


if __name__ == "__main__":
    main()
