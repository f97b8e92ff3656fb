"""Finds the `Turn` that reproduces a model's rotation function."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from .tables import Tables, arrange
from .turns import Function, Turn, parameters, stand_in

Arguments = dict[str, Any]
_HEADS = {"q": 8, "xq": 8, "x": 8, "tensor": 8, "k": 4, "xk": 4}
_BATCH, _LENGTH = 2, 3


def match(own: Function, tables: Sequence[Tables]) -> Turn | None:
    forms = {table.form for table in tables}
    if len(forms) != 1:
        return None
    (form,) = forms
    counts = sorted({table.rope._width // 2 for table in tables})
    widths = tuple(pairs * (2 if form in ("halves", "neighbours") else 1) for pairs in counts)
    # Each function takes some of these calls only: one order of axes, say, or no head wider than the tables.
    trials = []
    for pairs, extra, heads, named in product(counts, (0, 6), (1, 2), (False, True)):
        arguments = _arguments(own, form, pairs, extra, heads, named)
        if (result := _try(own, arguments)) is not None:
            trials.append((arguments, result))
    if not trials:
        return None
    for pairing, sign, last, heads in product(("half", "adjacent", "regrouped"), (1, -1), (False, True), (1, 2)):
        turn = Turn(form, widths, pairing, sign, last, heads)
        ours = stand_in(_never(own), turn)
        if ours and all(_agree(_try(ours, arguments), result) for arguments, result in trials):
            return turn
    return None


def _never(own: Function) -> Function:
    """`own` without its work, so that a stand-in cannot pass by handing a trial back to it."""

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    vars(nothing)["__wrapped__"] = own.forward if isinstance(own, torch.nn.Module) else own
    return nothing


def _arguments(own: Function, form: str, pairs: int, extra: int, heads: int, named: bool) -> Arguments:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    tables = arrange(form, random(_BATCH, _LENGTH, pairs), random(_BATCH, _LENGTH, pairs))
    values: Arguments = {"freqs_cis": tables} if form == "complex" else dict(zip(("cos", "sin"), tables, strict=True))
    for name, count in _HEADS.items():
        x = random(_BATCH, _LENGTH, count, 2 * pairs + extra)
        values[name] = x.transpose(1, 2) if heads == 1 else x
    if named:
        values["unsqueeze_dim"] = heads
    return {name: values[name] for name in parameters(own) if name in values}


def _try(function: Function, arguments: Arguments) -> tuple[Tensor, ...] | None:
    try:
        result = function(**{name: a.clone() if isinstance(a, Tensor) else a for name, a in arguments.items()})
    except Exception:  # the model's code may refuse a call in any way
        return None
    return (result,) if isinstance(result, Tensor) else result


def _agree(ours: tuple[Tensor, ...] | None, theirs: tuple[Tensor, ...]) -> bool:
    if ours is None or [t.shape for t in ours] != [t.shape for t in theirs]:
        return False
    return all(torch.allclose(a, b.float(), rtol=0, atol=1e-5) for a, b in zip(ours, theirs, strict=True))
