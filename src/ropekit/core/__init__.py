"""What every layer shares: the plan of a rotation, the arguments of a call, and their checks."""

import zlib
from pathlib import Path


def fingerprint(folder: str) -> int:
    """Of the source in that folder of the package, and of all below it that compiled code can bake in."""
    package = Path(__file__).parents[1]
    paths = [
        *package.glob("core/*.py"),
        package / "norm.py",
        package / "kv_cache.py",
        *package.glob(f"{folder}/**/*.py"),
    ]
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(paths)))
