"""Refuses a config whose stray keys may change the rotation.

A stray key looks like a RoPE setting, but the reader does not use it: it is misspelt, it belongs to another family,
or it stands beside `text_config` and not in it. Published files hold many harmless ones, so a stray key is accepted
if it is switched off, concerns something else, or repeats what was read from the other keys. An override
excuses only a key that states the very setting which it replaces.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from .description import RopeFields
from .keys import BASE, FRACTION, MAX_LENGTH, SECTIONS, TRAINED_LENGTH, TYPE_KEYS, Keys, Value
from .scalings import OLDER_TYPES

_LOOKS_LIKE_ROPE = re.compile(r"(?<!p)(?<!eu)rope|rotary|xpos|(?<![a-z])(ntk|yarn|theta)|^(use_)?alibi$|^nope")
OTHER_PART = re.compile(r"(?<![a-z])(vision|visual|vit|image|audio|speech|index|indexer|mtp|draft)(?![a-z])")
"""A key for another part of the model."""
_HARMLESS = re.compile(
    # How the rotation is computed, not what it is. ChatGLM's code never uses `original_rope`.
    rf"{OTHER_PART.pattern}|fus(e|ion)|flash|kernel|triton|precision|fp32|dtype|cache|max_(seq|pos|len)"
    r"|^original_rope$|norm_(before|after)_rope$"
)
_SWITCH = re.compile(r"((use|apply|enable|add)_)?(rope|rotary)(_pos(ition(al)?)?)?(_emb(ed(ding)?s?)?)?")
_OF_SOME_LAYERS = "local|global|swa|sliding|layer|compress"
_ARGUMENTS = {
    # xPos is no rotation, and one override cannot stand for a setting of some layers or of some axes.
    f"xpos|scale_base|{_OF_SOME_LAYERS}|spatial|temporal|(^|_)(hw|[thwxy])(_|$)": "",
    "(?=.*(mrope|axes|[23]d)).*(theta|base|scal)": "",
    "mrope|section|axes|[23]d": "axes",
    "interleav|traditional|neox|gptj": "pairing",
    "pct|percent|fraction|partial|dim": "rotary_dim",
    "theta|base|ratio|timescale|wavelength": "base",
    "scal|ntk|yarn|factor|type": "scaling",
}
"""The argument of `Rope` that a key bears on, by the first of these patterns that its name holds. Empty: none."""
_ONE_NUMBER = re.compile(
    r"((rope|rotary|emb(ed(ding)?s?)?|pos(ition(al)?)?|freq(uency)?|max|theta|base|timescale|wavelength"
    r"|pct|percent(age)?|fraction|partial|factor|qk|head|dims?)(_|$))+"
)
"""The names that state the base or the rotated width itself. With any other word, a key may mean a further setting."""
_SCALING_NAME = re.compile("linear|dynamic|ntk|yarn|llama|long|^su$")
_UNCERTAIN = {
    r"(?<![a-z])(v|value|nope|linear|mamba|ssm|mlp|moe|ffn|lm|max_window)(?![a-z])": None,
    f"({_OF_SOME_LAYERS}).*head_(dim|size)": "",
    r"(head|qk|key|attn|attention)_(dim|size|width|hidden_size)|_per_head|^d_kv?$|^(n|num)_heads$": "head_dim",
    r"mscale|beta_(fast|slow)|freq_factor|(inter|extra)polat|pos(ition)?_scal|compress_pos|^scal(e|ing)_factor$"
    r"|^alpha_value$|(orig|original|old|trained|pretraining)_.*(len|position|context|ctx)": "scaling",
    r"(?<![a-z])(axes|axial|mrope|sections?)(?![a-z])": "axes",
    r"_hw$|^pos(ition(al)?)?_(emb|enc)[a-z]*(_type)?$": "",
}
"""As `_ARGUMENTS`, for the further keys that may bear on the RoPE of an unknown family. None: it does not."""
_LAYER_PATTERN = (
    r"layer_(pattern|type|group)|block_(types|configs)"
    r"|(attn|attention|window|hybrid)_.*(pattern|interval|period|every|id[sx]|indices|list|layers)"
)
_OFTEN_MISSPELT = (BASE, FRACTION, *SECTIONS, "rotary_dim")
_KEYS_IN_SECTIONS = (BASE, FRACTION, "mrope_section", "mrope_interleaved")


def check(config: Keys, known: Collection[str], layers: Sequence[RopeFields], overrides: Collection[str]) -> None:
    """`known` are the keys that the reader understands, and `layers` what it made of them."""
    for key, value in config.entries():
        if key not in known and (meant := _meant(key, known)) is not None:
            _check_stray(key, value, config, meant, layers, overrides)
    # The reader refuses unknown keys in these sections itself, unless the caller replaces the scaling.
    for key, value in _section_entries(config) if "scaling" in overrides else ():
        if key not in (*_KEYS_IN_SECTIONS, *TYPE_KEYS) and (meant := _meant(key, _KEYS_IN_SECTIONS)) is not None:
            _check_stray(key, value, config, meant, layers, overrides)


def check_unknown(
    config: Keys, known: Collection[str], layers: Sequence[RopeFields], overrides: Collection[str]
) -> None:
    """Refuses the further keys that may bear on the rotation in a family whose code ropekit does not know."""
    longest, heads = config.get(MAX_LENGTH), config.get("num_attention_heads")
    sizes = [layer.head_dim for layer in layers]
    lengths = [1, longest and longest.raw, *(getattr(layer.scaling, "trained_length", 1) for layer in layers)]
    patterns = {**_UNCERTAIN, _LAYER_PATTERN: None if config.get("layer_types") else ""}
    entries = [(key, value) for key, value in config.entries() if key not in known or key == TRAINED_LENGTH]
    for key in config:
        if re.search("attn|attention", key) and not OTHER_PART.search(key) and (part := config.part(key)):
            entries += part.entries()
    for key, value in entries:
        name = _normal(key)
        argument = next((argument for pattern, argument in patterns.items() if re.search(pattern, name)), None)
        if argument is None or argument in overrides or OTHER_PART.search(name) or _LOOKS_LIKE_ROPE.search(name):
            continue
        repeated = sizes if argument == "head_dim" or "head" in name else lengths if argument == "scaling" else []
        if name.endswith("_heads"):  # which set the head's size only if no key states that
            repeated = [heads and heads.raw, config.get("head_dim") and value.raw]
        if value.raw and value.raw not in (*repeated, "rope", "rotary"):
            raise value.error(f", and ropekit cannot know how this family's code uses it. {_ways_past(argument)}")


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
        if not (superseded or _replaced_by(key, _meant(key, known)) in overrides or _repeats(key, value.raw, layers)):
            what = "the scaling" if argument == "scaling" else "it"
            raise value.error(f", but the model reads only {inner.path[:-1]}. Move {what} there, or remove it")


def parts_with_rope(config: Keys, depth: int = 3) -> list[str]:
    """The paths of the objects nested in `config` that hold keys like RoPE's."""
    found = []
    for key in config:
        if depth and not _LOOKS_LIKE_ROPE.search(key) and key != "per_layer_config" and (part := config.part(key)):
            is_rope = any(_LOOKS_LIKE_ROPE.search(inner) for inner in part)
            found += [part.path[:-1]] if is_rope else parts_with_rope(part, depth - 1)
    return found


def advice_on_parts(paths: Sequence[str]) -> str:
    """What an error adds so that it does not hide the RoPE of a nested part."""
    return f". There are RoPE keys in {', '.join(paths[:8])}: pass the part that you want as a dict" if paths else ""


def _nearest(key: str, known: Collection[str]) -> str:
    """The known key that `key` is a misspelling of, or an empty string."""
    name = _normal(key)[:64]
    # A key with one more word, such as `swa_rope_theta` or `rope_theta_2`, is another setting.
    words = len(re.findall(r"[a-z]+|\d+", name))
    alike = [other for other in known if other.count("_") + 1 >= words and _argument(key) in (None, _argument(other))]
    return "".join(get_close_matches(name, alike, 1, 0.9))


def _meant(key: str, known: Collection[str]) -> str | None:
    """None for a key that has nothing to do with RoPE. Otherwise the key that was meant, or an empty string."""
    name = _normal(key)
    if name in known:
        return name
    if _LOOKS_LIKE_ROPE.search(name):
        return None if _HARMLESS.search(name) else _nearest(key, known)
    return _nearest(key, _OFTEN_MISSPELT) or None


def _check_stray(
    key: str, value: Value, config: Keys, meant: str, layers: Sequence[RopeFields], overrides: Collection[str]
) -> None:
    argument = _replaced_by(key, meant)
    if argument == "scaling" and isinstance(value.raw, str) and not _SCALING_NAME.search(value.name()):
        argument = ""  # a `rope_type` may also name a pairing or axes
    twin = config.get(meant) if meant else None
    if argument in overrides or (twin and twin.raw == value.raw) or _repeats(key, value.raw, layers):
        return
    guess = f"If you meant {meant}, correct it. " if meant else ""
    raise value.error(f", a key that ropekit does not know in this family. {guess}{_ways_past(argument)}")


def _replaced_by(key: str, meant: str | None) -> str:
    """The override that stands for a key, which may be a misspelling of `meant`. Empty if there is none."""
    name = meant or _normal(key)
    argument = _argument(name) or ""
    return "" if argument in ("base", "rotary_dim") and not _ONE_NUMBER.fullmatch(name) else argument


def _ways_past(argument: str) -> str:
    otherwise = f"pass what the model's code makes of it as {argument}=" if argument else "build the Rope by hand"
    return f"Remove it if the model ignores it, or {otherwise}"


def _repeats(key: str, raw: Any, layers: Sequence[RopeFields]) -> bool:
    """Whether a key with this value says nothing that `layers` do not hold already."""
    name, argument = _normal(key), _argument(key)
    rotated = [layer for layer in layers if layer.rotary_dim != 0]
    if isinstance(raw, Mapping):
        return all(not isinstance(item, Mapping) and _repeats(str(inner), item, layers) for inner, item in raw.items())
    if _SWITCH.fullmatch(name):
        return bool(raw == 1 and rotated)
    if argument == "pairing" and isinstance(raw, bool):
        return all((layer.pairing == "adjacent") == (raw != ("neox" in name)) for layer in rotated)
    if raw is True:
        return argument in ("scaling", "axes") and any(getattr(layer, str(argument)) for layer in rotated)
    if isinstance(raw, str) and argument == "scaling":
        kind = OLDER_TYPES.get(raw.lower(), raw.lower())
        names = (type(layer.scaling).__name__.lower() for layer in rotated)
        return kind in ("default", "none", "rope") or any(name.startswith(kind) for name in names)
    is_share = re.search("pct|percent|fraction", name)  # of which 0 switches RoPE off, and not the key
    if (raw in (None, 0, "", [], ()) and not (is_share and raw == 0)) or (
        raw == 1 and (argument == "scaling" or "ratio" in name)
    ):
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
    is_base = _ONE_NUMBER.fullmatch(re.sub(f"({_OF_SOME_LAYERS})_?", "", name))
    return (layer.base,) if is_base and re.search("theta|base|timescale|wavelength", name) else ()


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
