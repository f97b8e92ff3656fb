"""Reads a transformers-style config into a `Description`, guided by the family's row."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..axes import Axes, Interleaved, Sections
from ..core.plan import MAX_HEAD_DIM
from ..core.scalars import integer, positive
from ..scaling import Frequencies, Scaling, Yarn
from . import layers, stray_keys
from .description import ConfigError, Description, RopeFields
from .family import Family, Kind
from .identify import identify
from .keys import Keys, Value
from .parameters import BASE, FRACTION, MAX_LENGTH, TRAINED_LENGTH, Parameters, gather
from .patterns import FULL
from .scalings import base_multiplier, read_fraction, read_scaling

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
    counted = layers.kinds_of(config, family)
    kinds = [FULL] if counted is None else counted
    rotates = family.rotates(config, kinds)
    scaled = layers.scaled_layers(config, len(kinds))
    own_keys = layers.own_keys(config, len(kinds))
    own_values = layers.own_values(config, family, len(kinds))

    forms: list[_Form] = []
    distinct: list[RopeFields] = []
    found = []
    for i, kind in enumerate(kinds):
        raws = {name: values[i] for name, values in own_values.items()}
        form = _Form(kind, rotates[i], i in scaled, own_keys[i], raws)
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


def _layer(config: Keys, family: Family, form: _Form, overrides: Overrides) -> RopeFields:
    kind = family.by_kind.get(form.kind, Kind())
    if kind.family:
        family, config = kind.family, kind.family.view(config)
    config = _seen_by(config, kind, form.own_keys)
    head_dim = read_head_dim(config, overrides, latent=family.latent)
    identity = RopeFields(head_dim, rotary_dim=0)
    if (form.kind in layers.WITHOUT_ROPE and not kind.family) or not (form.rotates or family.softmax):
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


def _seen_by(config: Keys, kind: Kind, own_keys: Mapping[str, Any]) -> Keys:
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


def _width(parameters: Parameters, family: Family, head_dim: int, overrides: Overrides) -> int:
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


def read_base(parameters: Parameters, family: Family) -> float:
    config = parameters.config
    # Some configs switch RoPE off with a null base, so that is not given the family's default.
    null = config.is_null(config.names[BASE][0]) or any(section.is_null(BASE) for section in parameters.sections)
    if not (base := parameters.stated(BASE) if null else parameters.get(BASE)):
        raise config.missing(BASE, "The model may have no RoPE. If it has, state its base in the config or pass base=")
    ratio = config.get(family.base_ratio_key) if family.base_ratio_key else None
    return base.number() * (ratio.number() if ratio else 1)


def _pairing(config: Keys, family: Family) -> str:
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


def _axes(parameters: Parameters, family: Family, pairs: int) -> Axes | None:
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
