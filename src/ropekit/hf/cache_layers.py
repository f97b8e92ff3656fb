"""Reads, copies and builds transformers' cache objects. Nothing here knows about RoPE."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, StaticCache

from .errors import PatchError

# Layer classes are listed by name, since each transformers release has only some of them. Subclasses do not count:
# they may hold more state that depends on positions.
_PLAIN = {"DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer", "DummyLayer"}
_RECURRENT = {
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionAndStaticFullAttentionLayer",
    "LinearAttentionAndStaticSlidingWindowAttentionLayer",
}
_REFUSALS = {
    "Quantized": "its keys are quantised, and would lose more precision with each move. Use a DynamicCache",
    "Compressed": "it also holds the keys of a sparse-attention indexer or compressor, which ropekit cannot move",
}


class Tokens(NamedTuple):
    """What one layer holds for a run of tokens, as `(batch, heads, tokens, features)`."""

    keys: Tensor
    values: Tensor

    @property
    def length(self) -> int:
        return self.keys.shape[2]

    def part(self, start: int, stop: int | None = None) -> "Tokens":
        return Tokens(self.keys[:, :, start:stop], self.values[:, :, start:stop])


def concatenate(runs: list[Tokens]) -> Tokens:
    """The runs end to end. A run with one batch row is repeated for every row of the others."""
    rows = max(len(run.keys) for run in runs)
    return Tokens(*(torch.cat([x.expand(rows, -1, -1, -1) for x in xs], 2) for xs in zip(*runs, strict=True)))


def check(cache: Any) -> None:
    """Refuses a cache unless all that it holds is known."""
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a transformers Cache, such as a DynamicCache; got {type(cache).__name__}")
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if (name := type(layer).__name__) not in _PLAIN | _RECURRENT:
            reasons = (reason for word, reason in _REFUSALS.items() if word in name)
            raise PatchError(f"cache layer {index} is a {name}: {next(reasons, 'ropekit does not know what it holds')}")
    if type(cache) not in (DynamicCache, StaticCache):
        raise PatchError(f"a {type(cache).__name__} may hold state besides its layers, which ropekit cannot move")
    if cache.offloading:
        raise PatchError("the cache is offloaded, so its tensors may be in transit. Make it with offloading=False")


def is_recurrent(layer: Any) -> bool:
    """Whether the layer holds a state that sums up all earlier tokens, as Mamba and linear attention do."""
    return type(layer).__name__ in _RECURRENT


def has_recurrent_state(cache: Any, index: int) -> bool:
    layer = cache.layers[index] if index < len(cache.layers) else None
    return is_recurrent(layer) and any(x.ndim for _, x in tensors_of(layer))


def tokens_of(cache: Any) -> dict[int, Tokens]:
    """What each layer holds, for the layers that have keys. A sliding-window layer holds the latest tokens only."""
    layers = ((index, layer) for index, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None)
    lengths = ((index, layer, int(layer.get_seq_length())) for index, layer in layers)
    return {index: Tokens(layer.keys, layer.values).part(0, length) for index, layer, length in lengths if length}


def length_of(cache: Any) -> int:
    """How many tokens the cache has read."""
    lengths = {int(cache.layers[index].get_seq_length()) for index in tokens_of(cache)}
    if len(lengths) > 1:
        raise PatchError(f"the cache's layers have read different numbers of tokens: {sorted(lengths)}")
    return max(lengths, default=0)


def tensors_of(layer: Any) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in a layer, recurrent states included, with the name of the attribute that holds it."""
    for name, value in vars(layer).items():
        for item in value.values() if isinstance(value, dict) else (value,):
            if isinstance(item, Tensor):
                yield name, item


def copied(cache: Any) -> Any:
    """A copy that shares no memory with the cache."""
    # `deepcopy` refuses tensors with an autograd history, which a cache has unless it was read under `no_grad`.
    clones = {id(x): x.clone() for layer in cache.layers for _, x in tensors_of(layer) if not x.is_leaf}
    return copy.deepcopy(cache, clones)


def empty_static(cache: Any) -> Any:
    """An empty `StaticCache` with the capacity of this one."""
    empty = copied(cache)
    empty.reset()
    return empty


def empty_dynamic(config: Any, sources: list[Any]) -> Any:
    """An empty `DynamicCache`. A layer that kept every token in all the `sources` does so here too."""
    empty = DynamicCache(config=config)
    for index in {index for source in sources for index in tokens_of(source)}:
        if index < len(empty.layers) and not any(source.layers[index].is_sliding for source in sources):
            empty.layers[index] = DynamicLayer()
    return empty


def filled(cache: Any, layers: Mapping[int, Tokens], length: int) -> Any:
    """Fills an empty cache as if it had read `length` tokens, of which `layers` gives the latest."""
    for index, tokens in layers.items():
        layer = cache.layers[index]
        window = (getattr(layer, "sliding_window", None) or layer.max_cache_len) if layer.is_sliding else length + 1
        if tokens.length < min(length, window - 1):
            raise PatchError(
                f"cache layer {index} has a sliding window, and has already dropped tokens that would come back into "
                "it. Read into a DynamicCache() made without a config, which keeps every token"
            )
        # Zeros stand for the tokens that are out of the window. The layer counts them, and then drops them.
        cache.update(*(torch.nn.functional.pad(x, (0, 0, length - tokens.length, 0)) for x in tokens), index)
    return cache
