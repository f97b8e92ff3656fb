"""Errors for the user, and text that is safe to print."""

from collections.abc import Iterator
from contextlib import contextmanager


class CommandError(Exception):
    """The user can mend this, so it gets one line and no traceback."""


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
