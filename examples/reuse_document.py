"""Reads a document once, then uses its cached keys and values at other offsets, after different openings.

`hf.join_caches` rotates the document's keys to their new positions. The document was read alone, so its tokens have not
attended to the opening. The question that follows attends to both.
"""

import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaModel

from ropekit import hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# transformers has renamed this argument, and older releases ignore the new name in silence.
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
DOCUMENT = (
    "Harbour notice.\nThe ferry to Skarvik leaves from pier 7 every morning. It is called the Marigold, and its "
    "captain is Ingrid Dahl. Tickets cost 12 crowns.\n"
)
OPENINGS = (
    "Notes for travellers.\n\n",
    "Weather report.\nRain is expected in the north, with strong winds by the evening. The south stays dry.\n\n",
)
QUESTION = "Question: Which pier does the ferry leave from?\nAnswer:"


@torch.no_grad()
def read(model, ids):
    """The cache of these tokens, from position 0."""
    cache = DynamicCache()
    model(ids, logits_to_keep=1, **{CACHE: cache})
    return cache


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    hf.patch(model)  # its caches now record their positions and padding

    def encode(text):
        return tokenizer(text, return_tensors="pt").input_ids

    document = read(model, encode(DOCUMENT))
    for opening in OPENINGS:
        cache = hf.join_caches(model, [read(model, encode(opening)), document])
        # `generate` takes the whole sequence, and runs the model only on the tokens that the cache lacks.
        ids = torch.cat([encode(opening), encode(DOCUMENT), encode(QUESTION)], 1)
        out = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False, **{CACHE: cache}
        )
        answer = tokenizer.decode(out[0, ids.shape[1] :], skip_special_tokens=True).partition("\n")[0]
        print(f"With the document at offset {encode(opening).shape[1]}:\n{QUESTION}{answer}\n")


if __name__ == "__main__":
    main()
