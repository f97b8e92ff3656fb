"""A small continuous-batching engine with a paged cache, for Llama and Qwen3 models.

Each step packs the new tokens of every running request into one batch. In each layer, one `rotate_and_cache` call
normalises and rotates q and k, and writes k and v to their pages.

    python examples/paged_engine.py "The capital of France is" "Once upon a time"
"""

import argparse
from collections import deque
from dataclasses import dataclass, field

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer

from ropekit import KVCache, RMSNorm, Rope


@dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, and then what has been generated."""
    limit: int
    """How many tokens it may reach."""
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    """How many of its tokens are in the cache."""


def queries(rope, layer, x, positions, cache, slots):
    """A layer up to its attention. It returns q, and leaves k and v in the cache."""
    attention, normed = layer.self_attn, layer.input_layernorm(x)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = (project(normed).unflatten(1, (-1, rope.head_dim)) for project in projections)
    norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
    norm = tuple(RMSNorm(module.weight, module.variance_epsilon) for module in norms) or None
    return rope.rotate_and_cache(q, k, v, layout="shd", positions=positions, norm=norm, cache=cache, slots=slots)


class Engine:
    def __init__(self, model, pages=64, page_size=16, batch=4, compiled=False):
        config = model.config
        if config.model_type not in ("llama", "qwen3") or getattr(config, "sliding_window", None):
            raise ValueError(f"this engine runs Llama and Qwen3 models with full attention, got {config.model_type}")
        self.model, self.page_size, self.batch, self.rope = model, page_size, batch, Rope.from_config(config)
        self.free = list(range(pages))
        self._queries = torch.compile(queries, fullgraph=True) if compiled else queries  # one graph serves every layer
        shape = config.num_hidden_layers, 2, pages, page_size, config.num_key_value_heads, self.rope.head_dim
        self.caches = [KVCache(*pools, layout="pshd") for pools in torch.zeros(shape, dtype=model.dtype)]
        ends = model.generation_config.eos_token_id
        self.ends = ends if isinstance(ends, list) else [ends]

    @torch.no_grad()
    def generate(self, prompts, new_tokens):
        """Each prompt's tokens with their greedy continuation. A request joins as soon as there is room for it."""
        requests = [Request(list(prompt), len(prompt) + new_tokens) for prompt in prompts]
        if not all(0 < len(r.tokens) < r.limit <= len(self.free) * self.page_size for r in requests):
            raise ValueError("each request needs a prompt and a new token, and must fit the cache")
        waiting, running = deque(requests), []
        while waiting or running:
            while waiting and len(running) < self.batch and waiting[0].limit <= len(self.free) * self.page_size:
                running.append(request := waiting.popleft())
                request.pages = [self.free.pop() for _ in range(0, request.limit, self.page_size)]
            for request, token in zip(list(running), self._step(running), strict=True):
                request.cached = len(request.tokens)
                request.tokens.append(token)
                if token in self.ends or len(request.tokens) == request.limit:
                    running.remove(request)
                    self.free += request.pages
        return [request.tokens for request in requests]

    def _step(self, running):
        """The next token of each request. One that has just joined reads its whole prompt in the same batch."""
        new = [(request, i) for request in running for i in range(request.cached, len(request.tokens))]
        positions = torch.tensor([i for _, i in new])
        slots = torch.tensor([r.pages[i // self.page_size] * self.page_size + i % self.page_size for r, i in new])
        counts = [len(request.tokens) - request.cached for request in running]
        decoder = self.model.model
        x = decoder.embed_tokens(torch.tensor([request.tokens[i] for request, i in new]))
        for layer, cache in zip(decoder.layers, self.caches, strict=True):
            attention, q = layer.self_attn, self._queries(self.rope, layer, x, positions, cache, slots)
            heads = [
                self._attend(part, cache, r, attention.scaling)
                for part, r in zip(q.split(counts), running, strict=True)
            ]
            x = x + attention.o_proj(torch.cat(heads).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        last = x[torch.tensor(counts).cumsum(0) - 1]
        return self.model.lm_head(decoder.norm(last)).argmax(-1).tolist()

    def _attend(self, q, cache, request, scale):
        """A real engine would call a paged attention kernel here, which reads the pages where they lie."""
        length = len(request.tokens)
        k, v = (pool[request.pages].flatten(0, 1)[:length].transpose(0, 1) for pool in (cache.keys, cache.values))
        mask = torch.arange(length) <= torch.arange(request.cached, length)[:, None]
        return scaled_dot_product_attention(q.transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--compile", action="store_true", help="run the first half of each layer under torch.compile")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    try:
        engine = Engine(model, compiled=arguments.compile)
        results = engine.generate(tokenizer(arguments.prompts).input_ids, arguments.new_tokens)
    except ValueError as error:
        parser.error(str(error))
    for tokens in results:
        print(repr(tokenizer.decode(tokens)))


if __name__ == "__main__":
    main()
