"""Finds where each layer of a model caches its rotated keys, which `Rope` moves them, and how far they may move.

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

from ..patching.probe import evaluating
from ..patching.report import PatchError
from ..rope import Rope
from ..scaling import DynamicNTK, Frequencies, LongRope
from .find import TextModel
from .tables import is_rounded

PATCH_FIRST = "Call ropekit.hf.patch(model) before the model reads the tokens"
_PROBE_TOKENS = 4
# Far enough for rounded frequencies to show, and near enough for a stock model's float32 angles to be good to 1e-4.
_PROBE_LENGTH = 1000


class Tokens(NamedTuple):
    """What one layer holds for a run of tokens, as `(batch, heads, tokens, features)`."""

    keys: Tensor
    values: Tensor

    @property
    def length(self) -> int:
        return self.keys.shape[2]

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        return tuple((x.shape[1], x.shape[-1]) for x in self)

    def part(self, start: int, stop: int | None = None) -> "Tokens":
        return Tokens(self.keys[:, :, start:stop], self.values[:, :, start:stop])


class Layout(NamedTuple):
    """How one layer caches a token."""

    shapes: tuple[tuple[int, int], ...]
    """`(heads, features)` of the keys and of the values."""
    rotated: str = "keys"
    """Which of `keys` and `values` holds the rotated features."""
    rope: Rope | None = None
    """None for a layer without RoPE."""

    def for_length(self, n: int) -> "Layout":
        return self._replace(rope=self.rope and self.rope.for_length(n))

    def shifted(self, tokens: Tokens, by: Tensor) -> Tokens:
        """The tokens `by` positions later, where `by` is `(rows, 1)`."""
        if self.rope is None:
            return tokens
        x = getattr(tokens, self.rotated)
        return tokens._replace(**{self.rotated: self.rope.shift(x, by.to(x.device), layout="bhsd")})

    def converted(self, tokens: Tokens, to: "Layout", positions: Tensor) -> Tokens:
        """The tokens as the `Rope` of `to` would have rotated them. `positions` is `(axes, rows, tokens read)`."""
        if self.rope is None or to.rope is None or self.rope == to.rope:
            return tokens
        x = getattr(tokens, self.rotated)
        # A sliding window holds only the latest tokens, and a static layer has empty slots at its end.
        positions = positions[..., max(positions.shape[-1] - tokens.length, 0) :].to(x.device)
        positions = torch.nn.functional.pad(positions, (0, tokens.length - positions.shape[-1]))
        where: dict[str, Any] = {"coords": positions.movedim(0, -1)} if self.rope.axes else {"positions": positions[0]}
        return tokens._replace(**{self.rotated: self.rope.convert(x, to.rope, layout="bhsd", **where)})


def tokens_of(cache: Any) -> dict[int, Tokens]:
    """What each layer holds, for the layers that have keys. A sliding-window layer holds the latest tokens only."""
    layers = ((index, layer) for index, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None)
    lengths = ((index, layer, int(layer.get_seq_length())) for index, layer in layers)
    return {index: Tokens(layer.keys, layer.values).part(0, length) for index, layer, length in lengths if length}


def tensors_of(layer: Any) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in a cache layer, recurrent states included, with the name of the attribute that holds it."""
    for name, value in vars(layer).items():
        for item in value.values() if isinstance(value, dict) else (value,):
            if isinstance(item, Tensor):
                yield name, item


def length_dependent(text: TextModel) -> list[DynamicNTK | LongRope]:
    """The model's scalings whose frequencies change past the trained length."""
    scalings = dict.fromkeys(layer.scaling for layer in text.description.layers)
    candidates = (scaling for scaling in scalings if isinstance(scaling, DynamicNTK | LongRope))
    return [each for each in candidates if each.for_length(1) != each.for_length(each.trained_length + 1)]


class Limit(NamedTuple):
    length: int
    """Within this many tokens from position 0, only distances matter. Past it, rotating cached keys is not enough."""
    reason: str


def limit(text: TextModel, *, converts: bool) -> Limit | None:
    """The model's lowest limit, if it has one. `converts` says that its keys can be converted to new frequencies."""
    config, limits = text.config, []
    for scaling in () if converts else length_dependent(text):
        # At exactly the trained length, a stock dynamic NTK model still uses an earlier, longer call's frequencies.
        length = scaling.trained_length - isinstance(scaling, DynamicNTK)
        reason = f"{type(scaling).__name__} picks its frequencies by the sequence's length"
        limits.append(Limit(length, f"{reason}. {PATCH_FIRST}"))
    scaled_queries = "the model scales its queries by their absolute position"
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("llama_4_scaling_beta"):  # Ministral 3 and Mistral 4
        limits.append(Limit(parameters["original_max_position_embeddings"], scaled_queries))
    if "chunked_attention" in text.description.kinds:  # Llama 4
        limits.append(Limit(config.attention_chunk_size, "the model attends within chunks at fixed positions"))
    if any(layer.rotary_dim == 0 for layer in text.description.layers):  # these two scale only the layers without RoPE
        if getattr(config, "attn_temperature_tuning", False):  # Llama 4
            limits.append(Limit(config.floor_scale - 1, scaled_queries))
        if text.description.family == "beam":
            limits.append(Limit(0, scaled_queries))
    return min(limits, default=None)


def rounded_frequencies(text: TextModel, rope: Rope) -> Iterator[Frequencies]:
    """What is left of `rope`'s frequencies in the rotary modules, if a cast such as `model.bfloat16()` rounded them."""
    exact = torch.from_numpy(rope.for_length(1).frequencies())
    for module in text.rotary.values():
        for buffer in module.buffers():
            fits = buffer.shape == exact.shape and not buffer.is_meta
            if fits and is_rounded(own := buffer.cpu().double(), exact.abs()):
                yield Frequencies(tuple(np.copysign(own.numpy(), exact.numpy())))


class _Finding(NamedTuple):
    state: tuple[Any, ...]
    """What the finding depends on: the config's RoPE, the modules' classes, and the identity of the rotary buffers."""
    buffers: list[Tensor]
    """Those buffers, held so that their ids are not reused."""
    layouts: dict[int, Layout]


_FINDINGS: WeakKeyDictionary[Any, _Finding] = WeakKeyDictionary()


def find_layouts(text: TextModel, device: torch.device) -> dict[int, Layout]:
    """The layout of each cache layer that has keys.

    The model is run once, and again after a change such as a cast, `patch` or `set_scaling`.
    """
    decoder = text.decoder()
    buffers = [buffer for module in text.rotary.values() for buffer in module.buffers()]
    state = (text.description.layers, text.is_edited(), *map(type, text.modules.values()), *map(id, buffers))
    if decoder not in _FINDINGS or _FINDINGS[decoder].state != state:
        text.verified_tables()
        lowest = limit(text, converts=False)
        distance = min(filter(None, (_PROBE_LENGTH, lowest and lowest.length, text.description.max_length))) - 1
        _FINDINGS[decoder] = _Finding(state, buffers, _explain(text, _probe(text, distance, device), distance))
    return _FINDINGS[decoder].layouts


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
    try:
        # Ordinary tokens, from the middle of the vocabulary. A padding token's keys could be all zeros.
        ids = text.config.vocab_size // 2 + torch.arange(_PROBE_TOKENS, device=device)
        with evaluating(decoder, device):
            decoder(input_ids=ids.repeat(2)[:, None], position_ids=positions, use_cache=True, **{argument: cache})
    except Exception as error:  # the model's code may fail in any way
        raise PatchError(f"the model failed on the tokens that show how it caches its keys: {error!r}") from error
    return cache


def _explain(text: TextModel, cache: Any, distance: int) -> dict[int, Layout]:
    layers = text.description.layers
    if len(cache.layers) > len(layers):
        raise PatchError(f"the model caches {len(cache.layers)} layers, but its config describes {len(layers)}")
    for index, layer in enumerate(cache.layers):
        for name, x in tensors_of(layer):
            if name not in Tokens._fields and x.ndim and not _is_small(_error(*x.chunk(2)), x):
                raise PatchError(f"the {name} of cache layer {index} depend on the position, and cannot be moved")

    found = {}
    for index, tokens in tokens_of(cache).items():
        near, far = (Tokens(*half) for half in zip(*(x.chunk(2) for x in tokens), strict=True))
        errors = {
            layout: max(map(_error, layout.for_length(1).shifted(near, torch.tensor([[distance]])), far))
            for layout in _candidates(text, index, tokens)
        }
        if not _is_small(min(errors.values()), tokens.keys):
            raise PatchError(
                f"layer {index} caches keys that no rotation moves from one position to another, as when a model "
                "applies a norm with learned weights after RoPE"
            )
        found[index] = min(errors, key=errors.__getitem__)
    return found


def _candidates(text: TextModel, index: int, tokens: Tokens) -> Iterator[Layout]:
    layer = text.description.layers[index]
    if layer.rotary_dim != 0:
        exact = Rope(**vars(layer))
        rounded = () if text.is_patched() else rounded_frequencies(text, exact)
        ropes = [exact, *(replace(exact, scaling=scaling) for scaling in rounded)]
        for rope, pairing, name in product(ropes, ("half", "adjacent"), Tokens._fields):
            # Latent attention may cache whole keys, with the rotated features last.
            if (features := getattr(tokens, name).shape[-1]) >= rope.head_dim:
                start = rope.rotary_start + features - rope.head_dim
                yield Layout(tokens.shapes, name, replace(rope, head_dim=features, rotary_start=start, pairing=pairing))
    yield Layout(tokens.shapes)


def _error(ours: Tensor, theirs: Tensor) -> float:
    """The relative error. It is infinite if either tensor has a NaN."""
    ours, theirs = ours.cpu().double(), theirs.cpu().double()
    return float(((ours - theirs).norm() / theirs.norm().clamp(min=1e-30)).nan_to_num(torch.inf))


def _is_small(error: float, x: Tensor) -> bool:
    """Whether rounding explains the error: that of `x`'s dtype, and that of a stock model's float32 angles."""
    return error <= 2 * torch.finfo(x.dtype if x.is_floating_point() else torch.float32).eps + 5e-4
