"""A record, kept on each KV cache, of how its keys were rotated; and the hooks on a model that write and follow it.

A patched model notes the positions and the padding of every call. Before a call, the hooks refuse a cache of another
RoPE, continue a moved cache from its own positions, and convert keys whose frequencies have changed with the length.
A stock model gets the hooks from `set_scaling`, `shift_cache` and `join_caches`, to refuse what it would get wrong.
Compiled code notes nothing. A step reads no tensor on the host, except for the length of a static cache, and for the
largest position under a length-dependent scaling, which a stock model reads too.
"""

import gc
import inspect
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel

from ..patching.report import PatchError
from ..scaling import DynamicNTK, LongRope
from .cache_layout import PATCH_FIRST, Layout, Tokens, find_layouts, length_dependent, rounded_frequencies, tokens_of
from .find import TextModel

# Attributes of a cache. They hold plain dicts, so that a pickled cache loads without ropekit.
_RECORD, _OUTDATED = "_ropekit_record", "_ropekit_outdated"
_RECORDER = "_ropekit_recorder"
# The methods with which `generate` and M-RoPE models count positions when they are given none.
_COUNTERS = ("_prepare_position_ids_for_generation", "compute_3d_position_ids")


class Record(NamedTuple):
    """Describes a cache's first tokens. Any later ones, which compiled code has added, count on from these."""

    ropes: str
    """The `Rope`s of the model that filled the cache, as text."""
    positions: Tensor
    """`(axes, rows, tokens)`. There is one axis, except under M-RoPE."""
    padding: Tensor
    """Booleans, `(rows, tokens)`. It may end early: the remaining tokens are not padding."""
    rotated_for: int = 1
    """All keys are stored as `rope.for_length(rotated_for)` rotates them."""
    moved: bool = False
    """The cache was shifted, cut or joined, so a model's own count of positions does not fit it."""
    assumed: bool = False
    """No patched model saw the tokens. They are taken to have started at position 0, without padding."""
    last_key: Tensor | None = None
    """Under a length-dependent scaling, a copy of the latest key. It shows if the user has converted the keys."""
    unpadded: int = 0
    """A join has counted this many first tokens without knowing their padding. `generate` needs them to have none."""

    def slots(self, length: int) -> tuple[Tensor, Tensor]:
        """The positions of the cache's `length` tokens, and which of them are not padding."""
        return self.positions_of(length), ~_padded(self.padding, length)

    def positions_of(self, length: int) -> Tensor:
        positions = self.positions
        if missing := length - positions.shape[-1]:
            later = self.next_position(length - missing) + torch.arange(missing, device=positions.device)
            positions = torch.cat([positions, later.expand(len(positions), -1, -1)], -1)
        return positions

    def next_position(self, length: int | Tensor) -> Tensor:
        """For each row, the position that follows the cache's `length` tokens, as `(rows, 1)`."""
        highest, recorded = self.positions.amax(0), self.positions.shape[-1]
        highest = torch.where(_padded(self.padding, recorded), highest.amin(1, keepdim=True) - 1, highest)
        return highest.amax(1, keepdim=True) + 1 + (length - recorded)


def _padded(padding: Tensor, length: int) -> Tensor:
    return nn.functional.pad(padding, (0, length - padding.shape[1]))


def _stored(cache: Any) -> Record | None:
    fields = getattr(cache, _RECORD, None)
    return None if fields is None else Record(**fields)


def read(cache: Any) -> Record | None:
    """The cache's record. None if it has none, or if tokens or rows have since been removed by hand."""
    record = _stored(cache)
    return record if record and _fits(record, int(cache.get_seq_length()), _first_keys(cache)) else None


def write(cache: Any, record: Record | None) -> None:
    setattr(cache, _RECORD, record and record._asdict())


def _fits(record: Record, length: int, keys: Tensor | None) -> bool:
    _, rows, recorded = record.positions.shape
    return recorded <= length and (keys is None or len(keys) == rows)


def _first_keys(cache: Any) -> Tensor | None:
    for layer in cache.layers:
        if (keys := getattr(layer, "keys", None)) is not None and keys.ndim == 4:
            return keys  # type: ignore[no-any-return]
    return None


def _last_key(cache: Any, length: int) -> Tensor | None:
    keys = _first_keys(cache)
    return None if keys is None else keys[:, :, :length][:, :, -1:].detach().clone()


def _follow(name: str, pick_rows: Callable[[Tensor, Any], Tensor] | None = None) -> None:
    """Makes a method of `Cache` do to the record what it does to the keys. Other caches are not affected.

    A subclass or an extra layer would be less intrusive, but transformers checks the exact types of both.
    """
    method = getattr(Cache, name)

    @wraps(method)
    def following(cache: Any, *args: Any, **kwargs: Any) -> Any:
        result, record = method(cache, *args, **kwargs), _stored(cache)
        if record is None and not hasattr(cache, _OUTDATED):
            return result
        if not (length := int(cache.get_seq_length())):
            vars(cache).pop(_OUTDATED, None)
            write(cache, None)
        elif record is not None:
            rows = torch.arange(len(record.padding), device=record.padding.device)
            rows = pick_rows(rows, *args, *kwargs.values()) if pick_rows else rows
            record = record._replace(
                positions=record.positions[:, rows, :length],
                padding=record.padding[rows, :length],
                last_key=None if record.last_key is None else _last_key(cache, length),
                unpadded=min(record.unpadded, length),
            )
            write(cache, record)
        return result

    setattr(Cache, name, following)


def _indexed(rows: Tensor, indices: Any) -> Tensor:
    return rows[indices.to(rows.device) if isinstance(indices, Tensor) else indices]


_follow("crop")
_follow("reset")
_follow("reorder_cache", _indexed)
_follow("batch_select_indices", _indexed)
_follow("batch_repeat_interleave", torch.repeat_interleave)


def install(text: TextModel, model: nn.Module) -> None:
    """Makes a model that has just been patched record on its caches."""
    try:
        recorder = getattr(text.decoder(), _RECORDER, None)
    except PatchError:  # the text layers are no model of their own, so there is no call to hook
        return
    if not (recorder and recorder.is_patched) and _is_rounded(text):
        outdate_caches(text, model, was_patched=False)
    attach(text, model)


def attach(text: TextModel, model: nn.Module) -> "Recorder":
    """Gives a model, patched or not, the hooks. If it has them, they learn of its present RoPE."""
    decoder = text.decoder()
    if not hasattr(decoder, _RECORDER):
        setattr(decoder, _RECORDER, Recorder(decoder))
    recorder: Recorder = getattr(decoder, _RECORDER)
    recorder.describe(text)
    for module in model.modules():
        for name in _COUNTERS if isinstance(module, PreTrainedModel) else ():
            if hasattr(type(module), name) and name not in vars(module):
                setattr(module, name, ContinuedCount(module, name, recorder))
    return recorder


def remove(model: nn.Module) -> None:
    """Takes the hooks off a model that is stock again, unless it needs them to continue a cache that it has moved."""
    if any(vars(module)[_RECORDER].has_moved_a_cache for module in model.modules() if _RECORDER in vars(module)):
        attach(TextModel(model), model)
        return
    for module in model.modules():
        if recorder := vars(module).pop(_RECORDER, None):
            for hook in recorder.hooks:
                hook.remove()
        for name in _COUNTERS:
            if isinstance(vars(module).get(name), ContinuedCount):
                delattr(module, name)


def ropes_of(text: TextModel) -> str:
    return " and ".join(map(repr, text.ropes()))


def axes_of(text: TextModel) -> int:
    return max((len(layer.axes.pairs) for layer in text.description.layers if layer.axes), default=1)


def _is_rounded(text: TextModel) -> bool:
    return any(any(rounded_frequencies(text, rope)) for rope in text.ropes())


def instances(cls: type) -> list[Any]:
    """Every object of this class in the process."""
    return [item for item in gc.get_objects() if issubclass(type(item), cls)]


def outdate_caches(text: TextModel, model: nn.Module, was_patched: bool) -> None:
    """Call it when the model's frequencies change. The model will refuse the unrecorded caches that exist now.

    Nothing leads from a stock model to the caches that it has filled, so all are marked, each for this model alone.
    Refusing every cache without a record would also refuse sound ones, such as those of prefix tuning.
    """
    recorder = attach(text, model)
    is_rounded = not was_patched and _is_rounded(text)
    was = recorder.ropes + (", rounded by a cast" if is_rounded else "")
    for cache in instances(Cache):
        record, marks = _stored(cache), getattr(cache, _OUTDATED, {})
        is_unknown = record is None or record.assumed or is_rounded
        if is_unknown and marks.get(recorder.name, recorder.ropes) == recorder.ropes:
            with suppress(Exception):  # another program's cache may fail in any way
                if cache.get_seq_length():
                    setattr(cache, _OUTDATED, marks | {recorder.name: was})


def check_rope(cache: Any, ropes: str, decoder: nn.Module) -> None:
    """Refuses a cache that is known to have been filled with another RoPE than `ropes`, the decoder's."""
    record, marks = getattr(cache, _RECORD, None), getattr(cache, _OUTDATED, None)
    was = record["ropes"] if record else ropes
    if marks and hasattr(decoder, _RECORDER):
        was = marks.get(getattr(decoder, _RECORDER).name, was)
    if was != ropes:
        raise PatchError(
            f"the cache was filled with {was}, but the model now has {ropes}. Rotating its keys would not mend the "
            "later layers, so read the tokens again into a new cache"
        )


class Recorder:
    """The hooks of one decoder. Pickles of models hold its attributes and name its hooks, so keep both."""

    has_moved_a_cache = False

    def __init__(self, decoder: nn.Module) -> None:
        self.name = uuid.uuid4().hex
        self.parameters = tuple(inspect.signature(decoder.forward).parameters)
        self.hooks = (
            decoder.register_forward_pre_hook(self.before, with_kwargs=True),
            decoder.register_forward_hook(self.after, with_kwargs=True, always_call=True),
        )

    def describe(self, text: TextModel) -> None:
        self.ropes, self.axes, self.is_patched = ropes_of(text), axes_of(text), text.is_patched()
        self.scalings = length_dependent(text)
        self.layouts: dict[int, Layout] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"layouts": None, "has_moved_a_cache": False}

    def before(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self._named(args, kwargs)
        cache, inputs = _cache_in(given), _inputs_in(given)
        if cache is None or inputs is None:
            return None
        check_rope(cache, self.ropes, decoder)
        counts = given.get("position_ids") is None and _is_moved(cache)
        if counts:
            steps = torch.arange(inputs.shape[1], device=inputs.device)
            given = {**given, "position_ids": _continuation(cache, inputs).to(inputs.device) + steps}
        if self.scalings:
            self._follow_frequencies(decoder, cache, given, inputs)
        return ((), given) if counts else None

    def after(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any = None) -> None:
        given = self._named(args, kwargs)
        cache, inputs = _cache_in(given), _inputs_in(given)
        if not (self.is_patched or self.scalings) or inputs is None or _is_captured(inputs):
            return
        if cache is not None and self.scalings:
            _stop_converting(cache)
        if output is None:  # the call has failed
            return
        if cache is None:
            parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else ()
            cache = next((part for part in parts if isinstance(part, Cache) and hasattr(part, "layers")), None)
        if cache is not None:
            self._note(cache, given, inputs)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**{self.parameters[index]: value for index, value in enumerate(args)}, **kwargs} if args else kwargs

    def _positions(self, given: dict[str, Any], inputs: Tensor, past: int | Tensor) -> Tensor:
        """The positions of the call's tokens, as `(axes, rows, tokens)`."""
        if (ids := given.get("position_ids")) is None:
            ids = torch.arange(inputs.shape[1], device=inputs.device) + past
        # Qwen2-VL's `generate` puts the tokens' indices before their coordinates.
        return (ids[-self.axes :] if ids.ndim == 3 else ids).detach().expand(self.axes, *inputs.shape[:2])

    def _note(self, cache: Any, given: dict[str, Any], inputs: Tensor) -> None:
        """Adds the call's tokens to the cache's record."""
        rows, count = inputs.shape[:2]
        length, record = int(cache.get_seq_length()), _stored(cache)
        past = length - count
        if past == 0:
            new = self._positions(given, inputs, past).clone()
            rotated_for = int(new.max()) + 1 if self.scalings else 1
            record = Record(self.ropes, new, new.new_zeros(rows, 0, dtype=torch.bool), rotated_for)
        elif record is None:
            return
        elif not _fits(record, past, inputs):
            return write(cache, None)
        elif record.assumed:
            return
        else:
            new = self._positions(given, inputs, past).to(record.positions.device)
            record = record._replace(positions=torch.cat([record.positions_of(past), new], -1))
        if (padding := _padding(given.get("attention_mask"), count, length)) is not None:
            padding = padding.to(record.padding.device).expand(rows, -1)
            record = record._replace(padding=torch.cat([_padded(record.padding, past), padding], 1))
        write(cache, record._replace(last_key=_last_key(cache, length)) if self.scalings else record)

    def _follow_frequencies(self, decoder: nn.Module, cache: Any, given: dict[str, Any], inputs: Tensor) -> None:
        """If this call has other frequencies than the cached keys, has those converted while the call reads them."""
        past, is_captured = cache.get_seq_length(), _is_captured(inputs)
        record = _stored(cache) if is_captured else read(cache)
        record = None if record is None or record.assumed else record
        new = self._positions(given, inputs, past)
        now = new.max() + 1
        rotated_for = now - inputs.shape[1] if record is None else record.rotated_for
        fits = _same_frequencies(self.scalings, rotated_for, now) | (past == 0)
        if is_captured:
            torch._assert_async(fits, "compiled code cannot take a cache past the trained length: do not compile")
            return
        _stop_converting(cache)
        if fits:
            return
        if record is None:
            raise PatchError(
                "past the trained length the cached keys need new angles, but their positions are not known. "
                f"{PATCH_FIRST}, and do not compile it"
            )
        old, key = record.last_key, _last_key(cache, record.positions.shape[-1])
        if old is not None and key is not None and not torch.equal(old.to(key), key):  # the user has converted them
            return write(cache, record._replace(rotated_for=int(now)))
        if not self.is_patched:  # its frequencies may depend on its earlier calls
            raise PatchError(f"past the trained length, a stock model's cached keys have stale angles. {PATCH_FIRST}")
        if self.layouts is None:
            self.layouts = find_layouts(TextModel(decoder), inputs.device)
        lengths = record.rotated_for, int(now)
        pairs = {layout: tuple(map(layout.for_length, lengths)) for layout in set(self.layouts.values())}
        by_layer = {index: pairs[layout] for index, layout in self.layouts.items()}
        positions = record.positions_of(int(past))
        is_final = lengths[0] < lengths[1] and all(isinstance(scaling, LongRope) for scaling in self.scalings)
        if is_final and type(cache) is DynamicCache:  # LongRoPE switches once, so later steps need no conversion
            for index, tokens in tokens_of(cache).items():
                (stored, current), layer = by_layer[index], cache.layers[index]
                layer.keys, layer.values = stored.converted(tokens, current, positions)
            return write(cache, record._replace(rotated_for=lengths[1], last_key=None))
        positions = torch.cat([positions, new.to(positions.device)], -1)
        cache.update = partial(_converting_update, cache, by_layer, positions)


def _converting_update(
    cache: Any,
    layouts: dict[int, tuple[Layout, ...]],
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    layer_idx: int,
    *args: Any,
    **kwargs: Any,
) -> Tokens:
    """`cache.update` for one call. The stored keys keep their first frequencies, so no rounding piles up."""
    stored, current = layouts[layer_idx]
    new = current.converted(Tokens(keys, values), stored, positions)
    return stored.converted(Tokens(*type(cache).update(cache, *new, layer_idx, *args, **kwargs)), current, positions)


def _stop_converting(cache: Any) -> None:
    if getattr(vars(cache).get("update"), "func", None) is _converting_update:
        del cache.update


def _same_frequencies(scalings: list[DynamicNTK | LongRope], a: int | Tensor, b: Tensor) -> Tensor:
    """Whether sequences of the lengths `a` and `b` get the same frequencies. It reads nothing on the host."""
    same = torch.ones_like(b, dtype=torch.bool)
    for scaling in scalings:
        a_is_long, b_is_long = a > scaling.trained_length, b > scaling.trained_length
        same = same & (b_is_long == a_is_long)
        if isinstance(scaling, DynamicNTK):
            same = same & (~b_is_long | (b == a))
    return same


class ContinuedCount:
    """Stands in for a model's method that counts positions, and moves its result on to follow a moved cache."""

    def __init__(self, model: PreTrainedModel, name: str, recorder: Recorder) -> None:
        # A strong reference would be a cycle, and `del model` would no longer free the weights.
        self.model, self.name, self.recorder = weakref.ref(model), name, recorder

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model(), self.name, self.recorder)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ids = getattr(type(self.model()), self.name)(self.model(), *args, **kwargs)
        given = kwargs if self.name == "compute_3d_position_ids" else kwargs.get("model_kwargs", args[-1])
        cache = _cache_in(given)
        record, mask = _stored(cache), given.get("attention_mask")
        if record and given is not kwargs and mask is not None and not mask[:, : record.unpadded].all():
            raise PatchError(f"the joined caches have padding, and no record of it. {PATCH_FIRST}")
        if ids is None or not _is_moved(cache):
            return ids
        following, past = _continuation(cache, ids).to(ids.device), cache.get_seq_length()
        new = ids if given is kwargs else ids[..., past:]  # `generate` counts the cached tokens too
        new = new[-self.recorder.axes :].amin(0) if new.ndim == 3 else new
        if (padding := _padding(given.get("attention_mask"), new.shape[1], past + new.shape[1])) is not None:
            new = torch.where(padding, new.amax(1, keepdim=True), new)
        # For beam search the user repeats the cache's rows, and `generate` repeats the positions later.
        return ids + following[:: max(len(following) // len(new), 1)] - new.amin(1, keepdim=True)


def _is_moved(cache: Any) -> bool:
    record = getattr(cache, _RECORD, None)
    return record is not None and record["moved"]


def _continuation(cache: Any, inputs: Tensor) -> Tensor:
    """For each row of a moved cache, the position of the next token."""
    record = _stored(cache) if _is_captured(inputs) else read(cache)
    if record is None or record.assumed:
        raise PatchError(
            f"the cache was moved, and its positions are not known. {PATCH_FIRST}, or pass position_ids with the "
            "tokens that follow"
        )
    return record.next_position(cache.get_seq_length())


def _cache_in(given: Mapping[str, Any]) -> Any:
    # transformers has renamed this argument.
    cache = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    return cache if isinstance(cache, Cache) and hasattr(cache, "layers") else None


def _inputs_in(given: Mapping[str, Any]) -> Tensor | None:
    """The call's tokens, with rows and tokens as their first two axes."""
    return given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]


def _padding(mask: Any, count: int, length: int) -> Tensor | None:
    """Which of the last `count` of `length` tokens the attention mask hides. None if it does not say."""
    if isinstance(mask, Mapping):  # a mask for each type of layer
        mask = next((each for each in mask.values() if isinstance(each, Tensor)), None)
    if not isinstance(mask, Tensor) or mask.shape[-1] < count:
        return None
    if mask.ndim == 2:
        return mask[:, :length][:, -count:] == 0
    if mask.ndim != 4 or mask.shape[2] != count:
        return None
    # `generate` makes such masks for static caches. Only padding is hidden from itself.
    own = mask[:, 0, :, :length][..., -count:].diagonal(dim1=1, dim2=2)
    return ~own if own.dtype == torch.bool else own <= -1e4


def _is_captured(x: Tensor) -> bool:
    """Whether the call is being compiled, traced or captured, so that it cannot read a tensor or keep a new one."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return True
    return x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing())
