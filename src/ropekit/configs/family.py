"""The shape of a row in the table of families: what a model's code knows and its config does not say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .patterns import KindRule, TurnRule, flagged

NAMES: Mapping[str, tuple[str, ...]] = {
    "hidden_size": ("hidden_size", "n_embd", "n_embed"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
    "num_hidden_layers": ("num_hidden_layers", "n_layer"),
    "layer_types": ("layer_types", "layers_block_type"),
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct", "rope_pct", "rotary_emb_fraction"),
}
"""The keys that state a setting in any family."""


class Guard(NamedTuple):
    """Refuses a config unless `accepts` holds for the value of `key`, which is None if the key is missing."""

    key: str
    accepts: Callable[[Any], bool]
    reason: str


@dataclass(frozen=True)
class Kind:
    """How the layers of one kind depart from the rest of their family."""

    base: float | None = None
    """Their default base."""
    base_key: str | None = None
    """The older key that states their base, in place of `rope_theta`."""
    if_null: str | None = None
    """The key that states their base if `base_key` is null."""
    scaled: bool = True
    """Whether a scaling that is stated for the whole model reaches them."""
    label: str | None = None
    """Their entry in `rope_parameters`, if that is not named after the kind."""
    head: tuple[str, int | None] | None = None
    """The key and default of their head's size, unless there is a `per_layer_config`. None: as the other layers'."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, Any] | None = field(default_factory=dict)
    """Their `rope_parameters` if the config has none for them. None: they then have no RoPE."""


@dataclass(frozen=True)
class Family:
    pairing: str = "half"
    defaults: Mapping[str, Any] = field(default_factory=lambda: {"rope_theta": 10000.0})
    """Values for missing keys."""
    sizes: tuple[int, int, int] | None = None
    """Default `hidden_size`, `num_attention_heads` and `max_position_embeddings`, which a nested config may omit."""
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a setting, the keys that state it, in place of those in `NAMES`."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """`rope_parameters` for a config that has neither them nor `rope_scaling`."""
    types: Mapping[str, str] = field(default_factory=dict)
    """What the family means by a `rope_type`."""
    base_ratio_key: str | None = None
    """A key that multiplies the base."""
    latent: bool = False
    """Latent attention: the slices of `qk_rope_head_dim` features are the head, and turn whole."""
    softmax: bool = False
    """YaRN's `mscale_all_dim` reaches the softmax scale."""
    trailing: bool = False
    """The head's last features turn, not its first."""
    reverse: bool = False
    """Pairs turn the other way."""
    axes: str | None = None
    """`sections` or `interleaved` by `mrope_section`; `alternate` between two axes; `text`: the sections are unread."""
    kinds: tuple[KindRule, ...] = ()
    """The layers' kinds if `layer_types` is missing. The first rule with an answer holds."""
    turns: TurnRule = flagged
    by_kind: Mapping[str, Kind] = field(default_factory=dict)
    keyed: bool = False
    """Only `rope_parameters` by layer type can change the defaults: a flat setting has no known meaning."""
    lists: Mapping[str, str] = field(default_factory=dict)
    """For a setting, a key that may list its value for each layer."""
    attentions: int = 1
    """How many attention layers each counted layer holds."""
    mlp_blocks: bool = False
    """`layer_types` may list each layer's MLP as an entry of its own."""
    guards: tuple[Guard, ...] = ()
    refusal: str | None = None
    """Why no config of this family can be read."""

    def given(self, **defaults: Any) -> "Family":
        """The same family with more defaults."""
        return replace(self, defaults={**self.defaults, **defaults})

    def but(self, **fields: Any) -> "Family":
        return replace(self, **fields)
