"""Numba's disk cache, made safe for several specialisations of one function."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Numba notices a change only in the compiled function's own file, not in the intrinsics beside it.
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def compiled(decorator: Callable[..., Callable[[Any], Any]], function: Any, name: str) -> Any:
    """`decorator(**options)(function)`, kept on disk under `name` where a folder can be written."""
    # The name picks the cache's files. If specialisations shared them, two processes that compile different ones at
    # once could each claim the same file, and a later one would load the wrong kernel.
    function.__qualname__ = f"{name}_{_SOURCES:08x}"
    try:
        return decorator(cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # no writable folder, or a full disk
        return decorator(error_model="numpy")(function)
