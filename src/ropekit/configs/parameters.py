"""One layer's RoPE parameters, gathered from the keys of transformers 5 and from the older ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from .description import ConfigError
from .family import Family, Kind
from .keys import Keys, Value

BASE = "rope_theta"
FRACTION = "partial_rotary_factor"
TRAINED_LENGTH = "original_max_position_embeddings"
MAX_LENGTH = "max_position_embeddings"

SECTIONS = ("rope_parameters", "rope_scaling")
"""The objects that hold a scaling: transformers 5 writes the first, and earlier releases the second."""
TYPE_KEYS = ("rope_type", "type")
OLDER_TYPES = {"su": "longrope", "mrope": "default", "deepseek_yarn": "yarn"}
_AT_THE_TOP = (BASE, FRACTION, TRAINED_LENGTH, MAX_LENGTH)
_BESIDE_SCALING = (BASE, FRACTION, "mrope_section", "mrope_interleaved", "interleaved")
# `llama_4_scaling_beta` scales queries outside RoPE, and `finetuned` matters only to the dynamic form of YaRN.
_WITHOUT_EFFECT = (*TYPE_KEYS, TRAINED_LENGTH, MAX_LENGTH, "llama_4_scaling_beta", "finetuned")


@dataclass
class Parameters:
    """Looks a name up in the stated sections, then at the config's top, then among the family's defaults."""

    config: Keys
    own: Keys
    """The layer's entries in the config's lists, which win over all else."""
    sections: list[Keys]
    """The parts of `rope_parameters` and `rope_scaling` that apply to the layer, the one that wins first."""
    assumed: Keys
    """The family's own parameters, for a config with no section."""
    type: str
    type_value: Value | None
    read: set[str] = field(default_factory=set)

    def inner(self, name: str) -> Value | None:
        self.read.add(name)
        return next((value for section in (self.own, *self.sections) if (value := section.get(name))), None)

    def stated(self, name: str) -> Value | None:
        return self.inner(name) or (self.config.stated(name) if name in _AT_THE_TOP else None)

    def get(self, name: str) -> Value | None:
        return self.stated(name) or self.assumed.get(name) or self.config.default(name)

    def need(self, name: str) -> Value:
        if value := self.get(name):
            return value
        home = self.sections[0] if self.sections and name != MAX_LENGTH else self.config
        raise home.missing(name, f"The scaling {self.type!r} needs it: add it to the config, or pass scaling=")

    def check_all_read(self) -> None:
        known = {*self.read, *_BESIDE_SCALING, *_WITHOUT_EFFECT}
        for section in self.sections:
            for key, value in section.entries():
                if key not in known and not (key == "factor" and value.raw == 1):
                    what = f"rope_type {self.type!r}" if self.type_value else "RoPE without a rope_type"
                    meant = "".join(f" If you meant {name}, correct it." for name in get_close_matches(key, known, 1))
                    raise value.error(
                        f", but {what} has no such parameter.{meant} Otherwise remove it, or pass scaling="
                    )


def gather(
    config: Keys, family: Family, name: str, kind: Kind, scaled: bool, own: Mapping[str, float]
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


def _added_scaling(config: Keys, family: Family) -> bool:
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
    return replace(section, raw={key: section.raw[key] for key in _BESIDE_SCALING if key in section.raw})


def _without(section: Keys, name: str) -> Keys:
    return replace(section, raw={key: raw for key, raw in section.raw.items() if key != name})


def _not_keyed(value: Value) -> ConfigError:
    return value.error(", but this family's layers differ. State rope_parameters for each layer type instead")


def _check_kinds_are_known(config: Keys, family: Family, value: Value) -> None:
    entries = [raw for raw in value.raw.values() if raw is None or isinstance(raw, Mapping)]
    if not family.kinds and not config.get("layer_types") and any(raw != entries[0] for raw in entries):
        raise config.missing("layer_types", f"Add it to the config, since {value.key} differ by layer type")


def _type(section: Keys, family: Family) -> tuple[str, Value] | None:
    meanings = {**OLDER_TYPES, **family.types}
    found = [(meanings.get(value.name(), value.name()), value) for key in TYPE_KEYS if (value := section.get(key))]
    # transformers 4 wrote `"type": "default"` back into configs, where it stays when someone adds a rope_type.
    if len(found) == 2 and found[1][0] not in (found[0][0], "default"):
        raise found[0][1].error(f", but {found[1][1]}. They name one setting: correct or remove one of them")
    return found[0] if found else None
