"""From a `rope_type` and its parameters to a `Scaling`: one small reader for each type."""

import math
from collections.abc import Callable

from ..scaling import NTK, DynamicNTK, Linear, Llama3, LongRope, Proportional, Scaling, Yarn
from .description import ConfigError
from .family import Family
from .keys import Value
from .parameters import FRACTION, MAX_LENGTH, TRAINED_LENGTH, Parameters

GTE_NTK = "GTE's ntk"
"""The `rope_type` that GTE's row gives to its `ntk`. No config can name it, since names are read in lower case."""


def read_scaling(parameters: Parameters, family: Family, pairs: int) -> Scaling | None:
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


def _gte_ntk(parameters: Parameters, family: Family, pairs: int) -> Scaling | None:
    """GTE multiplies the base by `factor`, and divides every frequency by `factor ** (2 / rotary_dim)`."""
    factor = base_multiplier(parameters)
    return Linear(factor ** (1 / pairs)) if factor > 1 else None


def _linear(parameters: Parameters, family: Family, pairs: int) -> Scaling:
    return Linear(parameters.need("factor").number())


def _dynamic(parameters: Parameters, family: Family, pairs: int) -> Scaling:
    if (alpha := parameters.get("alpha")) and alpha.number(zero=True):
        # Hunyuan: a fixed NTK scaling, beside keys that its code never reads.
        parameters.read.update(("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"))
        return NTK(alpha.number())
    factor, length = parameters.need("factor").number(), parameters.need(MAX_LENGTH)
    _check_equal(parameters.inner(TRAINED_LENGTH), length, "dynamic NTK starts")
    return DynamicNTK(factor, length.integer())


def _yarn(parameters: Parameters, family: Family, pairs: int) -> Scaling:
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


def _longrope(parameters: Parameters, family: Family, pairs: int) -> Scaling:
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
    elif magnitudes and not parameters.get(MAX_LENGTH):
        factor = 1.0
    else:
        factor = parameters.need(MAX_LENGTH).integer() / length
    return LongRope(short, long, length, factor=factor, **magnitudes)


def _llama3(parameters: Parameters, family: Family, pairs: int) -> Scaling:
    parameters.need(TRAINED_LENGTH)
    return Llama3(
        parameters.need("factor").number(),
        _trained_length(parameters),
        low_freq_factor=parameters.need("low_freq_factor").number(),
        high_freq_factor=parameters.need("high_freq_factor").number(),
    )


def _proportional(parameters: Parameters, family: Family, pairs: int) -> Scaling:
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


_READERS: dict[str, Callable[[Parameters, Family, int], Scaling | None]] = {
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
    GTE_NTK: _gte_ntk,
}
