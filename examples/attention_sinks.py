"""Generates far past the cache's size, in constant memory, with attention sinks (Xiao et al. 2023).

The cache keeps the first few tokens and a window of the latest. The model must see these side by side. The usual way
moves the window back a step for each token, which rounds every key again each time. With exact angles, positions can
grow instead: the window stays where it is, and the sinks move up behind it, each time from an untouched copy.
"""

import argparse
import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaModel

import ropekit
from ropekit import Rope

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# transformers has renamed this argument, and older releases ignore the new name in silence.
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


class Stream:
    """One endless sequence through a patched model whose layers all have one `Rope`."""

    def __init__(self, model, sinks=4, window=124):
        self.model, self.sinks, self.window = model, sinks, window
        self.rope = Rope.from_config(model.config)
        self.cache = DynamicCache()
        self.position = 0
        self.pristine = []

    @torch.no_grad()
    def feed(self, ids):
        """Takes tokens `(1, s)` and returns the logits for the next one."""
        positions = self.position + torch.arange(ids.shape[1], device=ids.device)[None]
        logits = self.model(ids, position_ids=positions, logits_to_keep=1, **{CACHE: self.cache}).logits
        self.position += ids.shape[1]
        if self.position > self.sinks + self.window:
            self._evict()
        return logits[0, -1]

    def nbytes(self):
        tensors = [*self.pristine, *(t for layer in self.cache.layers for t in (layer.keys, layer.values))]
        return sum(t.untyped_storage().nbytes() for t in tensors)

    def _evict(self):
        if not self.pristine:
            self.pristine = [layer.keys[:, :, : self.sinks].clone() for layer in self.cache.layers]
        dropped = self.position - self.sinks - self.window
        for layer, sinks in zip(self.cache.layers, self.pristine, strict=True):
            moved = self.rope.shift(sinks, dropped, layout="bhsd")
            layer.keys = torch.cat([moved, layer.keys[:, :, -self.window :]], 2)
            layer.values = torch.cat([layer.values[:, :, : self.sinks], layer.values[:, :, -self.window :]], 2)


def generate(stream, prompt, count, banned=()):
    """Yields `count` tokens, each drawn from the 20 likeliest that are not banned."""
    generator = torch.Generator().manual_seed(0)
    ids = prompt
    for _ in range(count):
        logits = stream.feed(ids).float()
        logits[list(banned)] = -torch.inf
        best = logits.topk(20)
        ids = best.indices[torch.multinomial(best.values.softmax(0), 1, generator=generator)][None]
        yield ids.item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=600)
    count = parser.parse_args(arguments).tokens
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    ropekit.hf.patch(model)
    stream = Stream(model)
    prompt = "The lighthouse keeper had not seen a ship for a year, until one morning"
    print(prompt, end="")
    for token in generate(stream, tokenizer(prompt, return_tensors="pt").input_ids, count, tokenizer.all_special_ids):
        print(tokenizer.decode(token), end="", flush=True)
    kept = stream.cache.get_seq_length()
    print(f"\n\nAfter {stream.position} tokens, the cache holds {kept}, in {stream.nbytes() / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
