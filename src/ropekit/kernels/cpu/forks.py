"""Whether this process is a forked child, in which a thread pool inherited from the parent cannot be used."""

import os
import sys
from functools import cache
from pathlib import Path

_PF_FORKNOEXEC = 0x40  # Linux's flag for a process that has forked but not run exec
_forked = False


@cache
def is_child() -> bool:
    if _forked or sys.platform != "linux":
        return _forked
    # The fork may have come before this module was imported. The flags are the seventh field after the name.
    stat = Path("/proc/self/stat")
    return stat.exists() and bool(int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)


def _note_fork() -> None:
    global _forked
    _forked = True
    is_child.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
