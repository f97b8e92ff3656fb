"""Makes the patched form of an attention processor: a copy whose class is a subclass of its own ("stock") class."""

import inspect
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from ..patching.origin import runs_only
from .attention import RotatingAttention, streams
from .known import CONVENTIONS

_STOCK, _ORIGINAL = "_ropekit_stock", "_ropekit_original"


def is_patched(processor: Any) -> bool:
    return _STOCK in vars(type(processor))


def patched(processor: Any) -> Any:
    """A patched copy of a stock processor, with the same settings. Other models may share the processor itself."""
    copy = revive(type(processor))
    vars(copy).update(vars(processor) | {_ORIGINAL: processor})
    return copy


def unpatched(processor: Any) -> Any:
    """The stock processor: the very object that was patched, unless a setting such as the back end has changed."""
    if not is_patched(processor):
        return processor
    settings = dict(vars(processor))
    original = settings.pop(_ORIGINAL, None)
    if original is None or vars(original) != settings:
        original = object.__new__(getattr(processor, _STOCK))
        vars(original).update(settings)
    return original


def revive(stock: type) -> Any:
    """An empty patched processor. Pickles call it, as `ropekit.diffusers._revive`."""
    return object.__new__(_subclass(stock, stock.__call__))


revive.__module__, revive.__qualname__ = __name__.rpartition(".")[0], "_revive"


@cache  # Blocks share one class, so `torch.compile` compiles a repeated block once.
def _subclass(stock: Any, own: Any) -> Any:
    convention = CONVENTIONS[stock.__name__]
    names = tuple(inspect.signature(own).parameters)[2:]
    is_own_code = runs_only("diffusers", own)

    @wraps(own)  # attention modules pass on only those arguments that the signature names
    def __call__(self: Any, attn: Any, *args: Any, **kwargs: Any) -> Any:
        given = {names[i]: value for i, value in enumerate(args)} | kwargs
        tables, text = given.get(convention.argument), given.get("encoder_hidden_states")
        found = None
        # Other code that a program puts on the stock class has not been verified, and is called as it is.
        if tables is not None and is_own_code and stock.__call__ is own:
            is_double = text is not None and getattr(attn, "added_kv_proj_dim", None) is not None
            counts = given["hidden_states"].shape[1], 0 if text is None else text.shape[1]
            found = streams(convention, tables, *counts, is_double)
        if found is None:
            return stock.__call__(self, attn, *args, **kwargs)
        return own(self, RotatingAttention(attn, found), **given | {convention.argument: None})

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        return revive, (stock,), vars(self)

    body = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    cls = type(stock.__name__, (stock,), {**body, _STOCK: stock, "__call__": __call__, "__reduce_ex__": __reduce_ex__})
    _register(cls, stock)
    return cls


def _register(cls: type, stock: type) -> None:
    """`apply_layer_skip` and the guiders that use it look a processor up by its exact class, in a private registry."""
    with suppress(ImportError, ValueError):  # the registry has moved, or lacks the stock class too
        from diffusers.hooks._helpers import AttentionProcessorRegistry

        AttentionProcessorRegistry.register(cls, AttentionProcessorRegistry.get(stock))
