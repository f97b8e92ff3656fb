"""How many layers a model has, of which kinds, and what its config says of single layers."""

import re
from collections.abc import Sequence
from typing import Any

from .family import Family
from .keys import Keys, Value
from .patterns import FULL, INDEXED, LINEAR, SLIDING

MAX_LAYERS = 4096

WITHOUT_ROPE = frozenset({LINEAR, "conv", "mlp", "moe", "cross_attention", "no_attention"})
"""Kinds that have no RoPE in any family."""

_WITH_ROPE = {FULL, SLIDING, INDEXED, "chunked_attention", "reference_sliding_attention", "hybrid"}
_BEARS_ON_ROPE = re.compile("rope|rotary|head_dim|num_attention_heads|hidden_size|position")
_OLDER_KINDS = {
    "attention": FULL,
    "mamba": LINEAR,
    "deepseek_sparse_attention": INDEXED,
    "qwen_sparse_attention": INDEXED,
    "minimax_m3_sparse": INDEXED,
}


def kinds_of(config: Keys, family: Family) -> Sequence[str] | None:
    """Each layer's kind. None if the config does not count its layers, and they are all alike."""
    stated = config.stated("num_hidden_layers")
    count = stated.integer(most=MAX_LAYERS) * family.attentions if stated else None
    if types := config.get("layer_types"):
        kinds = [_kind(item, family) for item in types.items(count or 1, MAX_LAYERS)[:count]]
        return [kind for kind in kinds if kind != "mlp" or not family.mlp_blocks]
    if count is None and (flags := config.get("no_rope_layers")):
        count = len(flags.items(most=MAX_LAYERS)) or None
    if count is None and (default := config.default("num_hidden_layers")):
        count = default.integer()
    if count is None:
        by_index = ("no_rope_layer_interval", "per_layer_config", "rope_scaling_layers", *family.lists.values())
        if family.kinds or any(config.get(key) for key in by_index):
            raise config.missing("num_hidden_layers", "Add it to the config, since this model's layers may differ")
        return None
    return next(filter(None, (rule(config, count) for rule in family.kinds)), [FULL] * count)


def own_keys(config: Keys, count: int) -> list[dict[str, Any]]:
    """For each layer, the keys that `per_layer_config` changes."""
    changes: list[dict[str, Any]] = [{} for _ in range(count)]
    if value := config.get("per_layer_config"):
        for index, raw in value.keys().raw.items():
            entry = Value(config.origin, f"{value.key}.{index}", raw)
            if not (str(index).isdecimal() and len(str(index)) < 9 and int(index) < count):
                raise entry.error(f", but {index!r} is not the index of one of the {count} layers")
            changes[int(index)] = {key: raw for key, raw in entry.keys().raw.items() if _BEARS_ON_ROPE.search(str(key))}
    return changes


def own_values(config: Keys, family: Family, count: int) -> dict[str, list[float]]:
    """The settings that the config lists layer by layer."""
    values = {name: config.stated(key) for name, key in family.lists.items()}
    return {
        name: [0.0 if item.raw is None else item.number(zero=True) for item in value.items(count)[:count]]
        for name, value in values.items()
        if value and (family.lists[name] != name or isinstance(value.raw, list | tuple))
    }


def scaled_layers(config: Keys, count: int) -> set[int]:
    value = config.get("rope_scaling_layers")
    return {item.integer(zero=True) for item in value.items()} if value else set(range(count))


def _kind(item: Value, family: Family) -> str:
    kind = _OLDER_KINDS.get(item.name(), item.name())
    if kind not in _WITH_ROPE and kind not in WITHOUT_ROPE and kind not in family.by_kind:
        known = ", ".join(sorted({*_WITH_ROPE, *WITHOUT_ROPE, *family.by_kind}))
        raise item.error(f", a kind of layer whose RoPE is unknown. The known kinds are {known}")
    return kind
