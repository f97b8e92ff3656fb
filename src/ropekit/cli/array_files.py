"""Reads and writes files of named arrays: `.safetensors`, `.npz`, `.npy` and `.json`, and reads raw numbers.

Nothing here unpickles, so a file cannot run code.
"""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # gives NumPy a bfloat16, which safetensors finds by name
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from .terminal import CommandError

MAX_BYTES = 256 * 2**20
WRITABLE = (".safetensors", ".npz", ".json")

_INFO = "ropekit"
"""The key of a vectors file's description. It is one key, since safetensors writes several in a random order."""
_READ_ERRORS = (ValueError, TypeError, AttributeError, EOFError, OverflowError, RuntimeError, MemoryError)
_FORMAT_ERRORS = (safetensors.SafetensorError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    arrays: Mapping[str, Any]
    """By name. A format that names nothing has the name "", and raw bytes stay `bytes`."""
    info: Any = None
    """What `ropekit vectors` says about its file. None for any other file."""


def write(path: Path, arrays: Mapping[str, NDArray[Any]], info: Mapping[str, Any]) -> bytes:
    """The content of the file, in the format that its name ends in."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        return safetensors.numpy.save(contiguous, {_INFO: json.dumps(info)})
    if suffix == ".json":
        return json.dumps({_INFO: info} | {name: array.tolist() for name, array in arrays.items()}).encode() + b"\n"
    content, members = io.BytesIO(), dict[str, Any](arrays, **{_INFO: np.array(json.dumps(info))})
    np.savez(content, **members)
    return content.getvalue()


def read(argument: str) -> ArrayFile:
    """`FILE` with all its arrays, or `FILE:NAME` with that one alone."""
    path, name = Path(argument).expanduser(), None
    head, _, tail = argument.rpartition(":")
    if head and not path.exists() and Path(head).suffix.lower() in _READERS:
        path, name = Path(head).expanduser(), tail
    try:
        _check_size(path, path.stat().st_size)
        with path.open("rb") as file:  # a pipe states no size
            _check_size(path, len(content := file.read(MAX_BYTES + 1)))
        arrays, info = _READERS.get(path.suffix.lower(), _raw)(path, content)
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror or error}") from error
    except (*_READ_ERRORS, *_FORMAT_ERRORS) as error:
        raise CommandError(f"{path}: cannot be read as a {path.suffix} file of numbers: {error}") from error
    if name is None:
        return ArrayFile(path, arrays, info)
    if name not in arrays:
        raise CommandError(f"{path}: has no array {name!r}. It has {_names(arrays)}")
    return ArrayFile(path, {name: arrays[name]})


def only_array(file: ArrayFile, dtype: str | None, dtype_flag: str) -> NDArray[Any]:
    """The file's one array. `dtype` is for raw bytes, and for NumPy files that hold only the bits of each number."""
    if len(file.arrays) != 1:
        advice = f". Choose one, as in {file.path}:{next(iter(file.arrays))}" if file.arrays else ""
        raise CommandError(f"{file.path}: has {_names(file.arrays)}{advice}")
    (values,) = file.arrays.values()
    wanted = None if dtype is None else np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    if isinstance(values, bytes):
        if wanted is None:
            raise CommandError(
                f"{file.path}: if it holds raw little-endian numbers, give {dtype_flag}. Otherwise save it as one of "
                f"{', '.join(_READERS)}; text and pickles, such as those of torch.save, are not read"
            )
        if len(values) % wanted.itemsize:
            raise CommandError(f"{file.path}: its {len(values)} bytes are no whole number of {dtype} values")
        return np.frombuffer(values, f"<u{wanted.itemsize}").astype(f"u{wanted.itemsize}", copy=False).view(wanted)
    try:
        array = values if isinstance(values, np.ndarray) else np.array(values, np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        raise CommandError(f"{file.path}: must hold numbers, in lists of equal length: {error}") from error
    # NumPy's format has no bfloat16, so programs save its bits as 16-bit integers or as untyped bytes.
    if wanted is not None and wanted.itemsize == 2 and array.dtype.name in ("int16", "uint16", "void16"):
        return array.astype(array.dtype.newbyteorder("=")).view(wanted)
    return array


def reshaped(file: ArrayFile, array: NDArray[Any], shape: tuple[int, ...], origin: str) -> NDArray[Any]:
    if array.size != math.prod(shape):
        raise CommandError(
            f"{file.path}: holds {array.size:,} {array.dtype.name} values, "
            f"but {origin} {shape} needs {math.prod(shape):,}"
        )
    return array.reshape(shape)


def _names(arrays: Mapping[str, Any]) -> str:
    return f"the arrays {', '.join(list(arrays)[:12])}{', ...' if len(arrays) > 12 else ''}" if arrays else "no array"


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise CommandError(f"{path}: over the limit of {MAX_BYTES >> 20} MiB. Dump one layer, or fewer heads or tokens")


_Contents = tuple[dict[str, Any], Any]


def _raw(path: Path, content: bytes) -> _Contents:
    return {"": content}, None


def _npy(path: Path, content: bytes) -> _Contents:
    return {"": np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)}, None


def _npz(path: Path, content: bytes) -> _Contents:
    with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as file:
        assert file.zip is not None
        _check_size(path, sum(member.file_size for member in file.zip.infolist()))
        arrays = dict(file)
    info = json.loads(str(arrays.pop(_INFO, "null")))
    return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}, info


def _safetensors(path: Path, content: bytes) -> _Contents:
    with safetensors.safe_open(path, framework="np") as file:
        names, metadata = file.keys(), file.metadata() or {}
        return {name: file.get_tensor(name) for name in sorted(names)}, json.loads(metadata.get(_INFO, "null"))


def _json(path: Path, content: bytes) -> _Contents:
    data = json.loads(content, object_pairs_hook=_without_duplicates)
    if not isinstance(data, dict):
        return {"": data} if isinstance(data, list) else {}, None
    return {name: value for name, value in data.items() if isinstance(value, list)}, data.get(_INFO)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if repeated := [key for key, value in pairs if value is not merged[key] and value != merged[key]]:
        raise ValueError(f"{repeated[0]} appears twice, with different values")
    return merged


_READERS: dict[str, Callable[[Path, bytes], _Contents]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".safetensors": _safetensors,
    ".json": _json,
}
