"""Runs the command, and writes its small sources."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from ropekit.cli import main

LLAMA = {"model_type": "llama", "head_dim": 16, "num_hidden_layers": 2, "max_position_embeddings": 4096}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LONGROPE = YARN | {"rope_type": "longrope", "attention_factor": 1.25}
LONGROPE |= {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [1.0 + 3 * i for i in range(8)]}
GEMMA = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 12,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
SMOLLM3 = {"model_type": "smollm3", "num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "rope_theta": 1e4}
QWEN_VL = {"model_type": "qwen2_vl", "rope_theta": 1e4, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
UNKNOWN = {"model_type": "homemade", "rope_theta": 1e4}


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["ropekit", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as exited,
    ):
        main()
    return Result(exited.value.code, out.getvalue(), err.getvalue())


def refusal(*arguments):
    """The one line of a command that must fail."""
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    return err


def folder(parent, name="model", **changes):
    """A model folder with a small Llama's config; None drops a key."""
    path = parent / name
    path.mkdir()
    config = {key: value for key, value in (LLAMA | changes).items() if value is not None}
    (path / "config.json").write_text(json.dumps(config))
    return path
