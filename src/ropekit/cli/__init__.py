"""The `ropekit` command. This file needs no extra, so that it can name a missing one."""

import sys

from .terminal import CommandError, needs_extra, plain

__all__ = ["main"]


def main() -> None:
    """Exits with 0, with 1 where `diff` finds a difference, or with 2 after one line on standard error."""
    try:
        with needs_extra():
            from .app import app
        app(prog_name="ropekit")
    except CommandError as error:
        print(f"ropekit: {plain(' '.join(str(error).splitlines()))}", file=sys.stderr)
        sys.exit(2)
