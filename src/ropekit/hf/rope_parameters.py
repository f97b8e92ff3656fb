"""Writes a `Scaling` into a transformers config, as the keys of its `rope_parameters`."""

import math
from collections.abc import Callable
from typing import Any

from ..configs.description import Description
from ..scaling import NTK, DynamicNTK, Linear, Llama3, LongRope, Proportional, Scaling, Yarn
from .errors import PatchError

Parameters = dict[str, Any]

_TRAINED_LENGTH = "original_max_position_embeddings"
_MAX_LENGTH = "max_position_embeddings"
# Keys that belong to a scaling, and go with it. The others, such as `rope_theta` and `mrope_section`, stay.
_SCALING_KEYS = {
    *("rope_type", "type", "factor", "alpha", "attention_factor", "attn_factor", "extrapolation_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "finetuned"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "short_mscale", "long_mscale"),
    *(_TRAINED_LENGTH, _MAX_LENGTH),
}


def write(config: Any, description: Description, scaling: Scaling | None) -> None:
    """Gives the text model's `config`, which `description` describes, this scaling in place of its own."""
    if scaling is not None and type(scaling) not in _WRITERS:
        raise PatchError(
            f"a transformers config cannot express {type(scaling).__name__}. Most models take Linear, DynamicNTK, "
            "Yarn, Llama3 or LongRope"
        )
    if not (old := getattr(config, "rope_parameters", None)):
        raise PatchError(f"a {description.family} config has no rope_parameters, so it cannot express a scaling")
    keys = {"rope_type": "default"} if scaling is None else _WRITERS[type(scaling)](scaling)
    if by_type := [name for name, value in old.items() if isinstance(value, dict)]:
        # As in Gemma 3 and OLMo 3, a scaling passes by the sliding-window layers, which never see a long distance.
        layers = zip(description.layers, description.kinds, strict=True)
        if scaling is not None and any(layer.rotary_dim != 0 and "sliding" not in kind for layer, kind in layers):
            by_type = [name for name in by_type if "sliding" not in name]
        config.rope_parameters = old | {name: _with_scaling(old[name], keys) for name in by_type}
    else:
        config.rope_parameters = _with_scaling(old, keys)
    if _TRAINED_LENGTH in keys and hasattr(config, _TRAINED_LENGTH):  # Phi-3's own key, which wins over the other
        setattr(config, _TRAINED_LENGTH, keys[_TRAINED_LENGTH])
    if description.max_length:
        setattr(config, _MAX_LENGTH, _max_length(description.max_length, description, scaling))


def _with_scaling(old: Parameters, keys: Parameters) -> Parameters:
    # Ministral 3 also scales its queries from the trained length on, with or without a scaling of RoPE.
    dropped = _SCALING_KEYS - {_TRAINED_LENGTH} if "llama_4_scaling_beta" in old else _SCALING_KEYS
    return {key: value for key, value in old.items() if key not in dropped} | keys


def _max_length(length: int, description: Description, scaling: Scaling | None) -> int:
    """`max_position_embeddings`: without the extension that the old scaling gave, and with that of the new one."""
    if isinstance(scaling, DynamicNTK):  # transformers starts this scaling at max_position_embeddings
        return scaling.trained_length
    for old in {layer.scaling for layer in description.layers}:
        if isinstance(old, Yarn | LongRope | Llama3) and length == round(old.factor * old.trained_length):
            length = old.trained_length
    if isinstance(scaling, Yarn | LongRope | Llama3):
        return max(length, round(scaling.factor * scaling.trained_length))
    return length


def _extension(rope_type: str, scaling: Yarn | LongRope | Llama3) -> Parameters:
    return {"rope_type": rope_type, "factor": scaling.factor, _TRAINED_LENGTH: scaling.trained_length}


def _yarn(scaling: Yarn) -> Parameters:
    keys = _extension("yarn", scaling) | {"beta_fast": scaling.beta_fast, "beta_slow": scaling.beta_slow}
    keys |= {"truncate": scaling.truncate, "attention_factor": scaling.attention_factor}
    if scaling.softmax_factor == 1 or scaling.factor <= 1:
        return keys

    def mscale(magnitude: float) -> float:
        """Solves `magnitude = 0.1 * mscale * ln(factor) + 1`, rounded so that DeepSeek's own values come back."""
        return round((magnitude - 1) / (0.1 * math.log(scaling.factor)), 12)

    whole_score = math.sqrt(scaling.softmax_factor)
    return keys | {"mscale": mscale(scaling.attention_factor * whole_score), "mscale_all_dim": mscale(whole_score)}


def _longrope(scaling: LongRope) -> Parameters:
    keys = _extension("longrope", scaling) | {"short_factor": list(scaling.short), "long_factor": list(scaling.long)}
    if scaling.long_attention_factor is None:
        return keys | {"attention_factor": scaling.attention_factor}
    return keys | {"short_mscale": scaling.attention_factor, "long_mscale": scaling.long_attention_factor}


def _llama3(scaling: Llama3) -> Parameters:
    ramp = {"low_freq_factor": scaling.low_freq_factor, "high_freq_factor": scaling.high_freq_factor}
    return _extension("llama3", scaling) | ramp


_WRITERS: dict[type, Callable[[Any], Parameters]] = {
    Linear: lambda scaling: {"rope_type": "linear", "factor": scaling.factor},
    NTK: lambda scaling: {"rope_type": "dynamic", "factor": 1.0, "alpha": scaling.factor},  # only Hunyuan reads alpha
    DynamicNTK: lambda scaling: {"rope_type": "dynamic", "factor": scaling.factor},
    Yarn: _yarn,
    LongRope: _longrope,
    Llama3: _llama3,
    Proportional: lambda scaling: {
        "rope_type": "proportional",
        "partial_rotary_factor": scaling.fraction,
        "factor": scaling.factor,
    },
}
