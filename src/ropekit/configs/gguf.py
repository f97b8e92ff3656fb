"""A GGUF file's RoPE, layer by layer, as it applies to the weights in that file."""

from collections.abc import Callable, Collection
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..axes import Axes
from ..core.scalars import each, integer, positive
from .description import ConfigError, Description, RopeFields
from .gguf_architectures import ARCHITECTURES, WITHOUT_ROPE, Architecture, Sliding
from .gguf_file import Model, count, flag, text
from .gguf_scaling import scaling

T = TypeVar("T")

_MOST_LAYERS = 512  # llama.cpp's own limit
_MOST_FEATURES = 2**14

_ROPE_KEYS = {
    "rope.dimension_count",
    "rope.dimension_count_swa",
    "rope.dimension_sections",
    "rope.freq_base",
    "rope.freq_base_swa",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling.yarn_truncate",
    "rope.section_order",
}


def read(path: Path, overridden: Collection[str] = ()) -> Description:
    """Reads the keys and the divisors, and none of the weights. An `overridden` scaling or axes is not read."""
    try:
        return _describe(Model(path), str(path), overridden)
    except ConfigError:
        raise
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path}: {error}") from error


def _describe(model: Model, origin: str, overridden: Collection[str]) -> Description:
    row = _row(model)
    replaced = model.keys("rope.scaling.") if "scaling" in overridden else set()
    if unknown := sorted(model.keys("rope.") - _ROPE_KEYS - replaced):
        raise ValueError(f"{model.name(unknown[0])} is not a key that ropekit knows, and it may change the rotation")
    depth = _depth(model)
    full = _full_layer(model, row, depth, overridden)
    slides = _slides(model, row.sliding, depth) if row.sliding else []
    rotates = _rotates(model, row, depth, slides)

    kinds, layers = [], []
    for i, attends in enumerate(_attends(model, row, depth)):
        kind, layer = "full_attention" if attends else row.other_kind, full
        if row.sliding and slides and slides[i]:
            kind, layer = row.sliding.kind, _sliding_layer(model, row.sliding, full)
        kinds.append(kind)
        layers.append(layer if attends and rotates[i] else RopeFields(layer.head_dim, rotary_dim=0))

    longest = model.get("context_length", count, None)
    trained = model.get("rope.scaling.original_context_length", integer, 0) or (None if full.scaling else longest)
    return Description(origin, model.architecture, tuple(layers), tuple(kinds), trained, longest, row.permuted)


def _row(model: Model) -> Architecture:
    name = model.architecture
    if name in WITHOUT_ROPE:
        raise ValueError(f"general.architecture is {name!r}, which does not use RoPE")
    if name not in ARCHITECTURES:
        near = ", ".join(get_close_matches(name[:100], ARCHITECTURES))
        raise ValueError(
            f"general.architecture is {name[:100]!r}, which ropekit does not know"
            + (f" (it knows {near} and others)" if near else "")
            + ". A GGUF file does not state its pairing, so build the Rope by hand or read the original config.json"
        )
    row = ARCHITECTURES[name]
    if row.with_sections and any(model.get("rope.dimension_sections", partial(each, integer), ())):
        return row.with_sections
    return row


def _depth(model: Model) -> int:
    """The number of layers, without the last blocks if these are for multi-token prediction."""
    blocks, extra = model.need("block_count", count), model.get("nextn_predict_layers", integer, 0)
    if not extra < blocks <= _MOST_LAYERS:
        raise ValueError(f"{model.name('block_count')} must be from {extra + 1} to {_MOST_LAYERS}, got {blocks}")
    return blocks - extra


def _by_layer(check: Callable[[str, Any], T], depth: int) -> Callable[[str, Any], tuple[T, ...]]:
    """The check of a key that holds one value for all layers, or one for each."""

    def checked(name: str, value: Any) -> tuple[T, ...]:
        values = value if isinstance(value, list) else [value] * depth
        if len(values) < depth:
            raise ValueError(f"{name} must have a value for each of the {depth} layers, got {len(values)}")
        return each(check, name, values[:depth])

    return checked


def _features(name: str, value: Any) -> int:
    if count(name, value) > _MOST_FEATURES:
        raise ValueError(f"{name} must be at most {_MOST_FEATURES} features, got {value}")
    return int(value)


def _rotary_dim(model: Model, key: str, head_dim: int, default: int) -> int | None:
    width = model.get(key, integer, default)
    if width % 2 or not 0 < width <= head_dim:
        raise ValueError(f"{model.name(key)} must be even and from 2 to the head's {head_dim} features, got {width}")
    return None if width == head_dim else width


def _head_dim(model: Model, row: Architecture, depth: int) -> int:
    if row.latent:
        return model.need("rope.dimension_count", _features)
    if stated := model.get("attention.key_length", _features, None):
        return stated
    heads = count(model.name("attention.head_count"), model.need("attention.head_count", _by_layer(integer, depth))[0])
    return _features(
        f"{model.name('embedding_length')} / {heads} heads", model.need("embedding_length", count) // heads
    )


def _full_layer(model: Model, row: Architecture, depth: int, overridden: Collection[str]) -> RopeFields:
    head_dim = _head_dim(model, row, depth)
    rotary_dim = _rotary_dim(model, "rope.dimension_count", head_dim, head_dim)
    pairs = (rotary_dim or head_dim) // 2
    base = model.get("rope.freq_base", positive, 10000.0)
    axes = _axes(model, row.axes, pairs) if row.axes and "axes" not in overridden else None
    scaled = None if "scaling" in overridden else scaling(model, row, pairs, base)
    return RopeFields(head_dim, base, rotary_dim=rotary_dim, pairing=row.pairing, scaling=scaled, axes=axes)


def _sliding_layer(model: Model, sliding: Sliding, full: RopeFields) -> RopeFields:
    head_dim = model.get("attention.key_length_swa", _features, full.head_dim)
    if not sliding.scaled and model.get("rope.scaling.attn_factor", positive, 1.0) != 1:
        raise ValueError(f"{model.name('rope.scaling.attn_factor')} may or may not be meant for the sliding layers")
    return replace(
        full,
        head_dim=head_dim,
        base=model.get("rope.freq_base_swa", positive, sliding.base or full.base),
        rotary_dim=_rotary_dim(model, "rope.dimension_count_swa", head_dim, full.rotary_dim or full.head_dim),
        scaling=full.scaling if sliding.scaled else None,
    )


def _axes(model: Model, kind: type[Axes], pairs: int) -> Axes:
    key = "rope.dimension_sections"
    sections = model.need(key, partial(each, integer))
    if len(sections) < 3 or any(sections[3:]) or sum(sections) != pairs:
        raise ValueError(f"{model.name(key)} must share out {pairs} pairs among three axes, got {list(sections)}")
    if (order := model.get("rope.section_order", text, "tyxz")) != "tyxz":
        raise ValueError(f"{model.name('rope.section_order')} is {order!r}, and ropekit reads only 'tyxz'")
    try:
        return kind(sections[:3])
    except ValueError as error:
        raise ValueError(f"{model.name(key)}: {error}") from None


def _slides(model: Model, sliding: Sliding, depth: int) -> list[bool]:
    """Whether each layer has sliding-window attention; empty for a model without a window."""
    window = model.get("attention.sliding_window", integer, 0)
    if sliding.depth and bool(window) != (depth == sliding.depth):
        raise ValueError(
            f"{model.name('attention.sliding_window')} is {window or 'not set'} with {depth} layers, but llama.cpp "
            f"slides at exactly {sliding.depth} layers, so it is unclear which layers have RoPE"
        )
    if sliding.optional and not window:
        return []

    def pattern(name: str, value: Any) -> list[bool]:
        if isinstance(value, list):
            return list(_by_layer(flag, depth)(name, value))
        period = integer(name, value)
        return [not period or (i + (not sliding.full_first)) % period != 0 for i in range(depth)]

    key = "attention.sliding_window_pattern"
    return model.need(key, pattern) if sliding.period is None else model.get(key, pattern, pattern(key, sliding.period))


def _attends(model: Model, row: Architecture, depth: int) -> list[bool]:
    if not row.attention_period:
        return [heads > 0 for heads in model.get("attention.head_count_kv", _by_layer(integer, depth), [1] * depth)]
    period = model.get("full_attention_interval", count, row.attention_period)
    by_period = [(i + 1) % period != 0 for i in range(depth)]
    return [not recurrent for recurrent in model.get("attention.recurrent_layers", _by_layer(flag, depth), by_period)]


def _rotates(model: Model, row: Architecture, depth: int, slides: list[bool]) -> list[bool]:
    """Whether each layer's attention uses RoPE."""
    if stated := model.get("attention.rope_pattern", _by_layer(flag, depth), None):
        return list(stated)
    if row.sliding and row.sliding.only and slides:
        return slides
    if row.plain_period:
        if model.get("attention.sliding_window", integer, None) == 0:
            raise ValueError(
                f"{model.name('attention.sliding_window')} is 0, which means RoPE in every layer, but llama.cpp then "
                "leaves it out of the last one. Read the original model's config.json"
            )
        return [(i + 1) % row.plain_period != 0 for i in range(depth)]
    return [row.switch is None or model.get(row.switch, flag, True)] * depth
