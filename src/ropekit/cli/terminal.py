"""Errors for the user, and text that is safe to print."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_ARGUMENTS = "head_dim|base|rotary_dim|rotary_start|pairing|scaling|axes|layer|part|revision|subfolder"
_CALL = r"[A-Z]\w*\((?:[^()]|\([^()]*\))*\)"
# A call on its own is matched first, so that the arguments inside a printed `Rope(...)` stay as they are.
_ADVICE = re.compile(
    rf"{_CALL}|(?<= )(?P<name>{_ARGUMENTS})=(?:(?P<call>{_CALL})|['\"](?P<text>[\w/.-]+)['\"]|(?P<word>[\w<>]+))?"
)


class CommandError(Exception):
    """The user can fix this, so it gets one line and no traceback."""


@contextmanager
def needs_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise CommandError(
            f'this needs the "cli" extra. In a clone of ropekit: pip install ".[cli]" ({error})'
        ) from error


def plain(text: str) -> str:
    """Spells out control characters, so that a name from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def flag(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def with_flags(message: str) -> str:
    """Rewrites the library's advice for the shell: `scaling=Linear(16)` becomes `--scaling "Linear(16)"`."""

    def rewrite(match: re.Match[str]) -> str:
        if not match["name"]:
            return match[0]
        value = f'"{match["call"]}"' if match["call"] else match["text"] or match["word"]
        return f"{flag(match['name'])} {value}" if value else flag(match["name"])

    return _ADVICE.sub(rewrite, message)


def check_output(path: Path, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise CommandError(f"{path}: the output's name must end in one of {', '.join(suffixes)}")


def write_output(path: Path, content: bytes, command: str, is_own: Callable[[Path], bool]) -> None:
    """Replaces a file only if it is empty, or if `is_own` knows it as an earlier output of this command."""
    try:
        if path.is_file() and path.stat().st_size and not is_own(path):
            raise CommandError(
                f"{path}: exists, and is not an output of `ropekit {command}`. Choose another name, or delete it first"
            )
        path.write_bytes(content)
    except FileNotFoundError:
        raise CommandError(f"{path}: the folder {path.parent} does not exist") from None
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror}") from error
