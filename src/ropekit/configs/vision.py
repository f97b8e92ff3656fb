"""Finds a vision tower or a diffusion transformer in a config, and reads it into a `Description`."""

from typing import NamedTuple

from ..core.scalars import positive
from ..scaling import Scaling
from . import scalings, stray_keys, text
from .description import ConfigError, Description, Overrides, RopeFields
from .family import LayerKind, Pairs, TextFamily, VisionFamily
from .keys import BASE, FRACTION, Keys, Parameters
from .tables.vision import DIFFUSION, NOMIC_VISION, TOWER_ALWAYS_OF, TOWER_OF, TOWERS
from .text import MAX_DEPTH, model_type_of, read_base, read_head_dim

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
    if model_type == "nomic_bert" and config.get("img_size"):
        return _tower(NOMIC_VISION, config)
    if model_type in TOWERS:
        return _tower(model_type, config)
    if any(map(config.get, ("text_config", "vision_config", "vocab_size"))):
        return None
    # transformers 4 gave some towers the `model_type` of their larger model.
    if config.get("depth") and (row := _row(model_type)):
        return _tower(row, config)
    # A model for depth or segmentation is read through its backbone.
    if (backbone := config.part("backbone_config")) and (inner := model_type_of(backbone)) in TOWERS:
        return _tower(inner, backbone)
    return None


def find(config: Keys) -> VisionModel:
    """The model itself if it is a vision model, and otherwise the tower inside it."""
    for _ in range(MAX_DEPTH):
        if model := itself(config):
            return model
        outer_type = model_type_of(config)
        key = next((key for key in _VISION_KEYS if config.part(key)), None)
        if key is None:
            break
        config = config.need(key).keys()
        if outer_type in TOWER_ALWAYS_OF:
            return VisionModel("model_type", *TOWER_ALWAYS_OF[outer_type], config)
        if key == "vision_config" and (row := _row(model_type_of(config) or outer_type)):
            return _tower(row, config)
    named = config.get("_class_name") or config.get("model_type") or f"{config.path}model_type is missing"
    what = "no vision model whose RoPE is known" if config.path else "no known vision model, and has no vision_config"
    hint = stray_keys.advice_on_parts(stray_keys.parts_with_rope(config))
    raise ConfigError(f"{config.origin}: {named}, so it is {what}. If its code has RoPE, build the Rope by hand{hint}")


def read(model: VisionModel, overrides: Overrides, *, loaded: bool) -> Description:
    """The arguments are as for `text.read`."""
    key, name, family, config = model
    family.check(config, f"{config.path}{key} is {name!r}", overrides)
    if family.permuted and not loaded:
        family = family.but(pairing="adjacent")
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
    parameters = scalings.gather(config, _PLAIN, _KIND, LayerKind(), True, {}, overrides)
    if parameters is None:
        raise ConfigError(f"{config.origin}: its rope_parameters are null, so the model has no RoPE")
    if "base" in overrides:
        base = positive("base", overrides["base"])
    else:
        base = family.defaults[BASE] if family.fixed_base else read_base(parameters, _PLAIN)
    fraction = parameters.inner(FRACTION)
    if fraction and fraction.raw != 1 and FRACTION not in family.other_keys and "rotary_dim" not in overrides:
        raise fraction.error(", but this family's code ignores it. Remove it, or pass rotary_dim= and axes=")
    try:
        pairs = family.split(config, head_dim)
    except ConfigError:
        if "axes" not in overrides or family.own_frequencies:
            raise
        return RopeFields(
            head_dim,
            base,
            pairing=family.pairing,
            scaling=_scaling(parameters, family, base, (head_dim // 2,), overrides),
        )
    width = 2 * sum(pairs)
    return RopeFields(
        width if family.head_is_sum else head_dim,
        base,
        rotary_dim=None if width == head_dim or family.head_is_sum else width,
        pairing=family.pairing,
        scaling=_scaling(parameters, family, base, pairs, overrides),
        axes=family.layout(pairs) if family.layout else None,
    )


def _scaling(
    parameters: Parameters, family: VisionFamily, base: float, pairs: Pairs, overrides: Overrides
) -> Scaling | None:
    """The family's own frequencies if it has any, and otherwise the config's scaling unless the caller replaces it."""
    stated = None
    if "scaling" not in overrides:
        if family.layout and parameters.type_value and parameters.type != "default":
            raise parameters.type_value.error(", but this family's code has no such scaling. Remove it")
        stated = scalings.read_scaling(parameters, _PLAIN, sum(pairs))
    try:
        return family.own_frequencies(parameters.config, base, pairs) if family.own_frequencies else stated
    except ConfigError:
        raise
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"{parameters.config.origin}: its base and scaling make no valid RoPE: {error}") from error
