"""Gathers one layer's RoPE parameters from the keys of transformers 5 and the older ones, and makes their `Scaling`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ..scaling import (
    NTK,
    Divisors,
    DynamicNTK,
    Frequencies,
    Linear,
    Llama3,
    LongRope,
    Proportional,
    Scaling,
    SteppedNTK,
    Vector,
    Yarn,
    head_frequencies,
)
from .description import ConfigError, Overrides, RopeFields
from .family import LayerKind, TextFamily
from .keys import (
    BASE,
    BESIDE_SCALING,
    FRACTION,
    MAX_LENGTH,
    SECTIONS,
    TRAINED_LENGTH,
    TYPE_KEYS,
    Keys,
    Parameters,
    Value,
)

OLDER_TYPES = {"su": "longrope", "mrope": "default", "deepseek_yarn": "yarn"}
GTE_NTK = "GTE's ntk"
"""The `rope_type` that GTE's row gives to its `ntk`. No config can name it, since names are read in lower case."""
MISTRAL_QUERY_SCALE = "1 + {:g} * ln(1 + floor(p / {})) at position p, in every layer"


def gather(
    config: Keys,
    family: TextFamily,
    name: str,
    kind: LayerKind,
    scaled: bool,
    own: Mapping[str, float],
    overrides: Overrides,
) -> Parameters | None:
    """The parameters of a layer whose kind is `name`, or None if it has no RoPE."""
    label = kind.label or name
    sections: list[Keys] = []
    keyed = False
    added = _added_scaling(config, family)
    for key in SECTIONS:
        if not (value := config.stated(key)) or not (section := value.keys()).raw:
            continue
        if not _is_keyed(section, label):
            if family.keyed and (added or not keyed):
                raise _not_keyed(value)
            section = section if kind.scaled else _unscaled(section)
            sections.append(_without(section, BASE) if kind.base_key else section)
        elif not keyed:
            if section.is_null(label):
                return None
            if label not in section.raw:
                raise section.missing(label, "Add it to the config, or null if those layers have no RoPE")
            keyed = True
            sections += [section.need(label).keys(), _shared(section)]
            _check_kinds_are_known(config, family, value)
    if not keyed:
        if family.keyed and (flat := config.stated(BASE)):
            raise _not_keyed(flat)
        if kind.parameters is None:
            return None
    assumed = Keys(config.origin, {} if sections else kind.parameters or family.parameters, "the family's default ")
    if not scaled:
        sections = [_unscaled(section) for section in sections]
    for older in sections[1 + keyed :]:
        _check_agree(sections[0], older, family, overrides)
    types = [_type(section, family) for section in (*sections, assumed)]
    named = [found for found in types if found]
    if added:
        named.sort(key=lambda found: found[0] == "default")
    rope_type, type_value = named[0] if named else ("default", None)
    # An older section fills the newer one's gaps, unless it describes another scaling.
    sections = [
        _unscaled(section) if found and found[0] != rope_type else section
        for section, found in zip(sections, types, strict=False)
    ]
    return Parameters(config, Keys(config.origin, own, config.path), sections, assumed, rope_type, type_value)


def _check_agree(newer: Keys, older: Keys, family: TextFamily, overrides: Overrides) -> None:
    """Refuses `rope_parameters` and `rope_scaling` that disagree, since programs differ in which one they obey."""
    ours, theirs = _type(newer, family), _type(older, family)
    clashes = [(ours[1], theirs[1])] if ours and theirs and ours[0] not in ("default", theirs[0]) else []
    clashes += [(value, other) for key, value in newer.entries() if key not in TYPE_KEYS and (other := older.get(key))]
    for value, other in clashes:
        key = value.key.rpartition(".")[2]
        argument = {BASE: "base", FRACTION: "rotary_dim"}.get(key, "axes" if key in BESIDE_SCALING else "scaling")
        if value.raw != other.raw and argument not in overrides:
            raise value.error(f", but {other}, and programs differ in which they obey. Remove one, or pass {argument}=")


def _added_scaling(config: Keys, family: TextFamily) -> bool:
    """Whether `rope_scaling` names a scaling that `rope_parameters` do not, as when it is pasted from a model card."""
    newer, older = map(config.stated, SECTIONS)
    if not newer or not older or not (pasted := _type(older.keys(), family)):
        return False
    by_layer_type = (value.keys() for _, value in newer.keys().entries() if isinstance(value.raw, Mapping))
    types = (_type(section, family) for section in (newer.keys(), *by_layer_type))
    return pasted[0] not in ("default", *(found[0] for found in types if found))


def _is_keyed(section: Keys, label: str) -> bool:
    return label in section.raw or any(str(key).endswith("_attention") for key in section.raw)


def _shared(section: Keys) -> Keys:
    """What stands beside the entries for the layer types. It fills their gaps."""
    return replace(section, raw={key: raw for key, raw in section.raw.items() if not isinstance(raw, Mapping)})


def _unscaled(section: Keys) -> Keys:
    return replace(section, raw={key: section.raw[key] for key in BESIDE_SCALING if key in section.raw})


def _without(section: Keys, name: str) -> Keys:
    return replace(section, raw={key: raw for key, raw in section.raw.items() if key != name})


def _not_keyed(value: Value) -> ConfigError:
    return value.error(", but this family's layers differ. State rope_parameters for each layer type instead")


def _check_kinds_are_known(config: Keys, family: TextFamily, value: Value) -> None:
    entries = [raw for raw in value.raw.values() if raw is None or isinstance(raw, Mapping)]
    if not family.kinds and not config.get("layer_types") and any(raw != entries[0] for raw in entries):
        raise config.missing("layer_types", f"Add it to the config, since {value.key} differ by layer type")


def _type(section: Keys, family: TextFamily) -> tuple[str, Value] | None:
    meanings = {**OLDER_TYPES, **family.types}
    found = [(meanings.get(value.name(), value.name()), value) for key in TYPE_KEYS if (value := section.get(key))]
    # transformers 4 wrote `"type": "default"` back into configs, where it stays when someone adds a rope_type.
    if len(found) == 2 and found[1][0] not in (found[0][0], "default"):
        raise found[0][1].error(f", but {found[1][1]}. They name one setting: correct or remove one of them")
    return found[0] if found else None


def read_scaling(parameters: Parameters, family: TextFamily, pairs: int) -> Scaling | None:
    scaling = None
    if (value := parameters.type_value) and parameters.type != "default":
        if parameters.type not in _READERS:
            known = ", ".join(("default", *(name for name in _READERS if name != GTE_NTK)))
            raise value.error(
                f", an unknown scaling. If it is misspelt, use one of {known}. Otherwise pass the formula of the "
                "model's code as scaling=, and do not go by its name: GTE's 'ntk', for one, is not ropekit's NTK"
            )
        scaling = _checked(value, lambda: _READERS[parameters.type](parameters, family, pairs))
    parameters.check_all_read()
    if (own := family.scaling_key) and (stated := parameters.config.get(own.key)):
        other = _checked(stated, lambda: own.read(stated, parameters.config))
        if scaling and other and scaling != other:
            raise stated.error(f", but {value}, and they make different scalings. Remove one, or pass scaling=")
        return scaling or other
    return scaling


def own_scaling(parameters: Parameters) -> Scaling | None:
    """What stays of the config's scaling when the caller replaces it: which pairs proportional RoPE leaves still."""
    fraction = parameters.get(FRACTION) if parameters.type == "proportional" else None
    return Proportional(read_fraction(fraction)) if fraction else None


def composed(layer: RopeFields, scaling: Scaling | None, subject: str) -> Scaling | None:
    """`scaling` on top of the family's own frequencies, which `layer.scaling` holds. `subject` starts the error."""
    own = layer.scaling
    if own is None or isinstance(scaling, Frequencies) or type(own) is type(scaling) is Proportional:
        return scaling
    if scaling is None:
        return own
    if isinstance(scaling, Linear) and isinstance(own, Linear | Proportional):
        return replace(own, factor=own.factor * scaling.factor)

    def frequencies(scaling: Scaling | None) -> Vector:
        pairs = (layer.rotary_dim or layer.head_dim - layer.rotary_start) // 2
        return head_frequencies(layer.base, pairs, scaling, layer.axes)

    ratios = frequencies(own) / frequencies(None)
    # Most scalings look at each frequency, so their meaning is clear only for pairs that keep theirs or stand still.
    is_clear = isinstance(scaling, Linear) or np.isin(np.abs(ratios), (0, 1)).all()
    if not is_clear or scaling.for_length(1) is not scaling or scaling.softmax_factor != 1:
        raise ConfigError(
            f"{subject}, but this family has frequencies of its own or rotates the other way, and that cannot be "
            f"combined with {type(scaling).__name__}. Pass the frequencies that you want as scaling=Frequencies(...)"
        )
    return Frequencies(tuple(ratios * frequencies(scaling)), attention_factor=scaling.attention_factor)


def base_multiplier(parameters: Parameters) -> float:
    """What the config's scaling multiplies the base by."""
    return max(parameters.need("factor").number(), 1.0) if parameters.type == GTE_NTK else 1.0


def _checked(cause: Value, read: Callable[[], Scaling | None]) -> Scaling | None:
    """Names the config's key in the error of a scaling that rejects its arguments."""
    try:
        return read()
    except ConfigError:
        raise
    except ValueError as error:
        raise cause.error(f", and its {error}") from None


def _gte_ntk(parameters: Parameters, family: TextFamily, pairs: int) -> Scaling | None:
    """GTE multiplies the base by `factor`, and divides every frequency by `factor ** (2 / rotary_dim)`."""
    factor = base_multiplier(parameters)
    return Linear(factor ** (1 / pairs)) if factor > 1 else None


def _linear(parameters: Parameters, family: TextFamily, pairs: int) -> Scaling:
    return Linear(parameters.need("factor").number())


def _dynamic(parameters: Parameters, family: TextFamily, pairs: int) -> Scaling:
    if (alpha := parameters.get("alpha")) and alpha.number(zero=True):
        # Hunyuan: a fixed NTK scaling, beside keys that its code never reads.
        parameters.read.update(("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"))
        return NTK(alpha.number())
    factor, length = parameters.need("factor").number(), parameters.need(MAX_LENGTH)
    _check_equal(parameters.inner(TRAINED_LENGTH), length, "dynamic NTK starts")
    return DynamicNTK(factor, length.integer())


def _yarn(parameters: Parameters, family: TextFamily, pairs: int) -> Scaling:
    length = _trained_length(parameters)
    # Only a factor that is null, not one that is missing, stands for the ratio of the lengths.
    if not parameters.get("factor") and any(section.is_null("factor") for section in parameters.sections):
        factor = parameters.need(MAX_LENGTH).integer() / length
    else:
        factor = parameters.need("factor").number()
    if (share := parameters.get("extrapolation_factor")) and share.number(zero=True) != 1:
        raise share.error(", but only 1 is known. Pass scaling=")

    def magnitude(key: str, default: float) -> float:
        weight = _number(parameters, key, default, zero=True)
        return 0.1 * weight * math.log(max(factor, 1.0)) + 1

    # DeepSeek-V2 moves a part of YaRN's magnitude from the rotated slice to the whole score. `attn_factor` is the
    # multiplier of the YaRN authors' code.
    whole = magnitude("mscale_all_dim", 0.0)
    derived = magnitude("mscale", 1.0) / whole * _number(parameters, "attn_factor", 1.0)
    truncate = parameters.get("truncate")
    return Yarn(
        factor,
        length,
        beta_fast=_number(parameters, "beta_fast", 32.0),
        beta_slow=_number(parameters, "beta_slow", 1.0),
        truncate=truncate.flag() if truncate else True,
        attention_factor=_number(parameters, "attention_factor", derived),
        softmax_factor=whole * whole if family.softmax else 1.0,
    )


def _longrope(parameters: Parameters, family: TextFamily, pairs: int) -> Scaling:
    short, long = (
        tuple(item.number() for item in parameters.need(key).items(pairs, pairs))
        for key in ("short_factor", "long_factor")
    )
    length = _trained_length(parameters)
    magnitudes = {}
    if stated := parameters.get("attention_factor"):
        magnitudes["attention_factor"] = stated.number()
    if parameters.get("short_mscale") or parameters.get("long_mscale"):
        magnitudes["attention_factor"] = parameters.need("short_mscale").number()
        magnitudes["long_attention_factor"] = parameters.need("long_mscale").number()
    if stated := parameters.get("factor"):
        factor = stated.number()
        if factor == 1 and short == long and "long_attention_factor" not in magnitudes:
            return Divisors(short, **magnitudes)  # as `hf.set_scaling` writes a scaling that configs have no type for
    elif magnitudes and not parameters.get(MAX_LENGTH):
        factor = 1.0
    else:
        factor = parameters.need(MAX_LENGTH).integer() / length
    return LongRope(short, long, length, factor=factor, **magnitudes)


def _llama3(parameters: Parameters, family: TextFamily, pairs: int) -> Scaling:
    parameters.need(TRAINED_LENGTH)
    return Llama3(
        parameters.need("factor").number(),
        _trained_length(parameters),
        low_freq_factor=parameters.need("low_freq_factor").number(),
        high_freq_factor=parameters.need("high_freq_factor").number(),
    )


def _proportional(parameters: Parameters, family: TextFamily, pairs: int) -> Scaling:
    fraction = parameters.get(FRACTION)
    return Proportional(read_fraction(fraction) if fraction else 1.0, factor=_number(parameters, "factor", 1.0))


def read_fraction(value: Value) -> float:
    if value.number(zero=True) > 1:
        raise value.error(", but must be from 0 to 1")
    return value.number(zero=True)


def _trained_length(parameters: Parameters) -> int:
    length = parameters.get(TRAINED_LENGTH) or parameters.get(MAX_LENGTH) or parameters.need(TRAINED_LENGTH)
    if "rope_parameters" not in length.key:  # the newer section wins outright; two older keys must agree
        _check_equal(parameters.config.stated(TRAINED_LENGTH), length, "the scaling starts")
    return length.integer()


def _check_equal(one: Value | None, other: Value, what: str) -> None:
    if one and one.integer() != other.integer():
        raise one.error(f", but {other}, so it is unclear where {what}. Make them equal, or pass scaling=")


def _number(parameters: Parameters, name: str, default: float, *, zero: bool = False) -> float:
    return value.number(zero=zero) if (value := parameters.get(name)) else default


_READERS: dict[str, Callable[[Parameters, TextFamily, int], Scaling | None]] = {
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
    GTE_NTK: _gte_ntk,
}


# Scalings that a family states in a key of its own, not in `rope_scaling`.


def qwen_scaling(switch: Value, config: Keys) -> Scaling | None:
    return SteppedNTK(config.need("seq_length").integer()) if switch.flag() else None


def nomic_scaling(factor: Value, config: Keys) -> Scaling | None:
    if not factor.number(zero=True):
        return None
    return DynamicNTK(factor.number(), config.need("max_trained_positions").integer())


def phi3_small_scaling(position_scale: Value, config: Keys) -> Scaling | None:
    return None if position_scale.number() == 1 else Linear(1 / position_scale.number())


def meta_scaling(switch: Value, config: Keys) -> None:
    if switch.flag():
        raise switch.error(
            ", but the factor differs between models. Pass the rope_scaling of the model's config.json: "
            "scaling=Llama3(8, 8192) for Llama 3.1 and 3.3, scaling=Llama3(32, 8192) for Llama 3.2 1B and 3B, "
            "scaling=Llama3(16, 8192, high_freq_factor=1) for Llama 4 Scout"
        )


def deepseek_scaling(factor: Value, config: Keys) -> Scaling | None:
    """DeepSeek's inference code applies YaRN if `max_seq_len` is past the trained length, with no attention factor."""
    length = config.need("original_seq_len").integer()
    if config.need("max_seq_len").integer() <= length:
        return None
    magnitude = 0.1 * config.need("mscale").number(zero=True) * math.log(factor.number()) + 1
    fast, slow = (config.need(key).number() for key in ("beta_fast", "beta_slow"))
    return Yarn(
        factor.number(), length, beta_fast=fast, beta_slow=slow, attention_factor=1, softmax_factor=magnitude**2
    )


def mistral_scaling(block: Value, config: Keys) -> Scaling:
    """The `yarn` block of a `params.json`. `apply_scale` says whether YaRN's attention factor is used."""
    names = ("factor", "original_max_position_embeddings", "beta", "alpha", "apply_scale")
    keys = Keys(
        config.origin, block.keys().raw, f"{block.key}.", defaults={"beta": 32, "alpha": 1, "apply_scale": True}
    )
    for key, value in keys.entries():
        if key not in names:
            raise value.error(f", but {block.key} has only {', '.join(names)}. Correct or remove it, or pass scaling=")
    factor, length, beta, alpha, apply_scale = map(keys.need, names)
    magnitude = Yarn(factor.number(), length.integer()).attention_factor if apply_scale.flag() else 1.0
    # In latent attention the factor multiplies the whole score, as in DeepSeek V3, and not the rotated slice alone.
    latent = config.get("qk_rope_head_dim")
    return Yarn(
        factor.number(),
        length.integer(),
        beta_fast=beta.number(),
        beta_slow=alpha.number(),
        attention_factor=1.0 if latent else magnitude,
        softmax_factor=magnitude**2 if latent else 1.0,
    )
