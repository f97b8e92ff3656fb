"""Refuses a config whose stray keys may change the rotation.

A stray key looks like a RoPE setting, but the reader does not use it: it is misspelt, it belongs to another family,
or it stands beside `text_config` and not in it. Published files hold many harmless ones, so a stray key is accepted
if it is switched off, concerns something else, or repeats what was read from the other keys.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from .description import RopeFields
from .keys import BASE, FRACTION, SECTIONS, TYPE_KEYS, Keys, Value
from .scalings import OLDER_TYPES

_LOOKS_LIKE_ROPE = re.compile(r"(?<!p)(?<!eu)rope|rotary|xpos|(?<![a-z])(ntk|yarn|theta)|^(use_)?alibi$|^nope")
_HARMLESS = re.compile(
    # Another part of the model.
    r"(?<![a-z])(vision|visual|vit|image|audio|speech|index|indexer|mtp|draft)(?![a-z])"
    # How the rotation is computed, not what it is.
    r"|fus(e|ion)|flash|kernel|triton|precision|fp32|dtype|cache|max_(seq|pos|len)"
    # ChatGLM's code never uses it.
    r"|^original_rope$"
)
_SWITCH = re.compile(r"((use|apply|enable|add)_)?(rope|rotary)(_pos(ition(al)?)?)?(_emb(ed(ding)?s?)?)?")
_ARGUMENTS = {
    # xPos is no rotation, and one override cannot stand for a setting of some layers.
    "xpos|scale_base|local|global|swa|sliding|layer|compress": "",
    "mrope|section|axes|[23]d": "axes",
    "interleav|traditional|neox|gptj": "pairing",
    "pct|percent|fraction|partial|dim": "rotary_dim",
    "theta|base|ratio|timescale|wavelength": "base",
    "scal|ntk|yarn|factor|type": "scaling",
}
"""The argument of `Rope` that a key bears on, by the first of these patterns that its name holds. Empty: none."""
_OFTEN_MISSPELT = (BASE, FRACTION, *SECTIONS, "rotary_dim")
_KEYS_IN_SECTIONS = (BASE, FRACTION, "mrope_section", "mrope_interleaved")


def check(config: Keys, known: Collection[str], layers: Sequence[RopeFields], overrides: Collection[str]) -> None:
    """`known` are the keys that the reader understands, and `layers` what it made of them."""
    for key, value in config.entries():
        if key not in known and (meant := _meant(key, known)) is not None:
            _check_stray(key, value, config, meant, layers, overrides)
    # The reader refuses unknown keys in these sections itself, unless the caller replaces the scaling.
    for key, value in _section_entries(config) if "scaling" in overrides else ():
        if key not in _KEYS_IN_SECTIONS and (meant := _nearest(key, _KEYS_IN_SECTIONS)):
            _check_stray(key, value, config, meant, layers, overrides)


def check_outer(
    outer: Keys, inner: Keys, known: Collection[str], layers: Sequence[RopeFields], overrides: Collection[str]
) -> None:
    """Refuses a setting in `outer` that does not reach the model that `inner` describes."""
    own = [*_settings(inner, known), *_section_entries(inner)]
    decisive = (*_KEYS_IN_SECTIONS, "factor", *TYPE_KEYS)
    in_sections = sorted(
        ((key, value) for key, value in _section_entries(outer) if key in decisive),
        key=lambda entry: decisive.index(entry[0]),
    )
    for key, value in (*_settings(outer, known), *in_sections):
        argument = _argument(key)
        same_setting = [other.raw for name, other in own if (_argument(name) or name) == (argument or key)]
        # The inner config's own base or width wins. A scaling outside was put there to change the inner one's.
        superseded = value.raw in same_setting if argument == "scaling" else bool(same_setting)
        if not (superseded or argument in overrides or _repeats(key, value.raw, layers)):
            what = "the scaling" if argument == "scaling" else "it"
            raise value.error(f", but the model reads only {inner.path[:-1]}. Move {what} there, or remove it")


def _nearest(key: str, known: Collection[str], likeness: float = 0.8) -> str:
    """The known key that `key` is a misspelling of, or an empty string."""
    return next(iter(get_close_matches(_normal(key)[:64], known, 1, likeness)), "")


def _meant(key: str, known: Collection[str]) -> str | None:
    """None for a key that has nothing to do with RoPE. Otherwise the key that was meant, or an empty string."""
    name = _normal(key)
    if name in known:
        return name
    if _LOOKS_LIKE_ROPE.search(name):
        # `swa_rope_theta` is near `rope_theta`, but is no misspelling of it.
        return None if _HARMLESS.search(name) else _nearest(key, known, 0.9 if _argument(key) == "" else 0.8)
    return _nearest(key, _OFTEN_MISSPELT, 0.85) or None


def _check_stray(
    key: str, value: Value, config: Keys, meant: str, layers: Sequence[RopeFields], overrides: Collection[str]
) -> None:
    argument = _argument(meant if meant and _argument(key) is None else key)
    twin = config.get(meant) if meant else None
    if argument in overrides or (twin and twin.raw == value.raw) or _repeats(key, value.raw, layers):
        return
    guess = f"If you meant {meant}, correct it. " if meant else ""
    replacement = f", or pass what the model's code makes of it as {argument}=" if argument else ""
    raise value.error(
        f", a key that ropekit does not know in this family. {guess}Remove it if the model ignores it{replacement}"
    )


def _repeats(key: str, raw: Any, layers: Sequence[RopeFields]) -> bool:
    """Whether a key with this value says nothing that `layers` do not hold already."""
    name, argument = _normal(key), _argument(key)
    rotated = [layer for layer in layers if layer.rotary_dim != 0]
    if isinstance(raw, Mapping):
        return all(not isinstance(item, Mapping) and _repeats(str(inner), item, layers) for inner, item in raw.items())
    if _SWITCH.fullmatch(name):
        return bool(raw == 1)
    if argument == "pairing" and isinstance(raw, bool):
        return all((layer.pairing == "adjacent") == (raw != ("neox" in name)) for layer in rotated)
    if raw is True:
        return argument in ("scaling", "axes") and any(getattr(layer, str(argument)) for layer in rotated)
    if isinstance(raw, str) and argument == "scaling":
        kind = OLDER_TYPES.get(raw.lower(), raw.lower())
        names = (type(layer.scaling).__name__.lower() for layer in rotated)
        return kind in ("default", "none", "rope") or any(name.startswith(kind) for name in names)
    if raw in (None, 0, "", [], ()) or (raw == 1 and (argument == "scaling" or "ratio" in name)):
        return True
    return any(raw in _facts(layer, name, argument) for layer in rotated)


def _facts(layer: RopeFields, name: str, argument: str | None) -> tuple[Any, ...]:
    """The values with which a key would only repeat what `layer` holds."""
    width = layer.rotary_dim or layer.head_dim - layer.rotary_start
    if argument == "rotary_dim":
        return width, width / layer.head_dim
    if argument == "scaling":
        return (getattr(layer.scaling, "factor", 1),)
    if argument == "axes":
        return (layer.axes.pairs, list(layer.axes.pairs)) if layer.axes else ()
    return (layer.base,) if re.search("theta|base|timescale|wavelength", name) else ()


def _settings(config: Keys, known: Collection[str]) -> Iterator[tuple[str, Value]]:
    """The RoPE settings among a config's own keys, misspelt ones included."""
    for key, value in config.entries():
        if key not in SECTIONS and _LOOKS_LIKE_ROPE.search(_meant(key, known) or ""):
            yield key, value


def _section_entries(config: Keys) -> Iterator[tuple[str, Value]]:
    """The entries of `rope_parameters` and `rope_scaling`, and of their entries for each layer type."""
    for section in filter(None, map(config.stated, SECTIONS)):
        for key, value in section.keys().entries():
            yield from value.keys().entries() if isinstance(value.raw, Mapping) else [(key, value)]


def _argument(key: str) -> str | None:
    name = _normal(key)
    return next((argument for pattern, argument in _ARGUMENTS.items() if re.search(pattern, name)), None)


def _normal(key: str) -> str:
    """`Rope_Theta`, `ropeTheta` and `rope-theta` all become `rope_theta`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])", "_", key.strip()).lower()
