"""The operator `ropekit::rotate`, which is how compilers, tracers and exported programs see a call.

Exported programs store its name, its schema and the plan's text. They may be added to, but never changed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layout import Given
from ...plan import CONSTANT_ROWS, Plan, constants, parse
from . import direct, gradients

_GIVEN = ("positions", "coords", "by", "offset", "cu_seqlens", "cos", "sin")

_library = torch.library.Library("ropekit", "DEF")
_library.define(
    "rotate(Tensor[] xs, str plan, str layout, SymInt start, "
    + ", ".join(f"Tensor? {name}" for name in _GIVEN)
    + ") -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define("constants(str plan) -> Tensor")


def rotate(xs: Sequence[Tensor], plan: Plan, layout: str, offset: Any, given: Given) -> Sequence[Tensor]:
    out: list[Tensor] = torch.ops.ropekit.rotate(list(xs), plan.text, layout, offset, *[given.get(n) for n in _GIVEN])
    return out


def _given(arrays: Sequence[Tensor | None]) -> Given:
    return {name: array for name, array in zip(_GIVEN, arrays, strict=True) if array is not None}


def _run(xs: list[Tensor], plan: str, layout: str, offset: int, *arrays: Tensor | None) -> list[Tensor]:
    given = {name: _plain(array) for name, array in _given(arrays).items()}
    with torch.no_grad():
        return list(direct.rotate_plain([_plain(x) for x in xs], parse(plan), layout, offset, given, False))


def _plain(t: Tensor) -> Tensor:
    """A subclass that gets this far has had its say, and holds ordinary memory."""
    return t if type(t) in direct.PLAIN else t.as_subclass(Tensor)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    xs, plan, layout, offset, *arrays = inputs
    gradients.save(ctx, xs, output, plan, layout, offset, _given(arrays))


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    of_xs, of_tables = gradients.backward(ctx, grads, lambda *call: rotate(*call[:-1]))
    return of_xs, None, None, None, *(of_tables.get(name) for name in _GIVEN)


_library.impl("rotate", _run, "CompositeExplicitAutograd")
torch.library.register_fake("ropekit::rotate", lambda xs, *rest: [torch.empty_like(x) for x in xs], lib=_library)
torch.library.register_autograd("ropekit::rotate", _backward, setup_context=_setup_context, lib=_library)

_library.impl("constants", lambda plan: torch.tensor(constants(plan), device="cpu"), "CompositeExplicitAutograd")
torch.library.register_fake(
    "ropekit::constants",
    lambda plan: torch.empty(CONSTANT_ROWS, parse(plan).pairs, dtype=torch.float64, device="cpu"),
    lib=_library,
)
