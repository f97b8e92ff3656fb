"""Finds the text model inside a config, and its row in the table of families."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from .description import ConfigError
from .families import FAMILIES, TEXT_MODELS, UNKNOWN, UNKNOWN_BY_KEY
from .family import NAMES, Family
from .keys import Keys, Value

MAX_DEPTH = 8

_TEXT_KEYS = ("text_config", "thinker_config", "llm_config", "language_config", "decoder_config", "decoder")
_SIZE_KEYS = ("hidden_size", "num_attention_heads", "max_position_embeddings")
_POSITION_KEY = re.compile(r"(?<![a-z])(m?rope|rotary|alibi|xpos)|ntk")
_SWITCHES = ("rotary", "use_rope")
"""These are harmless if true; other unknown keys are harmless if false."""
_READ_IN_ANY_FAMILY = {
    *NAMES["rope_theta"],
    *NAMES["partial_rotary_factor"],
    *("rope_parameters", "rope_scaling", "rope_scaling_layers", "rope_interleave", "rope_interleaved", "rotary_dim"),
    *("no_rope_layers", "no_rope_layer_interval"),
}


class TextModel(NamedTuple):
    model_type: str
    family: Family
    config: Keys
    """With the family's names and defaults."""


def identify(config: Keys, pairing_given: bool) -> TextModel:
    model_type, config = _descend(config)
    row = _row(model_type)
    family = FAMILIES[row] if row else _unknown(model_type, config, pairing_given)
    if family.refusal:
        raise ConfigError(f"{config.origin}: model_type is {model_type!r}, {family.refusal}")
    for key, accepts, reason in family.guards:
        raw = config.raw.get(key)
        if not accepts(raw):
            raise Value(config.origin, config.path + key, raw).error(f", {reason}")
    # transformers 4 left default values out of nested configs. At the top, missing sizes mean a broken file.
    sizes = dict(zip(_SIZE_KEYS, family.sizes, strict=True)) if family.sizes and config.path else {}
    config = replace(config, names={**NAMES, **family.names}, defaults={**sizes, **family.defaults})
    return TextModel(model_type, family, config)


def _row(model_type: str) -> str | None:
    return next(
        (name for name in (model_type, TEXT_MODELS.get(model_type), f"{model_type}_text") if name in FAMILIES), None
    )


def _descend(config: Keys) -> tuple[str, Keys]:
    """The innermost text config and its `model_type`, which the config round it may have to supply."""
    outer = ""
    for _ in range(MAX_DEPTH):
        model_type = value.name() if (value := config.get("model_type")) else ""
        if (row := _row(outer)) and not _row(model_type) and model_type in ("", f"{outer}_text"):
            model_type = row
        # A text model may hold other models' configs too, such as an audio decoder's.
        is_text = model_type in FAMILIES or any(_POSITION_KEY.search(key) for key in config)
        keys = _TEXT_KEYS[:1] if is_text else _TEXT_KEYS
        key = next((key for key in keys if isinstance(config.raw.get(key), Mapping)), None)
        if key is None:
            if value := config.get("text_config"):
                raise value.error(", but must be an object, {...}")
            return model_type, config
        inner = config.need(key).keys()
        _check_scaling_is_inside(config, inner)
        outer, config = model_type, inner
    raise ConfigError(f"{config.origin}: text_config is nested more than {MAX_DEPTH} deep")


def _check_scaling_is_inside(outer: Keys, inner: Keys) -> None:
    def factor(config: Keys) -> Value | None:
        sections = (config.get(key) for key in ("rope_parameters", "rope_scaling"))
        return next((value for section in sections if section and (value := section.keys().get("factor"))), None)

    if (outside := factor(outer)) and not ((inside := factor(inner)) and inside.raw == outside.raw):
        raise outside.error(f", but the text model reads only {inner.path[:-1]}. Move the scaling there, or remove it")


def _unknown(model_type: str, config: Keys, pairing_given: bool) -> Family:
    subject = f"{config.origin}: {config.path}model_type " + (
        f"{model_type!r} is unknown" if model_type else "is missing"
    )
    position_keys = [key for key in config if _POSITION_KEY.search(key)]
    if not pairing_given:
        doubt = "" if position_keys else ", and no key speaks of RoPE, so the model may have no RoPE"
        raise ConfigError(
            f"{subject}{doubt}. No config says how features pair: look in the model's code, and pass "
            "pairing='half' or pairing='adjacent'"
        )
    marker = next((key for key in UNKNOWN_BY_KEY if key in position_keys), None)
    family = UNKNOWN_BY_KEY[marker] if marker else UNKNOWN
    read = {*_READ_IN_ANY_FAMILY, marker, *(kind.base_key for kind in family.by_kind.values())}
    for key in position_keys:
        if key not in read and (value := config.get(key)) and value.raw is not (key in _SWITCHES):
            raise value.error(
                ", and only the model's code knows what that means. Remove it and pass what it implies, such as base="
            )
    return family
