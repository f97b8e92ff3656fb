"""Finds where a model stops depending on distances alone. Past that point, moving its cached keys is not enough."""

from collections.abc import Iterator
from typing import NamedTuple

from ..scaling import DynamicNTK, LongRope
from .text_model import TextModel

_SCALED_QUERIES = "the model scales its queries by their absolute position"


class Limit(NamedTuple):
    length: int
    """Within this many tokens from position 0, only distances matter."""
    reason: str


def limit(text: TextModel) -> Limit | None:
    """The model's lowest limit, or None if only distances matter at any position."""
    return min(_limits(text), default=None)


def _limits(text: TextModel) -> Iterator[Limit]:
    config, layers = text.config, text.description.layers
    for scaling in {layer.scaling for layer in layers}:
        if isinstance(scaling, DynamicNTK | LongRope):
            # At exactly the trained length, a stock dynamic NTK model still uses an earlier, longer call's frequencies.
            length = scaling.trained_length - isinstance(scaling, DynamicNTK)
            yield Limit(length, f"{type(scaling).__name__} picks its frequencies by the sequence's length")
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("llama_4_scaling_beta"):  # Ministral 3 and Mistral 4
        yield Limit(parameters["original_max_position_embeddings"], _SCALED_QUERIES)
    if "chunked_attention" in text.description.kinds:  # Llama 4
        yield Limit(config.attention_chunk_size, "the model attends within chunks that start at fixed positions")
    if any(layer.rotary_dim == 0 for layer in layers):  # these two scale only the layers that have no RoPE
        if getattr(config, "attn_temperature_tuning", False):  # Llama 4
            yield Limit(config.floor_scale - 1, _SCALED_QUERIES)
        if text.description.family == "beam":
            yield Limit(0, _SCALED_QUERIES)
