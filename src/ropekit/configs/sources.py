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

_FILES = ("config.json", "params.json", "transformer/config.json")
"""What is looked for in a folder or on the Hub, in this order. The last is where a diffusers pipeline keeps it."""
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.gguf)", re.ASCII | re.IGNORECASE)
_DECISIVE_KEY = re.compile(r"(?<!p)rope|rotary|factor|head_dim|^(model_)?type$")


class SourceError(ConfigError):
    """There is no config to read, so no override can help."""


def load(source: Any, revision: str | None, subfolder: str | os.PathLike[str] | None) -> Keys | Path:
    """The keys of a config, or the path of a GGUF file."""
    if not isinstance(revision, str | None):
        raise TypeError(f"revision must be a branch, a tag or a commit, as a string; got {revision!r}")
    if not isinstance(subfolder, str | os.PathLike | None):
        raise TypeError(f"subfolder must be a string or a path, got {subfolder!r}")
    if isinstance(source, str) and not source:
        raise SourceError("source is an empty string; give a config.json, a model folder or a Hub id")
    path = Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else None
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not os.path.exists(source):
        return _download(source, revision, Path(subfolder).as_posix() if subfolder else None)
    if revision is not None:
        raise ValueError(f"revision is for Hub ids only, but the source is {_what(source, path)}")
    if subfolder and (path is None or os.path.isfile(path)):
        raise ValueError(f"subfolder is for folders and Hub ids only, but the source is {_what(source, path)}")
    if path:
        path = _file_in(path / subfolder if subfolder else path)
        return path if _is_gguf(path) else _read(path, str(path))
    if isinstance(source, Mapping):
        return Keys("config", source)
    if hasattr(source, "to_dict") and not isinstance(source, type):
        return Keys(type(source).__name__, source.to_dict())
    # A diffusers model that was built, not loaded, has no `_class_name` in its config.
    if isinstance(config := getattr(source, "config", None), Mapping):
        return Keys(type(source).__name__, {"_class_name": type(source).__name__, **config})
    raise TypeError(
        "source must be a dict, a config.json, a model folder, a .gguf file, a Hub id, a diffusers model or a "
        f"transformers config (model.config), got a {type(source).__name__}"
    )


def is_loaded(source: Any) -> bool:
    """Whether `source` describes a model in memory, as a transformers config does, and not weights on disk."""
    # A config's `to_dict()` holds `return_dict`, which `save_pretrained` leaves out.
    return "return_dict" in source if isinstance(source, Mapping) else hasattr(source, "to_dict")


def _what(source: Any, path: Path | None) -> str:
    return f"the local path {path}" if path else f"a {type(source).__name__}"


def _file_in(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    return next((path / name for name in _FILES if os.path.lexists(path / name)), path / _FILES[0])


def _is_gguf(path: Path) -> bool:
    """Ollama stores GGUF files without a suffix."""
    if path.suffix.lower() == ".gguf":
        return True
    # A pipe can be read only once, so it is left for the JSON reader.
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _download(hub_id: str, revision: str | None, subfolder: str | None) -> Keys:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise SourceError(
            f"{hub_id}: no such file or folder. To read it as a Hub id, run `pip install huggingface_hub`"
        ) from error
    failures = []
    for name in _FILES:
        try:
            path = hf_hub_download(hub_id, name, revision=revision, subfolder=subfolder)
        except Exception as error:  # its HTTP client's errors share no base class with its own
            failures.append(error)
            # Go on only if the Hub says that the file does not exist: the next one may have another pairing.
            if not isinstance(error, errors.EntryNotFoundError) or isinstance(error, errors.LocalEntryNotFoundError):
                break
        else:
            repository = f"{hub_id}@{revision}" if revision else hub_id
            return _read(Path(path), "/".join(filter(None, (repository, subfolder, name))))
    cause = failures[0]
    raise SourceError(f"{hub_id}: no such file or folder, and the Hub gave no config.json: {cause}") from cause


def _read(path: Path, origin: str) -> Keys:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SourceError(f"{origin}: {error.strerror}. Give a config.json, or a folder that holds one") from error
    if len(data) > MAX_BYTES:
        raise SourceError(f"{origin}: over the limit of {MAX_BYTES >> 20} MiB. Give the model's config.json")
    try:
        raw = json.loads(data, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise SourceError(f"{origin}: broken JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise SourceError(f"{origin}: byte {error.start} is not UTF-8. Give a config.json saved as UTF-8") from None
    except RecursionError:
        raise SourceError(f"{origin}: the JSON is nested too deeply to be a model's config") from None
    except ValueError as error:
        raise SourceError(f"{origin}: {error}") from None
    if not isinstance(raw, dict):
        raise SourceError(f"{origin}: holds a {type(raw).__name__}, but a config is a JSON object, {{...}}")
    return Keys(origin, raw)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A `rope_scaling` pasted above the file's own `"rope_scaling": null` would otherwise lose in silence."""
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for key, raw in pairs:
            if raw is not merged[key] and raw != merged[key] and _DECISIVE_KEY.search(key):
                raise ValueError(f"{key} appears twice, with different values. Remove one of them")
    return merged
