"""`patch` and `unpatch`: which attention modules of a diffusion transformer get a new processor."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from diffusers import ModelMixin
from torch import nn

from ..configs import describe
from ..configs.description import ConfigError
from ..patching import norms
from ..patching.report import PatchError, Report
from ..patching.subclass import is_patched, only_model
from ..rope import Rope
from . import processors
from .processors import CONVENTIONS, NORMS

_TABLES_PARAMETER = re.compile(r"rotary|rope|freqs")


def patch(transformer: nn.Module) -> Report:
    """Makes this one diffusers transformer normalise and rotate its queries and keys with the fused kernel.

    Each attention processor is first compared with its patched form. One that is unknown or differs is left as it is,
    and the report says so. The model keeps its own cos and sin tables. Patching twice is the same as patching once.

    >>> from diffusers import FluxTransformer2DModel
    >>> model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=1)
    >>> print(patch(model))
    The model's own angles; fused kernel in 2 modules; 6 QK norms fused.
      Rope(head_dim=128, base=10000.0, pairing='adjacent', axes=Axial(pairs=(8, 28, 28)))
    """
    model = _model_in(transformer)
    new, left = {}, []
    for name, attn in _attention_modules(transformer):
        stock = processors.unpatched(attn.processor)
        if not _may_rotate(attn, stock):
            continue
        if reason := processors.difference(attn, stock):
            left.append((name, reason))
        else:
            new[name] = attn, stock
    try:
        ropes: tuple[Rope, ...] = (Rope(**vars(describe(model).layers[0])),)
    except ConfigError as error:
        if not new and not left:
            raise PatchError(f"the model has no attention processor that rotates: {error}") from error
        ropes = ()  # only the report needs the config, since the model's own tables are used

    for attn, stock in new.values():
        attn.set_processor(processors.patched(stock))
    fused_norms = tuple(
        f"{name}.{norm}" for name, (attn, _) in new.items() for norm in NORMS if norms.fuses(getattr(attn, norm, None))
    )
    note = "" if new else "the model has no attention processor that can be patched"
    return Report(ropes, (), tuple(new), note, norms=fused_norms, left=tuple(left))


def unpatch(transformer: nn.Module) -> None:
    """Undoes `patch`. A processor that was set after it stays, and so does the choice of an attention back end.

    >>> from diffusers import FluxTransformer2DModel
    >>> model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=1)
    >>> stock = model.attn_processors
    >>> report = patch(model)
    >>> unpatch(model)
    >>> model.attn_processors == stock
    True
    """
    _model_in(transformer)
    for _, attn in _attention_modules(transformer):
        if is_patched(attn.processor):
            attn.set_processor(processors.unpatched(attn.processor))


def _model_in(transformer: Any) -> Any:
    return only_model(transformer, ModelMixin, "transformer must be a diffusers model such as pipeline.transformer")


def _attention_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """By their class, since wrappers such as `torch.compile`'s pass on the attributes of what they wrap."""
    return ((name, module) for name, module in model.named_modules() if hasattr(type(module), "set_processor"))


def _may_rotate(attn: Any, processor: Any) -> bool:
    """False for Wan's cross-attention, and for diffusers' own processors that take no tables."""
    if not type(processor).__module__.startswith("diffusers."):
        return True
    if type(processor).__name__ in CONVENTIONS:
        return CONVENTIONS[type(processor).__name__].text != "none" or not getattr(attn, "is_cross_attention", False)
    return any(map(_TABLES_PARAMETER.search, inspect.signature(processor.__call__).parameters))
