"""Compares a patched processor with the stock one, on a copy of their attention module that has no real weights."""

from copy import copy
from typing import Any

import torch

from ..patching.columns import arrange
from ..patching.probing import input_width, on_cpu, random, stand_in
from . import processors
from .known import CONVENTIONS, Convention

_BATCH, _IMAGE, _TEXT = 2, 5, 3


def difference(attn: Any, processor: Any) -> str | None:
    """Why the patched form of this stock processor may not be used, or None if it gives the same results."""
    stock = copy(processor)
    stock._attention_backend, stock._parallel_config = "native", None  # the model's may need one GPU or several
    with on_cpu():
        try:
            module = stand_in(attn, type(attn))
            arguments = _arguments(module, CONVENTIONS[type(stock).__name__])
            theirs, ours = (each(module, **arguments) for each in (stock, processors.patched(stock)))
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        except AssertionError:
            return f"the kernel does not reproduce {type(stock).__name__}"
        except Exception as error:  # the model's code may fail in any way
            return f"{type(stock).__name__} failed on the inputs that were to compare it: {error!r}"
    return None


def _arguments(attn: Any, convention: Convention) -> dict[str, Any]:
    is_double = getattr(attn, "added_kv_proj_dim", None) is not None
    text = _TEXT if is_double or convention.text == "last" else 0
    pairs = attn.inner_dim // attn.heads // 2

    def tables(tokens: int) -> Any:
        sizes = {"1": 1, "b": _BATCH, "s": tokens}
        angles = random(*(sizes[axis] for axis in convention.leading), pairs, seed=tokens)
        return arrange(convention.form, angles.cos(), angles.sin())

    arguments = {"hidden_states": random(_BATCH, _IMAGE, input_width(attn))}
    if text:
        arguments["encoder_hidden_states"] = random(_BATCH, text, input_width(attn), seed=1)
    if convention.text == "first, own table":
        return arguments | {convention.argument: (tables(_IMAGE), tables(text))}
    if convention.needs_text_mask:
        arguments["attention_mask"] = torch.ones(_BATCH, text, dtype=torch.bool)
    return arguments | {convention.argument: tables(_IMAGE + text if convention.text == "first" else _IMAGE)}
