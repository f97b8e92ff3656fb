"""Finds a vision tower or a diffusion transformer in a config, and reads it into a `Description`."""

from collections.abc import Mapping
from typing import NamedTuple

from ..core.scalars import positive
from ..scaling import Scaling
from . import stray_keys, text
from .description import ConfigError, Description, RopeFields
from .family import LayerKind, Pairs, TextFamily, VisionFamily
from .keys import BASE, FRACTION, Keys, Parameters
from .scalings import gather, read_scaling
from .tables.text import PARAMS_JSON
from .tables.vision import DIFFUSION, MISTRAL_ENCODER, TOWER_OF, TOWERS
from .text import MAX_DEPTH, Overrides, model_type_of, read_base, read_head_dim

_KIND = "attention"
_PLAIN = TextFamily(types={"axial": "default"})
"""A vision model states its base and scaling as a text model without oddities does."""
_VISION_KEYS = (
    *("vision_config", "vision_encoder", "thinker_config", "vlm_config", "detector_config", "video_config"),
    *("backbone_config", "encoder_config"),
)


class VisionModel(NamedTuple):
    key: str
    """`model_type` or `_class_name`."""
    name: str
    family: VisionFamily
    config: Keys


def itself(config: Keys) -> VisionModel | None:
    """The model that `config` describes, if that is a known one without text layers."""
    if isinstance(name := config.raw.get("_class_name"), str) and name in DIFFUSION:
        return VisionModel("_class_name", name, DIFFUSION[name], config)
    model_type = model_type_of(config)
    if model_type in TOWERS:
        return _tower(model_type, config)
    if any(map(config.get, ("text_config", "vision_config", "vocab_size"))):
        return None
    # transformers 4 gave some towers the `model_type` of their larger model.
    if config.get("depth") and (row := _row(model_type)):
        return _tower(row, config)
    # A model for depth or segmentation is read through its backbone.
    backbone = config.raw.get("backbone_config")
    if (
        isinstance(backbone, Mapping)
        and (inner := model_type_of(keys := config.need("backbone_config").keys())) in TOWERS
    ):
        return _tower(inner, keys)
    return None


def find(config: Keys) -> VisionModel:
    """The model itself if it is a vision model, and otherwise the tower inside it."""
    for _ in range(MAX_DEPTH):
        if model := itself(config):
            return model
        outer_type = model_type_of(config)
        key = next((key for key in _VISION_KEYS if isinstance(config.raw.get(key), Mapping)), None)
        if key is None:
            break
        config = config.need(key).keys()
        if outer_type == PARAMS_JSON and key == "vision_encoder":
            return VisionModel("model_type", "pixtral", MISTRAL_ENCODER, config)
        if key == "vision_config" and (row := _row(model_type_of(config) or outer_type)):
            return _tower(row, config)
    named = config.get("_class_name") or config.get("model_type") or f"{config.path}model_type is missing"
    what = "no vision model whose RoPE is known" if config.path else "no known vision model, and has no vision_config"
    raise ConfigError(
        f"{config.origin}: {named}, so it is {what}. Many have no RoPE. If its code has one, build the Rope by hand"
    )


def read(model: VisionModel, overrides: Overrides) -> Description:
    """What `overrides` replace is not read. The caller applies them."""
    key, name, family, config = model
    if family.refusal:
        raise ConfigError(f"{config.origin}: {config.path}{key} is {name!r}, {family.refusal}")
    for guard in family.guards:
        guard.check(config, overrides)
    config = family.view(config)
    layer = _layer(config, family, overrides)
    stray_keys.check(config, family.known_keys(), [layer], overrides)
    # A diffusion transformer has several stacks of blocks, which no one key counts.
    stated = config.stated("num_hidden_layers") if key == "model_type" else None
    kinds = text.kinds_of(config, _PLAIN.but(kinds=family.kinds)) if family.kinds else None
    kinds = kinds or [_KIND] * (stated.integer(most=text.MAX_LAYERS) if stated else 1)
    if any(text.own_keys(config, text.MAX_LAYERS)):
        raise config.need("per_layer_config").error(", but a vision model's RoPE is not read layer by layer")
    return Description(
        config.origin,
        name,
        tuple(RopeFields(layer.head_dim, rotary_dim=0) if kind in text.WITHOUT_ROPE else layer for kind in kinds),
        tuple(kinds),
        counted=bool(stated or family.kinds),
        part="vision",
        coordinates=family.coordinates,
    )


def _row(model_type: str) -> str | None:
    names = (model_type + suffix for suffix in ("", "_vision", "_vision_encoder", "_vision_model"))
    return next((name for name in names if name in TOWERS), TOWER_OF.get(model_type))


def _tower(row: str, config: Keys) -> VisionModel:
    return VisionModel("model_type", row, TOWERS[row], config)


def _layer(config: Keys, family: VisionFamily, overrides: Overrides) -> RopeFields:
    head_dim = overrides.get("head_dim") or read_head_dim(config, overrides)
    parameters = gather(config, _PLAIN, _KIND, LayerKind(), True, {})
    if parameters is None:
        raise ConfigError(f"{config.origin}: its rope_parameters are null, so the model has no RoPE")
    if "base" in overrides:
        base = positive("base", overrides["base"])
    else:
        base = family.defaults[BASE] if family.fixed_base else read_base(parameters, _PLAIN)
    fraction = parameters.inner(FRACTION)
    if fraction and fraction.raw != 1 and FRACTION not in family.other_keys and "rotary_dim" not in overrides:
        raise fraction.error(", but this family's code ignores it. Remove it, or pass rotary_dim= and axes=")
    if "axes" in overrides:
        # The family's own split of the head, and its frequencies for each axis, go with the axes that are replaced.
        scaling = (
            None
            if "scaling" in overrides
            else _scaling(parameters, family.but(axis_scaling=None), base, (head_dim // 2,))
        )
        return RopeFields(head_dim, base, pairing=family.pairing, scaling=scaling)
    pairs = family.split(config, head_dim)
    width = 2 * sum(pairs)
    return RopeFields(
        head_dim,
        base,
        rotary_dim=None if width == head_dim else width,
        pairing=family.pairing,
        scaling=None if "scaling" in overrides else _scaling(parameters, family, base, pairs),
        axes=family.layout(pairs) if family.layout else None,
    )


def _scaling(parameters: Parameters, family: VisionFamily, base: float, pairs: Pairs) -> Scaling | None:
    if family.layout and parameters.type_value and parameters.type != "default":
        raise parameters.type_value.error(", but this family's code has no such scaling. Remove it")
    stated = read_scaling(parameters, _PLAIN, sum(pairs))
    try:
        return family.axis_scaling(parameters.config, base, pairs) if family.axis_scaling else stated
    except ConfigError:
        raise
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"{parameters.config.origin}: its base and scaling make no valid RoPE: {error}") from error
