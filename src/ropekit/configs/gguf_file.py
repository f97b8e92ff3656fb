"""A GGUF file as a container: its checked keys and its tensors, over all parts of a split model."""

import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..core.scalars import integer
from .description import ConfigError

try:
    from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType
except ImportError as error:
    raise ImportError(
        f'Reading a .gguf file needs ropekit\'s "gguf" extra. In a clone of ropekit: pip install ".[gguf]" ({error})'
    ) from error

T = TypeVar("T")
D = TypeVar("D")

DIVISORS_MARK = "rope_f"
"""In the name of each tensor that scales the frequencies, such as `rope_freqs.weight`."""

# Far above any model's. They keep a damaged count from walking through gigabytes of weights.
_MOST_TENSORS = 2**16
_MOST_ITEMS = 2**22


class Model:
    """Keys are named without their architecture: `rope.freq_base` stands for `llama.rope.freq_base`.

    A bad value raises `ValueError` or `TypeError` with the key's full name; the caller adds the file's.
    """

    def __init__(self, path: Path) -> None:
        parts = _parts(path)
        self._fields = parts[0].fields
        self.tensors = {tensor.name: tensor for part in parts for tensor in part.tensors}
        if "general.architecture" not in self._fields:
            raise ValueError("general.architecture is missing, so this file does not describe a model")
        self.architecture = text("general.architecture", self._fields["general.architecture"].contents())

    def name(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def keys(self, prefix: str) -> set[str]:
        return {name.removeprefix(self.name("")) for name in self._fields if name.startswith(self.name(prefix))}

    def get(self, key: str, check: Callable[[str, Any], T], default: D) -> T | D:
        field = self._fields.get(self.name(key))
        return default if field is None else check(self.name(key), field.contents())

    def need(self, key: str, check: Callable[[str, Any], T]) -> T:
        value = self.get(key, check, None)
        if value is None:
            raise ValueError(f"{self.name(key)} is missing")
        return value


def count(name: str, value: Any) -> int:
    return integer(name, value, 1)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    if value not in (0, 1):
        raise TypeError(f"{name} must be true or false, got {value!r}")
    return bool(value)


def _parts(path: Path) -> list["_Reader"]:
    """Only the first part of a split model has the keys, and any part may have the divisors."""
    given = _open(path)
    if (total := _split_count(given, "split.count")) <= 1:
        return [given]
    named = re.fullmatch(rf"(.*)-\d{{5}}(-of-{total:05}\.gguf)", path.name, re.IGNORECASE)
    if named is None:
        raise ValueError(f"split.count is {total}, so the parts must keep their names, NAME-00001-of-{total:05}.gguf")
    parts = []
    for i in range(total):
        sibling = path.with_name(f"{named[1]}-{i + 1:05}{named[2]}")
        if not sibling.is_file():
            raise ValueError(f"the part {sibling.name} is missing; all are needed, since any may hold RoPE's divisors")
        parts.append(given if sibling == path else _open(sibling))
        if (number := _split_count(parts[-1], "split.no")) != i:
            raise ValueError(f"split.no of {sibling.name} must be {i}, got {number}")
    found, stated = sum(part.tensor_count for part in parts), _split_count(parts[0], "split.tensors.count")
    if found != stated:
        raise ValueError(f"split.tensors.count is {stated}, but the parts hold {found} tensors: they do not match")
    return parts


def _split_count(part: "_Reader", key: str) -> int:
    return integer(key, part.fields[key].contents()) if key in part.fields else 0


def _open(path: Path) -> "_Reader":
    try:
        with path.open("rb") as file:
            start = file.read(24)
        if not b"GGUF".startswith(start[:4]):
            raise ValueError(f"it starts with {start!r}, so it is not GGUF")
        if len(start) < 24:
            raise ValueError(f"it is truncated, at {len(start)} bytes")
        with np.errstate(over="raise"):
            return _Reader(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read as a GGUF file: {error}") from error
    except (LookupError, ArithmeticError) as error:
        raise ConfigError(f"{path} cannot be read as a GGUF file: it is damaged ({error})") from error


class _Reader(GGUFReader):  # type: ignore[misc]
    """The package's reader, which maps the weights without reading them, made strict about the file's end and quick.

    The original returns short arrays past the end, and spends seconds on making two arrays for each token.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        dtype = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        self._reach(int(offset) + dtype.itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Takes an array of numbers as one part, and steps over an array of strings, which then reads as empty."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        items = _plausible(self._get(orig_offs + 4, np.uint64)[0], _MOST_ITEMS, "items in one array")
        start, types = orig_offs + 12, [GGUFValueType.ARRAY, kind]
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays, which llama.cpp does not read either")
        if kind == GGUFValueType.STRING:
            return self._skip_strings(start, items) - orig_offs, [], [], types
        values = self._get(start, self.gguf_scalar_to_np[kind], items)
        return 12 + values.nbytes, [values], [0], types

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        return super()._build_tensor_info(offs, _plausible(count, _MOST_TENSORS, "tensors"))

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        """Leaves out weights of a type that is newer than the gguf package. Only their start is checked."""
        self.tensor_count = len(fields)
        known = []
        for field in fields:
            kind, offset = (int(part[0]) for part in field.parts[-2:])
            if kind in GGML_QUANT_SIZES:
                known.append(field)
            elif DIVISORS_MARK in field.name:
                raise ValueError(f"{field.name} must hold F32 divisors, but has the unknown type {kind}")
            else:
                self._reach(int(start_offs) + offset + 1)
        super()._build_tensors(start_offs, known)

    def _skip_strings(self, offset: int, items: int) -> int:
        length = struct.Struct("<Q" if self.endianess.name == "LITTLE" else ">Q").unpack_from
        data = memoryview(self.data)
        last = len(data) - 8
        for _ in range(items):
            if offset > last:
                self._reach(offset + 8)
            offset += 8 + length(data, offset)[0]
        self._reach(offset)
        return offset

    def _reach(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(f"it is truncated or damaged: it has {len(self.data)} bytes and needs at least {end}")


def _plausible(number: Any, most: int, what: str) -> int:
    if number > most:
        raise ValueError(f"it is damaged: it claims {number} {what}")
    return int(number)
