"""What every config reader returns: a model's RoPE, layer by layer."""

from dataclasses import dataclass

from ..axes import Axes
from ..scaling import Scaling


class ConfigError(ValueError):
    """A model's RoPE cannot be read for certain. The message names the key and the way out."""


@dataclass(frozen=True)
class Layer:
    """One layer's arguments for `Rope`. `rotary_dim` is None where the rest of the head turns, 0 where none does."""

    head_dim: int
    base: float = 10000.0
    rotary_dim: int | None = None
    rotary_start: int = 0
    pairing: str = "half"
    scaling: Scaling | None = None
    axes: Axes | None = None


@dataclass(frozen=True)
class Description:
    origin: str
    """The file or other source, as error messages name it."""
    family: str
    """`model_type`, or a GGUF file's architecture."""
    layers: tuple[Layer, ...]
    """One for each layer of the text model."""
    kinds: tuple[str, ...]
    """Each layer's kind, such as `sliding_attention`."""
    trained_length: int | None = None
    """The length before any scaling extended it."""
    max_length: int | None = None
    permuted: bool = False
    """A converter reordered the q and k weights, so the pairing differs from the original model's."""
    counted: bool = True
    """False if the config does not say how many layers there are. They are then alike, and `layers` holds one."""
