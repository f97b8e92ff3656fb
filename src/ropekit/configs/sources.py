"""From a dict, a file, a folder, a Hub id or a transformers config to its keys. No code of a model ever runs."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .description import ConfigError
from .keys import Keys

MAX_BYTES = 16 * 2**20

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)", re.ASCII | re.IGNORECASE)
_DECISIVE_KEY = re.compile(r"(?<!p)rope|rotary|factor|head_dim|^(model_)?type$")


def as_path(source: Any) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    if source == "":
        raise ConfigError("source is an empty string; give a config.json, a model folder or a Hub id")
    return Path(os.path.expanduser(source))


def load(source: Any, revision: str | None, subfolder: str | None) -> Keys:
    path = as_path(source)
    if path and isinstance(source, str) and _HUB_ID.fullmatch(source) and not os.path.exists(path):
        return _read(_download(source, revision, subfolder), str(Path(source, subfolder or "", "config.json")))
    if revision is not None:
        raise ValueError("revision is for Hub ids only, and source is not one")
    if path and os.path.isdir(path):
        path = path / (subfolder or "") / "config.json"
    elif subfolder is not None:
        raise ValueError("subfolder is for folders and Hub ids only, and source is neither")
    if path:
        return _read(path, str(path))
    if isinstance(source, Mapping):
        return Keys("config", source)
    if hasattr(source, "to_dict") and not isinstance(source, type):
        return Keys(type(source).__name__, source.to_dict())
    raise TypeError(
        "source must be a dict, a config.json, a model folder, a .gguf file, a Hub id or a transformers config "
        f"(model.config), got a {type(source).__name__}"
    )


def _download(hub_id: str, revision: str | None, subfolder: str | None) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ConfigError(
            f"{hub_id}: no such file or folder. To read it as a Hub id, run `pip install huggingface_hub`"
        ) from error
    try:
        return Path(hf_hub_download(hub_id, "config.json", revision=revision, subfolder=subfolder))
    except Exception as error:  # its HTTP client's errors share no base class with its own
        raise ConfigError(f"{hub_id}: no such file or folder, and the Hub gave no config.json: {error}") from error


def _read(path: Path, origin: str) -> Keys:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{origin}: {error.strerror}. Give a config.json, or a folder that holds one") from error
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{origin}: over the limit of {MAX_BYTES >> 20} MiB. Give the model's config.json")
    try:
        raw = json.loads(data, object_pairs_hook=_without_rivals)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{origin}: broken JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{origin}: byte {error.start} is not UTF-8. Give a config.json saved as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{origin}: the JSON is nested too deeply to be a model's config") from None
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}") from None
    if not isinstance(raw, dict):
        raise ConfigError(f"{origin}: holds a {type(raw).__name__}, but a config is a JSON object, {{...}}")
    return Keys(origin, raw)


def _without_rivals(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A `rope_scaling` pasted above the file's own `"rope_scaling": null` would otherwise lose in silence."""
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for key, raw in pairs:
            if raw is not merged[key] and raw != merged[key] and _DECISIVE_KEY.search(key):
                raise ValueError(f"{key} appears twice, with different values. Remove one of them")
    return merged
