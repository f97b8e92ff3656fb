import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, cwd=ROOT, **environment):
    """Runs a new interpreter and returns what it printed. A variable set to None is removed."""
    env = {name: str(value) for name, value in {**os.environ, **environment}.items() if value is not None}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.strip()


def script(code, **environment):
    return python("-c", textwrap.dedent(code), **environment)
