"""Scalings that a family states in a key of its own, not in `rope_scaling`."""

from ..scaling import DynamicNTK, Linear, Scaling, SteppedNTK, Yarn
from .keys import Keys, Value


def qwen(switch: Value, config: Keys) -> Scaling | None:
    return SteppedNTK(config.need("seq_length").integer()) if switch.flag() else None


def nomic(factor: Value, config: Keys) -> Scaling | None:
    if not factor.number(zero=True):
        return None
    return DynamicNTK(factor.number(), config.need("max_trained_positions").integer())


def phi3_small(position_scale: Value, config: Keys) -> Scaling | None:
    return None if position_scale.number() == 1 else Linear(1 / position_scale.number())


def meta(switch: Value, config: Keys) -> None:
    if switch.flag():
        raise switch.error(
            ", but the factor differs between models. Pass the rope_scaling of the model's config.json: "
            "scaling=Llama3(8, 8192) for Llama 3.1 and 3.3, scaling=Llama3(32, 8192) for Llama 3.2 1B and 3B, "
            "scaling=Llama3(16, 8192, high_freq_factor=1) for Llama 4 Scout"
        )


def mistral(block: Value, config: Keys) -> Scaling:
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
