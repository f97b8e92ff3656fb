"""`patch` and `unpatch`: which modules of a model get a new class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..rope import Rope
from . import classes, match_rotations, methods
from .tables import Tables
from .text_model import TextModel, on_cpu, pretrained


@dataclass(frozen=True)
class Report:
    """What `patch` changed. Modules are named as in `model.named_modules()`."""

    ropes: tuple[Rope, ...]
    """The model's distinct rotations."""
    exact: tuple[str, ...]
    """The rotary modules, which now return exact cos and sin tables."""
    fused: tuple[str, ...]
    """The attention modules that now rotate with the fused kernel."""
    note: str = ""
    """Why `fused` is empty, if it is."""
    custom: tuple[str, ...] = ()
    """The replaced classes that transformers does not ship, such as a user's subclass of `LlamaRotaryEmbedding`."""

    def __str__(self) -> str:
        exact = self.exact[0] if len(self.exact) == 1 else f"{len(self.exact)} rotary modules"
        fused = f"no fused kernel, since {self.note}" if self.note else f"fused kernel in {len(self.fused)} modules"
        custom = [f"Replaced code from outside transformers: {', '.join(self.custom)}."] if self.custom else []
        return "\n  ".join([f"Exact angles in {exact}; {fused}.", *map(repr, self.ropes), *custom])


def patch(model: nn.Module) -> Report:
    """Gives the text layers of this one transformers model exact angles and, where it can, the fused kernel.

    Both are first compared with the model's own code. If the angles differ, it raises `PatchError` and changes
    nothing. `model` may be a wrapper, such as PEFT's. Patching twice is the same as patching once.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> model = LlamaModel(LlamaConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=2))
    >>> print(patch(model))
    Exact angles in rotary_emb; fused kernel in 2 modules.
      Rope(head_dim=32, base=10000.0)
    """
    text = TextModel(model)
    tables = text.verified_tables()
    stock = {name: classes.stock_class(module) for name, module in text.modules.items()}
    others = {name: cls for name, cls in stock.items() if name not in tables}
    with on_cpu():
        found = [table for by_type in tables.values() for table in by_type.values()]
        fused_classes, note = _fused_classes(list(others.values()), found)

    new = {name: fused_classes.get(cls, cls) for name, cls in others.items()}
    new |= {name: classes.rotary_subclass(stock[name], by_type) for name, by_type in tables.items()}
    classes.assign({name: (module, new[name]) for name, module in text.modules.items()})

    fused = tuple(name for name, cls in others.items() if cls in fused_classes)
    replaced = dict.fromkeys(stock[name] for name in (*tables, *fused))
    custom = tuple(f"{cls.__module__}.{cls.__qualname__}" for cls in replaced if not classes.is_from_transformers(cls))
    return Report(tuple(text.ropes()), tuple(tables), fused, note, custom)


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
    pretrained(model)
    classes.assign({name: (module, classes.stock_class(module)) for name, module in model.named_modules()})


def _fused_classes(stocks: Sequence[type[nn.Module]], tables: Sequence[Tables]) -> tuple[dict[type, Any], str]:
    """The patched class for each of `stocks` that rotates. If one cannot be patched, none is, and the text says why."""
    fused = {}
    for stock in dict.fromkeys(stocks):
        visible = classes.own_attributes(stock)
        for base in classes.own_bases(stock):
            for name, method in vars(base).items():
                rotates = bool(methods.rotation_functions(method))
                overridden = visible[name] is not method
                if (rotates and overridden) or (not rotates and methods.unpacks_tables(method)):
                    return {}, f"{base.__name__}.{name} uses cos and sin where {stock.__name__} cannot redirect it"
        called = {name: own for method in visible.values() for name, own in methods.rotation_functions(method).items()}
        rotations = {}
        for name, own in called.items():
            if (rotation := match_rotations.match(own, tables)) is None:
                return {}, f"the kernel does not reproduce {name}, which {stock.__name__} calls"
            rotations[name] = rotation
        if rotations:
            fused[stock] = classes.attention_subclass(stock, rotations)
    return fused, "" if fused else "no module calls a function such as apply_rotary_pos_emb"
