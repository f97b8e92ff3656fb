"""The `ropekit` command and its errors. This file needs no extra, so that it can name a missing one."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["main"]


def main() -> None:
    """Runs the command. Bad input gives one line on standard error, and exit status 2."""
    try:
        with needs_extra():
            from .app import app
        app(prog_name="ropekit")
    except CommandError as error:
        print(f"ropekit: {plain(' '.join(str(error).splitlines()))}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        sys.exit(2)  # Python's own status, 1, is a verdict of `check` and `diff`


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
