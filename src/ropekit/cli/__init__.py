"""The `ropekit` command. This file needs no extra, so that it can name a missing one."""

import sys

from .terminal import CommandError, needs_extra, plain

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
