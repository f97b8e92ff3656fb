"""Finds the text model in a config, and reads it into a `Description`, guided by the row of its family."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..axes import Axes, Interleaved, Sections
from ..core.plan import MAX_HEAD_DIM
from ..core.scalars import integer, positive
from ..scaling import Frequencies, Scaling, Yarn
from . import stray_keys
from .description import ConfigError, Description, RopeFields
from .family import FULL, INDEXED, LINEAR, SLIDING, LayerKind, TextFamily
from .keys import BASE, FRACTION, MAX_LENGTH, TRAINED_LENGTH, Keys, Parameters, Value
from .scalings import base_multiplier, gather, read_fraction, read_scaling
from .tables.text import FAMILIES, PARAMS_JSON, ROPE_OF_OTHER_PARTS, TEXT_MODELS, UNKNOWN, UNKNOWN_BY_KEY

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
    family: TextFamily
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


def _unknown(model_type: str, config: Keys, overrides: Mapping[str, Any]) -> TextFamily:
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


def kinds_of(config: Keys, family: TextFamily) -> Sequence[str] | None:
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


def own_values(config: Keys, family: TextFamily, count: int) -> dict[str, list[float]]:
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


def _kind(item: Value, family: TextFamily) -> str:
    kind = _OLDER_KINDS.get(item.name(), item.name())
    if kind not in _WITH_ROPE and kind not in WITHOUT_ROPE and kind not in family.by_kind:
        known = ", ".join(sorted({*_WITH_ROPE, *WITHOUT_ROPE, *family.by_kind}))
        raise item.error(f", a kind of layer whose RoPE is unknown. The known kinds are {known}")
    return kind


MAX_FORMS = 64

Overrides = Mapping[str, Any]


class _Form(NamedTuple):
    """All that sets one layer apart from another. Layers with equal forms are read once."""

    kind: str
    rotates: bool
    scaled: bool
    own_keys: dict[str, Any]
    own_values: dict[str, float]


def read(source: Keys, overrides: Overrides) -> Description:
    """What `overrides` replace is not read, so that each is a way past a refusal. The caller applies them."""
    model_type, family, config, outer = identify(source, overrides)
    counted = kinds_of(config, family)
    kinds = [FULL] if counted is None else counted
    rotates = family.rotates(config, kinds)
    scaled = scaled_layers(config, len(kinds))
    changes = own_keys(config, len(kinds))
    lists = own_values(config, family, len(kinds))

    forms: list[_Form] = []
    distinct: list[RopeFields] = []
    found = []
    for i, kind in enumerate(kinds):
        raws = {name: values[i] for name, values in lists.items()}
        form = _Form(kind, rotates[i], i in scaled, changes[i], raws)
        if form not in forms:
            if len(forms) == MAX_FORMS:
                raise ConfigError(f"{config.origin}: its layers are of more than {MAX_FORMS} different forms")
            forms.append(form)
            distinct.append(_layer(config, family, form, overrides))
        found.append(distinct[forms.index(form)])
    if "rotary_dim" not in overrides and all(layer.rotary_dim == 0 for layer in distinct):
        raise ConfigError(f"{config.origin}: the model has no RoPE in any layer (model_type is {model_type!r})")
    known = family.known_keys()
    stray_keys.check(config, known, distinct, overrides)
    for enclosing in outer:
        stray_keys.check_outer(enclosing, config, known, distinct, overrides)

    longest = value.integer() if (value := config.get(MAX_LENGTH)) else None
    return Description(
        config.origin,
        model_type,
        tuple(found),
        tuple(kinds),
        trained_length=_trained_length(config, distinct) or longest,
        max_length=longest,
        counted=counted is not None,
    )


def _layer(config: Keys, family: TextFamily, form: _Form, overrides: Overrides) -> RopeFields:
    kind = family.by_kind.get(form.kind, LayerKind())
    if kind.family:
        family, config = kind.family, kind.family.view(config)
    config = _seen_by(config, kind, form.own_keys)
    head_dim = read_head_dim(config, overrides, latent=family.latent)
    identity = RopeFields(head_dim, rotary_dim=0)
    if (form.kind in WITHOUT_ROPE and not kind.family) or not (form.rotates or family.softmax):
        return identity
    parameters = gather(config, family, form.kind, kind, form.scaled, form.own_values)
    if parameters is None or not (width := _width(parameters, family, head_dim, overrides)):
        return identity
    base = positive("base", overrides["base"]) if "base" in overrides else read_base(parameters, family)
    scaling = None if "scaling" in overrides else read_scaling(parameters, family, width // 2)
    if "base" not in overrides and "scaling" not in overrides:
        base *= base_multiplier(parameters)
    if not form.rotates:  # latent attention scales its softmax in these layers too
        return replace(identity, scaling=scaling) if scaling and scaling.softmax_factor != 1 else identity
    if isinstance(scaling, Yarn) and base <= 1 and "base" not in overrides:
        raise parameters.need(BASE).error(", but YaRN needs a base above 1")
    if family.reverse:
        scaling = _reversed(parameters, scaling, base, width // 2)
    start = head_dim - width if family.trailing else 0
    return RopeFields(
        head_dim,
        base,
        rotary_dim=None if start + width == head_dim else width,
        rotary_start=start,
        pairing=overrides.get("pairing") or _pairing(config, family),
        scaling=scaling,
        axes=None if "axes" in overrides else _axes(parameters, family, width // 2),
    )


def _seen_by(config: Keys, kind: LayerKind, own_keys: Mapping[str, Any]) -> Keys:
    """The config with one layer's own keys, names and defaults."""
    names, defaults = dict(config.names), {**config.defaults, **kind.defaults}
    if kind.base_key:
        names[BASE] = (kind.if_null if kind.if_null and config.is_null(kind.base_key) else kind.base_key,)
    if kind.base:
        defaults[BASE] = kind.base
    if kind.head and "per_layer_config" not in config.raw and (kind.head[1] or config.stated(kind.head[0])):
        names["head_dim"], defaults["head_dim"] = kind.head[:1], kind.head[1]
    return replace(config, raw={**config.raw, **own_keys} if own_keys else config.raw, names=names, defaults=defaults)


def read_head_dim(config: Keys, overrides: Overrides, *, latent: bool = False) -> int:
    """The config's head size, on which its `partial_rotary_factor` counts. If it has no valid one, the caller's."""
    try:
        return _stated_head_dim(config, latent)
    except ConfigError:
        if "head_dim" not in overrides:
            raise
    return int(overrides["head_dim"])


def _stated_head_dim(config: Keys, latent: bool) -> int:
    # A null head_dim asks for hidden_size / num_attention_heads, even where the family has a default.
    derived = config.is_null("head_dim") and not latent
    if value := config.stated("head_dim") if derived else config.get("head_dim"):
        return value.integer(most=MAX_HEAD_DIM)
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if not hidden or not heads:
        raise config.missing(
            "num_attention_heads" if hidden else "hidden_size", "Add it or head_dim, or pass head_dim="
        )
    head_dim = hidden.integer() // heads.integer()
    if not 1 <= head_dim <= MAX_HEAD_DIM:
        raise hidden.error(f" and {heads}, so head_dim is {head_dim}, but must be from 1 to {MAX_HEAD_DIM:,}")
    return head_dim


def _width(parameters: Parameters, family: TextFamily, head_dim: int, overrides: Overrides) -> int:
    """How many features are rotated."""
    if "rotary_dim" in overrides:
        return head_dim if overrides["rotary_dim"] is None else integer("rotary_dim", overrides["rotary_dim"])
    config = parameters.config
    fraction = count = None
    # Proportional RoPE spends the fraction on its frequencies, and keeps the whole head's pairs.
    if not family.latent and parameters.type != "proportional":
        fraction = parameters.stated(FRACTION)
        count = None if parameters.inner(FRACTION) else config.stated("rotary_dim")
        if not fraction and not count:
            fraction = parameters.get(FRACTION)
            count = None if config.is_null("rotary_dim") else config.default("rotary_dim")
    width = int(head_dim * read_fraction(fraction)) if fraction else head_dim
    if count:
        if fraction and count.integer(zero=True) != width:
            raise count.error(f", but {fraction}, which makes {width} of {head_dim}. Correct one, or pass rotary_dim=")
        width = count.integer(zero=True, most=head_dim)
    if width % 2 and "head_dim" not in overrides:
        cause = count or fraction or Value(config.origin, config.spell("head_dim"), head_dim)
        raise cause.error(
            f", so {width} features would be rotated, but they form pairs. Correct it, or pass rotary_dim="
        )
    return width


def read_base(parameters: Parameters, family: TextFamily) -> float:
    config = parameters.config
    # Some configs switch RoPE off with a null base, so that is not given the family's default.
    null = config.is_null(config.names[BASE][0]) or any(section.is_null(BASE) for section in parameters.sections)
    if not (base := parameters.stated(BASE) if null else parameters.get(BASE)):
        raise config.missing(BASE, "The model may have no RoPE. If it has, state its base in the config or pass base=")
    ratio = config.get(family.base_ratio_key) if family.base_ratio_key else None
    return base.number() * (ratio.number() if ratio else 1)


def _pairing(config: Keys, family: TextFamily) -> str:
    """`rope_traditional` is MLX's name for adjacent pairs."""
    keys = ("rope_traditional", "rope_interleave") if family.latent else ("rope_traditional",)
    if stated := replace(config, names={"adjacent": keys}).stated("adjacent"):
        return "adjacent" if stated.flag() else "half"
    return family.pairing


def _reversed(parameters: Parameters, scaling: Scaling | None, base: float, pairs: int) -> Frequencies:
    if scaling and scaling.for_length(1) is not scaling:
        raise (parameters.type_value or parameters.need(BASE)).error(
            ", which depends on the length, but this family rotates the other way and so needs fixed frequencies. "
            "Pass scaling=Frequencies(...) with negative values"
        )
    frequencies = np.array([base ** (-i / pairs) for i in range(pairs)])
    if scaling is None:
        return Frequencies(tuple(-frequencies))
    return Frequencies(tuple(-scaling.scale(frequencies, base)), attention_factor=scaling.attention_factor)


def _axes(parameters: Parameters, family: TextFamily, pairs: int) -> Axes | None:
    if family.axes == "alternate":
        return Interleaved((pairs - pairs // 2, pairs // 2))
    asked = parameters.type_value and parameters.type_value.name() == "mrope"
    if family.axes == "text" or not (asked or parameters.get("mrope_section")):
        return None
    value = parameters.need("mrope_section")
    counts = [item.integer(zero=True) for item in value.items(1, 16)]
    stated = parameters.get("mrope_interleaved") or parameters.get("interleaved")
    if stated.flag() if stated else family.axes == "interleaved":
        # The models' code gives pairs to the later axes in rotation, and the rest to the first, whatever its count.
        later = [min(count, len(range(axis, pairs, len(counts)))) for axis, count in enumerate(counts[1:], 1)]
        return Interleaved((pairs - sum(later), *later))
    if sum(counts) != pairs:
        raise value.error(f", but must add up to the {pairs} pairs that are rotated. Correct it, or pass axes=")
    return Sections(tuple(counts))


def _trained_length(config: Keys, found: list[RopeFields]) -> int | None:
    for layer in found:
        if length := getattr(layer.scaling, "trained_length", None):
            return int(length)
    return value.integer() if (value := config.stated(TRAINED_LENGTH)) else None
