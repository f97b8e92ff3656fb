"""`patch` and `unpatch`: which modules of a model get a new class."""

from contextlib import suppress

from torch import nn

from ..configs import describe
from ..configs.description import ConfigError
from ..patching.origin import is_from
from ..patching.report import PatchError, Report
from . import classes, parts, record, towers
from .find import TextModel, is_rotary, pretrained, with_configs

__all__ = ["Report", "patch", "unpatch"]  # pickles of release 0.1 name `Report` in this module


def patch(model: nn.Module) -> Report:
    """Gives this one transformers model exact angles and, where it can, the fused kernel with the QK norm in it.

    Each change is first compared with the model's own code. If the angles of the text layers differ, it raises
    `PatchError` and changes nothing. A vision tower that differs is left as it is, and the report says so. `model`
    may be a wrapper, such as PEFT's. Patching twice is the same as patching once.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> model = LlamaModel(LlamaConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=2))
    >>> print(patch(model))
    Exact angles in rotary_emb; fused kernel in 2 modules.
      Rope(head_dim=32, base=10000.0)
    """
    text = parts.of_text(TextModel(model)) if _has_rotary_text(model) else None
    found, left = [text] if text else [], []
    changes = dict(text.changes()) if text else {}
    for tower in towers.find(model, changes.keys()):
        try:
            found.append(part := parts.of_tower(tower))
        except PatchError as error:
            part = parts.Part(tower.modules, (), note=str(error))
        changes |= part.changes()
        if part.note:
            left.append((tower.name, part.note))
    if not found:
        if not left:
            TextModel(model)  # raises, and says why the text layers have no RoPE
        raise PatchError("; ".join(f"{name or 'the model'} cannot be patched, since {why}" for name, why in left))

    classes.assign(changes)
    if text:
        record.install(TextModel(model), model)
    exact, fused = (tuple(name for part in found for name in getattr(part, role)) for role in ("exact", "fused"))
    replaced = dict.fromkeys(classes.stock_class(changes[name][0]) for name in (*exact, *fused))
    return Report(
        ropes=tuple(dict.fromkeys(rope for part in found for rope in part.ropes)),
        exact=exact,
        fused=fused,
        note=found[0].note if text or not fused else "",
        custom=tuple(f"{cls.__module__}.{cls.__qualname__}" for cls in replaced if not is_from("transformers", cls)),
        norms=tuple(name for part in found for name in part.norms),
        left=tuple(left),
    )


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched stays as it is.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> model = LlamaModel(LlamaConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=2))
    >>> stock_class = type(model.rotary_emb)
    >>> report = patch(model)
    >>> unpatch(model)
    >>> type(model.rotary_emb) is stock_class
    True
    """
    from .extend import retract  # which imports this module

    pretrained(model)
    retract(model)
    classes.assign({name: (module, classes.stock_class(module)) for name, module in model.named_modules()})
    record.remove(model)


def _has_rotary_text(model: nn.Module) -> bool:
    """False for a model that is itself a vision tower, and for one whose text layers have no rotary module."""
    config = pretrained(model).config.get_text_config()
    with suppress(ConfigError):
        if describe(config).part == "vision":
            return False
    return any(is_rotary(module) for _, module, its_config in with_configs(model) if type(its_config) is type(config))
