"""`shift_cache`, `cut_cache` and `join_caches`: new KV caches whose keys are rotated to other positions."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, StaticCache

from ..core.plan import POSITION_LIMIT
from ..core.scalars import integer
from ..patching.report import PatchError
from . import record as records
from .cache_layout import PATCH_FIRST, Layout, Tokens, find_layouts, limit, tensors_of, tokens_of
from .find import TextModel
from .record import Record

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
# Here a stock model's float32 angles are off by up to 0.01 radians, and the error grows with the position.
_STOCK_REACH = 2**17


def shift_cache(model: nn.Module, cache: Cache, by: int | Tensor) -> Cache:
    """A new cache, as if `model` had read the same tokens `by` positions later.

    `by` is an integer, which may be negative, or a tensor with one for each batch row. A patched model continues from
    the shifted positions. A stock model needs `position_ids` with the tokens that follow, and raises without them.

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
    source = _read(text, cache)
    by = _checked_by(by, source)
    if source is None:
        return _copied(cache)
    old = source.record
    if lowest := limit(text, converts=text.is_patched() and not old.assumed):
        raise PatchError(f"this cache cannot be shifted: {lowest.reason}")
    record = old._replace(positions=old.positions + by)
    _check_reach(text, record.positions)
    record = record._replace(rotated_for=max(int(record.positions.max()) + 1, 1))
    layouts, new = _layouts(text, [source]), _copied(cache)
    for index, tokens in source.layers.items():
        name = layouts[index].rotated
        moved = source.moved(layouts[index], tokens, by, record.rotated_for)
        getattr(new.layers[index], name)[:, :, : tokens.length] = getattr(moved, name)
    return _recorded(text, model, new, record)


def cut_cache(model: nn.Module, cache: Cache, start: int, stop: int) -> Cache:
    """A new cache without the tokens `start` to `stop - 1`. The later ones move back to close the gap.

    The remaining tokens are not read again, so they keep what they took in from the removed ones. The indices count
    padding, so cut the attention mask in the same way.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> model = LlamaModel(LlamaConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=2))
    >>> cache = model(torch.arange(10)[None])[1]  # the model's second output is its cache
    >>> cut_cache(model, cache, 2, 5).get_seq_length(), cache.get_seq_length()
    (7, 10)
    """
    text = TextModel(model)
    _check_cache(text, cache)
    source = _read(text, cache)
    start, stop, length = integer("start", start), integer("stop", stop), source.length if source else 0
    if not start <= stop <= length:
        raise ValueError(f"start <= stop <= {length}, the cache's length, must hold; got start={start}, stop={stop}")
    if source is None:
        return _copied(cache)
    _check_splice(text, [source])
    layouts, old = _layouts(text, [source]), source.record
    source.check_no_unknown_padding(layouts, start, stop)
    by = source.position_at(start) - source.position_at(stop)
    kept = {}
    for index, tokens in source.layers.items():
        dropped = length - tokens.length  # by a sliding window
        before, after = tokens.part(0, max(start - dropped, 0)), tokens.part(max(stop - dropped, 0))
        kept[index] = _concatenated([before, source.moved(layouts[index], after, by, old.rotated_for)])
    record = old._replace(
        positions=torch.cat([old.positions[..., :start], old.positions[..., stop:] + by], -1),
        padding=torch.cat([old.padding[:, :start], old.padding[:, stop:]], 1),
        unpadded=min(old.unpadded, start) + max(old.unpadded - stop, 0),
    )
    if isinstance(cache, StaticCache):
        (new := _copied(cache)).reset()
    else:
        new = _empty_dynamic(text, [source])
    return _recorded(text, model, _filled(new, kept, length - (stop - start)), record)


def join_caches(model: nn.Module, caches: Iterable[Cache]) -> Cache:
    """A new `DynamicCache` with these caches end to end, from position 0.

    No token is read again, so the tokens of one cache have not attended to those of another. A cache with one batch
    row is repeated for every row of the others. Padding stays where it is, so join the attention masks too.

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
    if not (sources := [source for cache in caches if (source := _read(text, cache))]):
        return _empty_dynamic(text, [])
    _check_splice(text, sources)
    layouts = _layouts(text, sources)
    rows = _check_joinable(sources)
    shifts, end, length, unpadded = [], sources[0].record.positions.new_zeros(1, 1), 0, 0
    for number, source in enumerate(sources, 1):
        if source.record.assumed and number < len(sources):  # padding in the last cache moves no other
            source.check_no_unknown_padding(layouts, 0, source.length)
            unpadded = length + source.length
        elif source.record.unpadded:
            unpadded = length + source.record.unpadded
        length += source.length
        shifts.append(end - source.position_at(0))
        end = source.position_at(source.length) + shifts[-1]
    placed = [(source.record.positions + by).expand(-1, rows, -1) for source, by in zip(sources, shifts, strict=True)]
    record = Record(
        sources[0].record.ropes,
        torch.cat(placed, -1),
        torch.cat([source.record.padding.expand(rows, -1) for source in sources], 1),
        rotated_for=max(int(end.max()), 1),
        assumed=all(source.record.assumed for source in sources),
        unpadded=unpadded,
    )
    runs: dict[int, list[Tokens]] = {index: [] for index in layouts}
    for source, by in zip(sources, shifts, strict=True):
        for index, tokens in source.layers.items():
            if tokens.length < source.length:  # a sliding window has dropped tokens, so all before are out of it too
                runs[index] = []
            runs[index].append(source.moved(layouts[index], _expanded(tokens, rows), by, record.rotated_for))
    joined = {index: _concatenated(run) for index, run in runs.items()}
    return _recorded(text, model, _filled(_empty_dynamic(text, sources), joined, length), record)


class _Source(NamedTuple):
    """A cache that is not empty, with a record of all its tokens."""

    cache: Any
    layers: dict[int, Tokens]
    record: Record

    @property
    def length(self) -> int:
        return self.record.padding.shape[1]

    def position_at(self, index: int) -> Tensor:
        """For each row, the position at which the tokens from `index` on begin."""
        positions, padding = self.record.positions, self.record.padding
        end = self.record.next_position(self.length)
        first = torch.cat([torch.where(padding, end, positions.amin(0))[:, index:], end], 1).amin(1, keepdim=True)
        if ((positions.amax(0) >= first) & ~padding)[:, :index].any():
            raise PatchError(
                f"the cache cannot be cut at token {index}, since the positions before and after it overlap, as they "
                "do inside an image or a video"
            )
        return first

    def moved(self, layout: Layout, tokens: Tokens, by: Tensor, length: int) -> Tokens:
        """The latest `tokens` of a layer, `by` positions later, with the frequencies for a sequence of `length`."""
        old, new = layout.for_length(self.record.rotated_for), layout.for_length(length)
        return new.shifted(old.converted(tokens, new, self.record.positions), by)

    def check_no_unknown_padding(self, layouts: dict[int, Layout], start: int, stop: int) -> None:
        """`generate` gives all padding one position. Without a record, that shows as equal keys side by side."""
        index = next((index for index, layout in layouts.items() if layout.rope), None)
        if self.record.assumed and index is not None and start < stop:
            x = getattr(self.layers[index], layouts[index].rotated)
            dropped = self.length - x.shape[2]
            x = x[:, :, max(start - dropped - 1, 0) : max(stop - dropped + 1, 0)].transpose(1, 2).flatten(2)
            if ((x[:, 1:] == x[:, :-1]).all(-1) & x[:, 1:].any(-1)).any():
                raise PatchError(f"the cache has padding that takes no positions, and no record of it. {PATCH_FIRST}")


def _read(text: TextModel, cache: Any) -> _Source | None:
    """None for an empty cache."""
    if not (layers := tokens_of(cache)):
        return None
    if len(lengths := {int(cache.layers[index].get_seq_length()) for index in layers}) > 1:
        raise PatchError(f"the cache's layers have read different numbers of tokens: {sorted(lengths)}")
    length, keys = lengths.pop(), next(iter(layers.values())).keys
    ropes = records.ropes_of(text)
    records.check_rope(cache, ropes, text.decoder())
    if (record := records.read(cache)) is None:
        positions = torch.arange(length, device=keys.device).expand(records.axes_of(text), len(keys), -1)
        record = Record(ropes, positions, keys.new_zeros(len(keys), 0, dtype=torch.bool), assumed=True)
    positions, real = (x.to(keys.device) for x in record.slots(length))
    if not record.moved:  # a call without `position_ids` counts padding like any token; `generate` does not
        real = real | ((positions[0].diff() == 1).all(1, keepdim=True) & (positions[0, :, :1] >= 0))
    return _Source(cache, layers, record._replace(positions=positions, padding=~real))


def _recorded(text: TextModel, model: nn.Module, cache: Any, record: Record) -> Any:
    """The cache with its record. It needs none if it is empty, or is what a cache without a record is taken to be."""
    moved = not record.assumed or bool(record.positions[..., :1].any())
    if record.padding.numel() and (moved or record.unpadded):
        records.write(cache, record._replace(moved=moved, last_key=None))
        records.attach(text, model).has_moved_a_cache |= moved
    else:
        records.write(cache, None)
    return cache


def _check_cache(text: TextModel, cache: Any) -> None:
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
    needed = {index for index, kind in enumerate(text.description.kinds) if kind == "linear_attention"}
    held = {index for index in _recurrent(cache) if any(x.ndim for _, x in tensors_of(cache.layers[index]))}
    if tokens_of(cache) and not needed <= held:
        raise PatchError("the model has recurrent layers whose state is not in this cache, so it cannot be copied")


def _recurrent(cache: Any) -> list[int]:
    """The layers that hold a state which sums up all earlier tokens, as Mamba and linear attention do."""
    return [index for index, layer in enumerate(cache.layers) if type(layer).__name__ in _RECURRENT]


def _checked_by(given: Any, source: _Source | None) -> Tensor:
    """`by` as a column of integers."""
    by = given if isinstance(given, Tensor) else torch.tensor(integer("by", given, 1 - POSITION_LIMIT))
    if by.is_floating_point() or by.is_complex() or by.dtype == torch.bool:
        raise TypeError(f"by must hold integers, got {by.dtype}")
    if bool((by.cpu().double().abs() >= POSITION_LIMIT).any()):
        raise ValueError(f"by must lie within ±(2**31 - 1), where results are exact; got {by.tolist()}")
    if source is None:
        return by
    if by.shape not in ((), (1,), (rows := len(source.record.padding),)):
        raise ValueError(f"by must have one value, or one for each of {rows} rows; got {by.shape}")
    return by.to(source.record.padding.device, torch.int64).reshape(-1, 1)


def _check_reach(text: TextModel, positions: Tensor) -> None:
    farthest = int(positions.abs().max())
    if not text.is_patched() and farthest >= max(_STOCK_REACH, text.description.max_length or 0):
        raise PatchError(f"a stock model's float32 angles are inaccurate at position {farthest}. {PATCH_FIRST}")
    if farthest >= POSITION_LIMIT:
        raise ValueError(f"by must keep the positions within ±(2**31 - 1), but one would reach {farthest}")


def _check_splice(text: TextModel, sources: list[_Source]) -> None:
    """Refuses to cut or join these caches where the result would be wrong."""
    for source in sources:
        if recurrent := _recurrent(source.cache):
            raise PatchError(
                f"cache layer {recurrent[0]} has a recurrent state, which sums up all its tokens and so cannot be cut "
                "or joined. Read the new sequence instead"
            )
    is_known = not any(source.record.assumed for source in sources)
    if records.axes_of(text) > 1 and not is_known:
        raise PatchError(
            "this cache cannot be cut or joined: under M-RoPE an image takes fewer positions than tokens, and the "
            f"cache has no record of them. {PATCH_FIRST}"
        )
    length = sum(max(each.length, each.record.rotated_for, int(each.record.positions.max()) + 1) for each in sources)
    if (lowest := limit(text, converts=text.is_patched() and is_known)) and length > lowest.length:
        raise PatchError(f"{length} tokens cannot be cut or joined: past {lowest.length}, {lowest.reason}")


def _check_joinable(sources: list[_Source]) -> int:
    """Returns the number of rows that the joined cache has."""
    if any(source.record.assumed and source.record.moved for source in sources):
        raise PatchError(f"a shifted cache can be joined only if its positions are known. {PATCH_FIRST}")
    rows = [len(source.record.padding) for source in sources]
    if len(set(rows) - {1}) > 1:
        raise ValueError(f"the caches must have the same number of batch rows, or one; got {rows}")
    for layer in zip(*(source.layers.values() for source in sources), strict=True):
        if len(kinds := {f"{tokens.keys.dtype} on {tokens.keys.device}" for tokens in layer}) > 1:
            raise ValueError(f"the caches must have one dtype and device, got {' and '.join(sorted(kinds))}")
    return max(rows)


def _layouts(text: TextModel, sources: list[_Source]) -> dict[int, Layout]:
    """How the model caches each layer, once it is clear that these caches come from such a model."""
    layouts = find_layouts(text, sources[0].record.positions.device)
    expected = {index: layout.shapes for index, layout in layouts.items()}
    for source in sources:
        shapes = {index: tokens.shapes for index, tokens in source.layers.items()}
        for index in sorted(expected.keys() | shapes.keys()):
            if shapes.get(index) != expected.get(index):
                raise PatchError(
                    f"the cache does not come from this model's text layers: in layer {index}, the (heads, features) "
                    f"of keys and values are {shapes.get(index)}, where the model caches {expected.get(index)}"
                )
    return layouts


def _expanded(tokens: Tokens, rows: int) -> Tokens:
    return Tokens(*(x.expand(rows, -1, -1, -1) for x in tokens))


def _concatenated(runs: list[Tokens]) -> Tokens:
    return Tokens(*(torch.cat(xs, 2) for xs in zip(*runs, strict=True)))


def _copied(cache: Any) -> Any:
    """A copy that shares no memory with the cache."""
    # `deepcopy` refuses tensors with an autograd history, which a cache has unless it was read under `no_grad`.
    clones = {id(x): x.clone() for layer in cache.layers for _, x in tensors_of(layer) if not x.is_leaf}
    return copy.deepcopy(cache, clones)


def _empty_dynamic(text: TextModel, sources: list[_Source]) -> Any:
    """An empty `DynamicCache`. A layer that kept every token in all the `sources` does so here too."""
    empty = DynamicCache(config=text.config)
    for index in {index for source in sources for index in source.layers}:
        if index < len(empty.layers) and not any(source.cache.layers[index].is_sliding for source in sources):
            empty.layers[index] = DynamicLayer()
    return empty


def _filled(cache: Any, layers: Mapping[int, Tokens], length: int) -> Any:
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
        cache.update(*(nn.functional.pad(x, (0, 0, length - tokens.length, 0)) for x in tokens), index)
    return cache
