"""`shift_cache`, `cut_cache` and `join_caches`: new KV caches whose keys are rotated to other positions."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, StaticCache

from ..core.plan import POSITION_LIMIT
from ..core.scalars import integer
from . import absolute_positions, cache_layers, cached_keys
from .cache_layers import Tokens
from .cached_keys import CachedKeys
from .errors import PatchError
from .text_model import TextModel


def shift_cache(model: nn.Module, cache: Cache, by: int | Tensor) -> Cache:
    """A new cache, as if `model` had read the same tokens `by` positions later.

    `by` is an integer, which may be negative, or a tensor with one for each batch row. A cache does not record
    positions, so pass `position_ids` with the tokens that follow.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> model = LlamaModel(LlamaConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=2))
    >>> ids = torch.tensor([[5, 6, 7]])
    >>> shifted = shift_cache(model, model(ids)[1], 100)  # the model's second output is its cache
    >>> read_later = model(ids, position_ids=torch.tensor([[100, 101, 102]]))[1]
    >>> torch.allclose(shifted.layers[1].keys, read_later.layers[1].keys, atol=1e-5)
    True
    """
    text = TextModel(model)
    _check_cache(text, cache)
    held = cache_layers.tokens_of(cache)
    by = _checked_by(by, held)
    if limit := absolute_positions.limit(text):
        advice = f". cut_cache and join_caches work on up to {limit.length} tokens" if limit.length else ""
        raise PatchError(f"this cache cannot be shifted: {limit.reason}, and a cache records no positions{advice}")
    layers = _cached_keys(text, [held], None)
    new = cache_layers.copied(cache)
    for index, tokens in held.items():
        keys = layers[index]
        moved = getattr(keys.shifted(tokens, by), keys.rotated)
        getattr(new.layers[index], keys.rotated)[:, :, : tokens.length] = moved
    return new


def cut_cache(model: nn.Module, cache: Cache, start: int, stop: int) -> Cache:
    """A new cache without the tokens `start` to `stop - 1`. The later ones move back to close the gap.

    The remaining tokens are not read again, so they keep what they took in from the removed ones.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> model = LlamaModel(LlamaConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=2))
    >>> cache = model(torch.arange(10)[None])[1]  # the model's second output is its cache
    >>> cut_cache(model, cache, 2, 5).get_seq_length(), cache.get_seq_length()
    (7, 10)
    """
    text = TextModel(model)
    _check_cache(text, cache)
    start, stop, length = integer("start", start), integer("stop", stop), cache_layers.length_of(cache)
    if not start <= stop <= length:
        raise ValueError(f"start <= stop <= {length}, the cache's length, must hold; got start={start}, stop={stop}")
    held = cache_layers.tokens_of(cache)
    layers = _cached_keys(text, [held], _check_splice(text, [cache], length))
    kept = {}
    for index, tokens in held.items():
        dropped = length - tokens.length  # by a sliding window
        before, after = tokens.part(0, max(start - dropped, 0)), tokens.part(max(stop - dropped, 0))
        kept[index] = cache_layers.concatenate([before, layers[index].shifted(after, start - stop)])
    is_static = isinstance(cache, StaticCache)
    new = cache_layers.empty_static(cache) if is_static else cache_layers.empty_dynamic(text.config, [cache])
    return cache_layers.filled(new, kept, length - (stop - start))


def join_caches(model: nn.Module, caches: Iterable[Cache]) -> Cache:
    """A new `DynamicCache` with these caches end to end. Each must have been read from position 0.

    No token is read again, so the tokens of one cache have not attended to those of another. A cache with one batch
    row is repeated for every row of the others.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> model = LlamaModel(LlamaConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=2))
    >>> opening, document = (model(torch.arange(n)[None])[1] for n in (3, 10))  # the second output is the cache
    >>> join_caches(model, [opening, document]).get_seq_length()
    13
    """
    text = TextModel(model)
    if isinstance(caches, Cache) or not isinstance(caches, Iterable):
        raise TypeError(f"caches must be a list of caches, got {type(caches).__name__}")
    if not (caches := list(caches)):
        raise ValueError("caches must hold at least one cache, got none")
    for cache in caches:
        _check_cache(text, cache)
    total = sum(map(cache_layers.length_of, caches))
    longest = _check_splice(text, caches, total)
    caches = [cache for cache in caches if cache_layers.length_of(cache)]
    helds = [cache_layers.tokens_of(cache) for cache in caches]
    layers = _cached_keys(text, helds, longest)
    _check_joinable(helds)

    runs: dict[int, list[Tokens]] = {index: [] for index in layers}
    offset = 0
    for length, held in zip(map(cache_layers.length_of, caches), helds, strict=True):
        for index, tokens in held.items():
            if tokens.length < length:  # a sliding window has dropped tokens, so all before them are out of it too
                runs[index] = [run.part(0, 0) for run in runs[index]]
            runs[index].append(layers[index].shifted(tokens, offset))
        offset += length
    joined = {index: cache_layers.concatenate(run) for index, run in runs.items()}
    return cache_layers.filled(cache_layers.empty_dynamic(text.config, caches), joined, total)


def _check_cache(text: TextModel, cache: Cache) -> None:
    cache_layers.check(cache)
    recurrent = [index for index, layer_type in enumerate(text.description.kinds) if layer_type == "linear_attention"]
    if cache_layers.tokens_of(cache) and not all(cache_layers.has_recurrent_state(cache, index) for index in recurrent):
        raise PatchError("the model has recurrent layers whose state is not in this cache, so it cannot be copied")


def _checked_by(by: Any, held: dict[int, Tokens]) -> int | Tensor:
    """`by` as `Rope.shift` takes it: an integer, or a column of them."""
    if not isinstance(by, Tensor):
        return integer("by", by, 1 - POSITION_LIMIT)
    if by.is_floating_point() or by.is_complex() or by.dtype == torch.bool:
        raise TypeError(f"by must hold integers, got {by.dtype}")
    for tokens in held.values():
        if by.shape not in ((), (1,), tokens.keys.shape[:1]):
            raise ValueError(f"by must have one value, or one for each of {len(tokens.keys)} rows; got {by.shape}")
    column = by.long().reshape(-1, 1)
    if bool((column.double().abs() >= POSITION_LIMIT).any()):
        raise ValueError(f"by must lie within ±(2**31 - 1), where results are exact; got {by.tolist()}")
    return column


def _check_splice(text: TextModel, caches: list[Cache], length: int) -> int | None:
    """Refuses to cut or join `length` tokens where the result would be wrong. Returns the most that it would allow."""
    for cache in caches:
        for index, layer in enumerate(cache.layers):
            if cache_layers.is_recurrent(layer):
                raise PatchError(
                    f"cache layer {index} has a recurrent state, which sums up all its tokens and so cannot be cut or "
                    "joined. Read the new sequence instead"
                )
    if any(layer.axes for layer in text.description.layers):
        raise PatchError(
            "this cache cannot be cut or joined: under M-RoPE an image takes fewer positions than tokens, and a cache "
            "records no positions"
        )
    limit = absolute_positions.limit(text)
    if limit and length > limit.length:
        raise PatchError(f"{length} tokens cannot be cut or joined: past {limit.length}, {limit.reason}")
    return limit.length if limit else None


def _cached_keys(text: TextModel, helds: list[dict[int, Tokens]], longest: int | None) -> dict[int, CachedKeys]:
    """How the model caches each layer, once it is clear that these caches come from such a model."""
    if not any(helds):
        return {}
    layers = cached_keys.find(text, longest, next(iter(helds[0].values())).keys.device)
    expected = {index: keys.shapes for index, keys in layers.items()}
    for held in helds:
        shapes = {index: cached_keys.shapes_of(tokens) for index, tokens in held.items()}
        for index in sorted(expected.keys() | shapes.keys()):
            if shapes.get(index) != expected.get(index):
                raise PatchError(
                    f"the cache does not come from this model's text layers: in layer {index}, the (heads, features) "
                    f"of keys and values are {shapes.get(index)}, where the model caches {expected.get(index)}"
                )
    return layers


def _check_joinable(helds: list[dict[int, Tokens]]) -> None:
    for layer in zip(*(held.values() for held in helds), strict=True):
        rows = [len(tokens.keys) for tokens in layer]
        if len(set(rows) - {1}) > 1:
            raise ValueError(f"the caches must have the same number of batch rows, or one; got {rows}")
        if len(kinds := {f"{tokens.keys.dtype} on {tokens.keys.device}" for tokens in layer}) > 1:
            raise ValueError(f"the caches must have one dtype and device, got {' and '.join(sorted(kinds))}")
