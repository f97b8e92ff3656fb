"""Finds the `Rotation` that reproduces a model's rotation function."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..patching.columns import arrange
from .rotations import Function, Rotation, parameters, replacement
from .tables import Tables

Arguments = dict[str, Any]
# The number of heads to try, for each name that transformers gives to a query or key argument.
_HEADS = {"q": 8, "xq": 8, "x": 8, "tensor": 8, "k": 4, "xk": 4}
_BATCH, _LENGTH = 2, 3


def match(own: Function, tables: Sequence[Tables]) -> Rotation | None:
    """Runs `own` on random inputs, and returns the first `Rotation` that gives the same results."""
    forms = {table.form for table in tables}
    if len(forms) != 1:
        return None
    (form,) = forms
    counts = sorted({table.rope._width // 2 for table in tables})
    widths = tuple(pairs * (2 if form in ("halves", "neighbours") else 1) for pairs in counts)
    # A function may accept only some of these calls: one order of axes, say, or no head wider than the tables.
    trials = []
    for pairs, unrotated, heads_axis, names_axis in product(counts, (0, 6), (1, 2), (False, True)):
        arguments = _arguments(own, form, pairs, unrotated, heads_axis, names_axis)
        if (result := attempt(own, arguments)) is not None:
            trials.append((arguments, result))
    if not trials:
        return None
    for pairing, sign, trailing, heads_axis in product(
        ("half", "adjacent", "regrouped"), (1, -1), (False, True), (1, 2)
    ):
        rotation = Rotation(form, widths, pairing, sign, trailing, heads_axis)
        ours = replacement(signature_only(own), rotation)
        if ours and all(agree(attempt(ours, arguments), result) for arguments, result in trials):
            return rotation
    return None


def signature_only(own: Function) -> Function:
    """A function with `own`'s signature that does nothing, so a replacement cannot pass by falling back on `own`."""

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    vars(nothing)["__wrapped__"] = own.forward if isinstance(own, torch.nn.Module) else own
    return nothing


def _arguments(own: Function, form: str, pairs: int, unrotated: int, heads_axis: int, names_axis: bool) -> Arguments:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    tables = arrange(form, random(_BATCH, _LENGTH, pairs), random(_BATCH, _LENGTH, pairs))
    values: Arguments = {"freqs_cis": tables} if form == "complex" else dict(zip(("cos", "sin"), tables, strict=True))
    for name, count in _HEADS.items():
        x = random(_BATCH, _LENGTH, count, 2 * pairs + unrotated)
        values[name] = x.transpose(1, 2) if heads_axis == 1 else x
    if names_axis:
        values["unsqueeze_dim"] = heads_axis
    return {name: values[name] for name in parameters(own) if name in values}


def attempt(function: Function, arguments: Arguments) -> tuple[Tensor, ...] | None:
    """The function's results on copies of the arguments, or None if it fails."""
    try:
        result = function(**{name: a.clone() if isinstance(a, Tensor) else a for name, a in arguments.items()})
    except Exception:  # the model's code may refuse a call in any way
        return None
    return (result,) if isinstance(result, Tensor) else result


def agree(ours: tuple[Tensor, ...] | None, theirs: tuple[Tensor, ...]) -> bool:
    if ours is None or [t.shape for t in ours] != [t.shape for t in theirs]:
        return False
    return all(torch.allclose(a, b.float(), rtol=0, atol=1e-5) for a, b in zip(ours, theirs, strict=True))
