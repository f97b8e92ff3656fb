"""Puts off a QK norm until the rotation, so that one kernel does both.

Inside a patched attention module, `self.q_norm(x)` returns a `Pending` and computes nothing. Reshaping the heads keeps
it pending, and the rotation takes it apart. Any other use calls the norm module after all, so a path through the
model's code that `patch` never saw is not left without its norm.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..norm import RMSNorm
from ..patching import norms


class NormCall:
    """One call of a norm module, which is made only if something asks for its result."""

    def __init__(self, module: Any, x: Tensor, norm: RMSNorm) -> None:
        self.module, self.x, self.norm = module, x, norm
        self.was_made = False

    def make(self) -> Any:
        self.was_made = True
        return self.module(self.x)


class Pending:
    """The result of a norm, perhaps reshaped since."""

    def __init__(self, call: NormCall, x: Tensor, heads_axis: int | None, compute: Callable[[], Any]) -> None:
        self.call = call
        self.x = x
        """The norm's input, reshaped in the same way."""
        self.heads_axis = heads_axis
        """Counted from the end, once the normalised axis has been split into heads. Until then, None."""
        self._compute = compute
        self._value = None

    @property
    def shape(self) -> Any:
        return self.x.shape

    @property
    def ndim(self) -> int:
        return self.x.ndim

    def value(self) -> Any:
        """The tensor that the stock model would hold here."""
        if self._value is None:
            self._value = self._compute()
        return self._value

    def transpose(self, dim0: int, dim1: int) -> Any:
        a, b = (dim - self.x.ndim if dim >= 0 else dim for dim in (dim0, dim1))
        if -1 in (a, b):
            return self.value().transpose(a, b)
        heads_axis = b if self.heads_axis == a else a if self.heads_axis == b else self.heads_axis
        return Pending(self.call, self.x.transpose(a, b), heads_axis, lambda: self.value().transpose(a, b))

    def reshape(self, *shape: Any) -> Any:
        if self.heads_axis is None:
            width, x = self.x.shape[-1], self.x.reshape(*shape)
            if x.shape[-1] == width or x.shape[-2:].numel() == width:
                return Pending(self.call, x, None if x.shape[-1] == width else -2, lambda: self.value().reshape(*shape))
        return self.value().reshape(*shape)

    view = reshape

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*computed(args), **{name: computed(value) for name, value in (kwargs or {}).items()})


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.value(), name)(*computed(args))


# Python looks operators up on the class, so `__getattr__` does not see them.
for _name in "add radd sub rsub mul rmul truediv rtruediv matmul pow neg getitem setitem len".split():  # noqa: SIM905
    setattr(Pending, f"__{_name}__", _operator(f"__{_name}__"))


def computed(value: Any) -> Any:
    """`value`, with a tensor in the place of each `Pending` in it."""
    if type(value) in (tuple, list):
        return type(value)([computed(item) for item in value])
    return value.value() if type(value) is Pending else value


def split(value: Any, layout: str) -> tuple[Tensor, RMSNorm | None]:
    """A query or key as the `x` and `norm` of `ropekit.rotate`."""
    if type(value) is not Pending:
        return value, None
    if not value.call.was_made:  # once it is, the model may have changed the result in place
        if value.heads_axis is None:
            return value.x, value.call.norm
        if value.heads_axis == layout.index("h") - len(layout):
            return value.x, norms.across_heads(value.call.norm)
    return value.value(), None


class DeferredNorm:
    """What a patched attention module's own code sees in the place of a norm module."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        norm = norms.as_rms_norm(self._module, args[0]) if len(args) == 1 and not kwargs else None
        if norm is None:
            return self._module(*computed(args), **kwargs)
        call = NormCall(self._module, args[0], norm)
        return Pending(call, args[0], None, call.make)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
