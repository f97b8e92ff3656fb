"""Finds where each layer of a model caches its rotated keys, and which `Rope` moves them.

The config does not tell. Latent attention keeps the rotated part in the cache's `values`, DeepSeek V3 reorders it from
adjacent pairs to halves, and Hunyuan multiplies it by learned weights, after which no rotation moves it. So the model
reads a few tokens at two positions, and the answer is the `Rope` that takes the one result to the other.
"""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ..rope import Rope
from ..scaling import Frequencies
from . import cache_layers, classes
from .cache_layers import Tokens
from .errors import PatchError
from .match_tables import is_rounded
from .text_model import TextModel

_PROBE_TOKENS = 4
# Far enough for rounded frequencies to show, and near enough for a stock model's float32 angles to be good to 1e-4.
_PROBE_LENGTH = 1000


class CachedKeys(NamedTuple):
    """How one layer caches a token."""

    shapes: tuple[tuple[int, int], ...]
    """`(heads, features)` of the keys and of the values."""
    rotated: str = "keys"
    """Which of `keys` and `values` holds the rotated features."""
    rope: Rope | None = None
    """None for a layer without RoPE."""

    def shifted(self, tokens: Tokens, by: int | Tensor) -> Tokens:
        if self.rope is None or (isinstance(by, int) and by == 0):
            return tokens
        x = getattr(tokens, self.rotated)
        moved = self.rope.shift(x, by.to(x.device) if isinstance(by, Tensor) else by, layout="bhsd")
        return tokens._replace(**{self.rotated: moved})


class _Finding(NamedTuple):
    state: tuple[Any, ...]
    """What the finding depends on: the config's RoPE, the modules' classes, and the identity of the rotary buffers."""
    buffers: list[Tensor]
    """Those buffers, held so that their ids are not reused."""
    layers: dict[int, CachedKeys]


_FINDINGS: WeakKeyDictionary[Any, _Finding] = WeakKeyDictionary()


def shapes_of(tokens: Tokens) -> tuple[tuple[int, int], ...]:
    return tuple((x.shape[1], x.shape[-1]) for x in tokens)


def find(text: TextModel, longest: int | None, device: torch.device) -> dict[int, CachedKeys]:
    """For each cache layer that has keys, how it holds them. The model is run on positions below `longest` only.

    It is run once, and again after a change such as a cast, `patch` or `set_scaling`.
    """
    decoder = text.decoder()
    buffers = [buffer for module in text.rotary.values() for buffer in module.buffers()]
    state = (text.description.layers, *map(type, text.modules.values()), *map(id, buffers))
    if decoder not in _FINDINGS or _FINDINGS[decoder].state != state:
        text.verified_tables()
        distance = min(filter(None, (_PROBE_LENGTH, longest, text.description.max_length))) - 1
        cache = _probe(text, distance, device)
        _FINDINGS[decoder] = _Finding(state, buffers, _explain(text, cache, distance))
    return _FINDINGS[decoder].layers


class _ProbeCache(DynamicCache):  # type: ignore[misc]
    """Stores keys and values, but gives attention zeros.

    Every layer then gets the same input at both positions, bit for bit. Otherwise rounding errors would grow from
    layer to layer, and in half precision send a token to other experts.
    """

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return tuple(torch.zeros_like(x) for x in super().update(*args, **kwargs))


def _probe(text: TextModel, distance: int, device: torch.device) -> Any:
    """A cache of one token per row. The first half of the rows is at position 0, and the same tokens at `distance`."""
    decoder, cache = text.decoder(), _ProbeCache(config=text.config)
    positions = torch.tensor([0, distance], device=device).repeat_interleave(_PROBE_TOKENS)[:, None]
    # transformers has renamed this argument, and older releases ignore the new name in silence.
    argument = "cache" if "cache" in inspect.signature(decoder.forward).parameters else "past_key_values"
    in_training = [module for module in decoder.modules() if module.training]
    try:
        # Ordinary tokens, from the middle of the vocabulary. A padding token's keys could be all zeros.
        ids = text.config.vocab_size // 2 + torch.arange(_PROBE_TOKENS, device=device)
        for module in in_training:  # dropout would make the rows differ
            module.training = False
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            decoder(input_ids=ids.repeat(2)[:, None], position_ids=positions, use_cache=True, **{argument: cache})
    except Exception as error:  # the model's code may fail in any way
        raise PatchError(f"the model failed on the tokens that show how it caches its keys: {error!r}") from error
    finally:
        for module in in_training:
            module.training = True
    return cache


def _explain(text: TextModel, cache: Any, distance: int) -> dict[int, CachedKeys]:
    layers = text.description.layers
    if len(cache.layers) > len(layers):
        raise PatchError(f"the model caches {len(cache.layers)} layers, but its config describes {len(layers)}")
    for index, layer in enumerate(cache.layers):
        for name, x in cache_layers.tensors_of(layer):
            if name not in Tokens._fields and x.ndim and not _is_small(_error(*x.chunk(2)), x):
                raise PatchError(f"the {name} of cache layer {index} depend on the position, and cannot be moved")

    found = {}
    for index, tokens in cache_layers.tokens_of(cache).items():
        near, far = (Tokens(*half) for half in zip(*(x.chunk(2) for x in tokens), strict=True))
        errors = {
            candidate: max(map(_error, candidate.shifted(near, distance), far))
            for candidate in _candidates(text, index, tokens)
        }
        if not _is_small(min(errors.values()), tokens.keys):
            raise PatchError(
                f"layer {index} caches keys that no rotation moves from one position to another, as when a model "
                "applies a norm with learned weights after RoPE"
            )
        found[index] = min(errors, key=errors.__getitem__)
    return found


def _candidates(text: TextModel, index: int, tokens: Tokens) -> Iterator[CachedKeys]:
    layer, shapes = text.description.layers[index], shapes_of(tokens)
    if layer.rotary_dim == 0:
        yield CachedKeys(shapes)
        return
    # A shift moves all the coordinates of M-RoPE alike, so the axes do not matter.
    exact = replace(Rope(**vars(layer)), axes=None).for_length(1)
    for rope, pairing, name in product((exact, *_rounded(text, exact)), ("half", "adjacent"), Tokens._fields):
        # Latent attention may cache whole keys, with the rotated features last.
        features = getattr(tokens, name).shape[-1]
        if features >= rope.head_dim:
            start = rope.rotary_start + features - rope.head_dim
            yield CachedKeys(shapes, name, replace(rope, head_dim=features, rotary_start=start, pairing=pairing))
    yield CachedKeys(shapes)


def _rounded(text: TextModel, rope: Rope) -> Iterator[Rope]:
    """The `Rope` that a stock model really applies after a cast such as `model.bfloat16()` has rounded `inv_freq`."""
    exact = torch.from_numpy(rope.frequencies())
    for module in text.rotary.values():
        for buffer in () if classes.is_patched(module) else module.buffers():
            if buffer.shape == exact.shape and is_rounded(own := buffer.cpu().double(), exact.abs()):
                yield replace(rope, scaling=Frequencies(tuple(np.copysign(own.numpy(), exact.numpy()))))


def _error(ours: Tensor, theirs: Tensor) -> float:
    """The relative error. It is infinite if either tensor has a NaN."""
    ours, theirs = ours.cpu().double(), theirs.cpu().double()
    return float(((ours - theirs).norm() / theirs.norm().clamp(min=1e-30)).nan_to_num(torch.inf))


def _is_small(error: float, x: Tensor) -> bool:
    """Whether rounding explains the error: that of `x`'s dtype, and that of a stock model's float32 angles."""
    return error <= 2 * torch.finfo(x.dtype if x.is_floating_point() else torch.float32).eps + 5e-4
