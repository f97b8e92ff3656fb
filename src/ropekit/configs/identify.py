"""Finds the text model inside a config, and its row in the table of families."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .description import ConfigError
from .families import FAMILIES, PARAMS_JSON, ROPE_OF_OTHER_PARTS, TEXT_MODELS, UNKNOWN, UNKNOWN_BY_KEY
from .family import Family
from .keys import Keys

MAX_DEPTH = 8

_TEXT_KEYS = (
    "text_config",
    "thinker_config",
    "llm_config",
    "language_config",
    "decoder_config",
    "decoder",
    "vlm_config",
)
_POSITION_KEY = re.compile(r"(?<![a-z])(m?rope|rotary|alibi|xpos)|ntk")


class TextModel(NamedTuple):
    model_type: str
    family: Family
    config: Keys
    """With the family's names and defaults."""
    outer: list[Keys]
    """The configs that enclose `config`, in which a user may have put a RoPE setting by mistake."""


def identify(config: Keys, overrides: Mapping[str, Any]) -> TextModel:
    model_type, config, outer = _descend(config)
    row = _row(model_type)
    family = (FAMILIES[row] if row else _unknown(model_type, config, overrides)).variant_for(config)
    if family.refusal:
        raise ConfigError(f"{config.origin}: model_type is {model_type!r}, {family.refusal}")
    for guard in family.guards:
        guard.check(config, overrides)
    return TextModel(model_type, family, family.view(config), outer)


def model_type_of(config: Keys) -> str:
    """In lower case, and empty if the config has none. Meta's and Mistral's own format is `PARAMS_JSON`."""
    model_type = value.name() if (value := config.get("model_type")) else ""
    if model_type in ("", "transformer") and config.get("dim") and config.get("n_heads"):
        # Other code bases have `dim` and `n_heads` too, with other conventions.
        marks = ("multiple_of", "ffn_dim_multiplier", "hidden_dim", "n_kv_heads")
        if not config.get("_class_name") and (config.origin.endswith(PARAMS_JSON) or any(map(config.get, marks))):
            return PARAMS_JSON
    return model_type


def _row(model_type: str) -> str | None:
    return next(
        (name for name in (model_type, TEXT_MODELS.get(model_type), f"{model_type}_text") if name in FAMILIES), None
    )


def _descend(config: Keys) -> tuple[str, Keys, list[Keys]]:
    """The text model's `model_type`, which an enclosing config may have to supply; its config; the enclosing ones."""
    outer_type = ""
    outer: list[Keys] = []
    for _ in range(MAX_DEPTH):
        model_type = model_type_of(config)
        if (row := _row(outer_type)) and not _row(model_type) and model_type in ("", f"{outer_type}_text"):
            model_type = row
        # A text model may hold other models' configs too, such as an audio decoder's.
        is_text = model_type in FAMILIES or any(_POSITION_KEY.search(key) for key in config)
        keys = _TEXT_KEYS[:1] if is_text else _TEXT_KEYS
        key = next((key for key in keys if isinstance(config.raw.get(key), Mapping)), None)
        if key is None:
            if value := config.get("text_config"):
                raise value.error(", but must be an object, {...}")
            return model_type, config, outer
        if model_type not in ROPE_OF_OTHER_PARTS:
            outer.append(config)
        outer_type, config = model_type, config.need(key).keys()
    raise ConfigError(f"{config.origin}: text_config is nested more than {MAX_DEPTH} deep")


def _takes_images(config: Keys) -> bool:
    """Such a model's RoPE usually has axes, which a pairing alone would leave out."""
    marks = ("patch_size", "image_size", "_class_name", "_use_default_values")
    parameters = config.raw.get("rope_parameters")
    is_axial = isinstance(parameters, Mapping) and parameters.get("rope_type") == "axial"
    return is_axial or (any(map(config.get, marks)) and not any(map(config.get, ("vocab_size", "vision_config"))))


def _unknown(model_type: str, config: Keys, overrides: Mapping[str, Any]) -> Family:
    subject = f"{config.origin}: {config.path}model_type " + (
        f"{model_type!r} is unknown" if model_type else "is missing"
    )
    if class_name := config.get("_class_name"):
        subject = f"{config.origin}: {class_name}, an unknown model"
    position_keys = [key for key in config if _POSITION_KEY.search(key)]
    if _takes_images(config) and not {"pairing", "axes"} <= set(overrides):
        hint = "" if model_type or class_name else " For a diffusers model, pass the model itself and not its config."
        raise ConfigError(
            f"{subject}, and its keys are those of an image or video model, which may have no RoPE.{hint} Look in the "
            "model's code, and pass both pairing= and axes= (None if it counts its tokens in one sequence)"
        )
    if "pairing" not in overrides:
        if config.get("vision_config"):
            subject += " (for its vision tower, pass part='vision')"
        doubt = "" if position_keys else ", and no key speaks of RoPE, so the model may have no RoPE"
        raise ConfigError(
            f"{subject}{doubt}. No config says how features pair: look in the model's code, and pass "
            "pairing='half' or pairing='adjacent'"
        )
    return next((family for key, family in UNKNOWN_BY_KEY.items() if key in position_keys and config.raw[key]), UNKNOWN)
