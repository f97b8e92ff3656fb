"""The fields of a row in the table of families: what a model's code knows and its config does not say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from ..scaling import Scaling
from .keys import Keys, Value
from .patterns import KindRule, RopeRule, flagged

F = TypeVar("F", bound="Family")

NAMES: Mapping[str, tuple[str, ...]] = {
    "hidden_size": ("hidden_size", "n_embd", "n_embed"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
    "num_hidden_layers": ("num_hidden_layers", "n_layer"),
    "layer_types": ("layer_types", "layers_block_type"),
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct", "rope_pct", "rotary_emb_fraction"),
}
"""For each setting, the keys that may state it in any family."""


class Guard(NamedTuple):
    """Refuses a config unless `accepts` holds for the value of `key`, which is None if the key is missing."""

    key: str
    accepts: Callable[[Any], bool]
    reason: str
    override: str | None = None
    """The argument of `Rope` that the key bears on. A caller who passes it is not refused."""

    def check(self, config: Keys, overrides: Mapping[str, Any]) -> None:
        value = config.at(self.key) or Value(config.origin, config.path + self.key, None)
        if self.override not in overrides and not self.accepts(value.raw):
            raise value.error(f", {self.reason}")


class ScalingKey(NamedTuple):
    """A family's own key for its scaling, in place of `rope_scaling`."""

    key: str
    read: Callable[[Value, Keys], Scaling | None]
    """Gets the key's value and the whole config."""


class Variant(NamedTuple):
    """Another model under the same `model_type`, whose config `applies` tells apart."""

    condition: str
    """`applies` in words, for the docs."""
    applies: Callable[[Keys], bool]
    family: "Family"


@dataclass(frozen=True)
class Kind:
    """How the layers of one kind, such as `sliding_attention`, differ from the rest of their family."""

    base: float | None = None
    """Their default base."""
    base_key: str | None = None
    """The older key that states their base, in place of `rope_theta`."""
    if_null: str | None = None
    """The key that states their base if `base_key` is null."""
    scaled: bool = True
    """Whether a scaling that is stated for the whole model applies to them."""
    label: str | None = None
    """Their entry in `rope_parameters`, if that is not named after the kind."""
    head: tuple[str, int | None] | None = None
    """The key and default of their head's size, unless there is a `per_layer_config`. None: as the other layers'."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, Any] | None = field(default_factory=dict)
    """Their `rope_parameters` if the config has none for them. None: they then have no RoPE."""
    family: "Family | None" = None
    """Another row, by which these layers are read. They then have RoPE, whatever their kind."""


@dataclass(frozen=True)
class Family:
    pairing: str = "half"
    defaults: Mapping[str, Any] = field(default_factory=lambda: {"rope_theta": 10000.0})
    """Values for missing keys."""
    sizes: tuple[int, ...] | None = None
    """Default `hidden_size`, `num_attention_heads` and `max_position_embeddings`, which a nested config may omit."""
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a setting, the keys that state it, in place of those in `NAMES`."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """`rope_parameters` for a config that has neither them nor `rope_scaling`."""
    types: Mapping[str, str] = field(default_factory=dict)
    """What the family means by a `rope_type`."""
    scaling_key: ScalingKey | None = None
    base_ratio_key: str | None = None
    """A key that multiplies the base."""
    other_keys: tuple[str, ...] = ()
    """Further keys that look like RoPE settings, and that the row's rules read or that change nothing."""
    latent: bool = False
    """Multi-head latent attention (MLA): `head_dim` is the slice of `qk_rope_head_dim` features, all rotated."""
    softmax: bool = False
    """YaRN's `mscale_all_dim` changes the softmax scale."""
    trailing: bool = False
    """The head's last features are rotated, not its first."""
    reverse: bool = False
    """Pairs rotate by the negative angle."""
    axes: str | None = None
    """M-RoPE: `sections` or `interleaved` by `mrope_section`; `alternate` between two axes; `text`: read for text."""
    kinds: tuple[KindRule, ...] = ()
    """The layers' kinds if `layer_types` is missing. The first rule with an answer holds."""
    rotates: RopeRule = flagged
    by_kind: Mapping[str, Kind] = field(default_factory=dict)
    keyed: bool = False
    """Only `rope_parameters` by layer type can change the defaults: a setting for all layers has no known meaning."""
    lists: Mapping[str, str] = field(default_factory=dict)
    """For a setting, a key that may list its value for each layer."""
    attentions: int = 1
    """How many attention layers each counted layer holds."""
    mlp_blocks: bool = False
    """`layer_types` may list each layer's MLP as an entry of its own."""
    guards: tuple[Guard, ...] = ()
    variants: tuple[Variant, ...] = ()
    """The first that applies replaces this row."""
    refusal: str | None = None
    """Why no config of this family can be read."""

    def given(self: F, **defaults: Any) -> F:
        """The same family with more defaults."""
        return replace(self, defaults={**self.defaults, **defaults})

    def but(self: F, **fields: Any) -> F:
        return replace(self, **fields)

    def variant_for(self, config: Keys) -> "Family":
        return next((variant.family for variant in self.variants if variant.applies(config)), self)

    def view(self, config: Keys) -> Keys:
        """`config` with this family's names and defaults."""
        # transformers 4 left default values out of nested configs. At the top, missing sizes mean a broken file.
        keys = ("hidden_size", "num_attention_heads", "max_position_embeddings")
        sizes = dict(zip(keys, self.sizes, strict=False)) if self.sizes and config.path else {}
        return replace(config, names={**NAMES, **self.names}, defaults={**sizes, **self.defaults})

    def known_keys(self) -> set[str]:
        """The keys that the reader understands in this family's configs."""
        kinds = self.by_kind.values()
        keys = {
            *(key for keys in {**_READ_EVERYWHERE, **NAMES, **self.names}.values() for key in keys),
            *(kind.base_key for kind in kinds),
            *(kind.head[0] for kind in kinds if kind.head),
            *(guard.key for guard in self.guards),
            *self.lists.values(),
            *self.other_keys,
            self.base_ratio_key,
            self.scaling_key.key if self.scaling_key else None,
            "rope_interleave" if self.latent else None,
        }
        return {key for key in keys if key}


def rows(*groups: tuple[str, F]) -> dict[str, F]:
    """A table from groups of names, separated by spaces, that share a row."""
    return {name: family for names, family in groups for name in names.split()}


_READ_EVERYWHERE = {
    key: (key,)
    for key in (
        *("head_dim", "rotary_dim", "rope_parameters", "rope_scaling", "rope_scaling_layers", "rope_traditional"),
        *("no_rope_layers", "no_rope_layer_interval", "max_position_embeddings", "original_max_position_embeddings"),
    )
}
