"""Finds the tables and the rotation that reproduce a vision tower's own code."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn

from ..patching.probing import random
from ..rope import Rope
from . import tower_rotations, tower_tables
from .classes import stock_class
from .match_rotations import Arguments, agree, attempt, signature_only
from .match_tables import ANGLE_ERROR, cpu_copy
from .rotations import Function, parameters
from .tower_rotations import INPUTS, Shapes, TowerRotation
from .tower_tables import TowerTables, arrange_blocks, blocks_of

# Different sizes, so that a function accepts only the layout that it was written for.
_SIZES = {"1": 1, "b": 2, "h": 3, "s": 5}
_LARGEST_COORDINATES = (8, 4096)


def tables(module: nn.Module, config: Any, rope: Rope) -> TowerTables | None:
    """How a module with `forward(x, position_ids)` arranges the angles of `rope`, or None if it gives others."""
    assert rope.axes is not None
    stock, axes = cpu_copy(module, config), len(rope.axes.pairs)

    def theirs(ids: Tensor, dtype: torch.dtype = torch.float32) -> Any:
        return attempt(lambda: type(stock).forward(stock, torch.zeros(1, dtype=dtype), ids), {})

    # A module that expects no batch axis may accept one, and fold it into the columns. So both are tried.
    for shape in ((2, 9, axes), (9, axes)):
        near, far = (random(*shape).sigmoid() * largest for largest in _LARGEST_COORDINATES)
        samples = [(ids, theirs(ids)) for ids in (near.long(), near, far.long())]
        if (half := theirs(near, torch.bfloat16)) is None:
            continue
        for form, order, adds_batch in product(("halves", "neighbours"), permutations(range(axes)), (False, True)):
            candidate = TowerTables(rope, form, order, len(shape), adds_batch, half[0].dtype == torch.bfloat16)
            if all(_same_angles(candidate, ids, result) for ids, result in samples):
                return candidate
    return None


def own_form(module: nn.Module, config: Any) -> str | None:
    """The column order of a module that takes an image and makes the coordinates itself, or None if it is unknown."""
    result = attempt(lambda: stock_class(module)(deepcopy(config)).eval()(torch.zeros(1, 3, 64, 96)), {})
    if result is None or len(result) == 1:
        return "complex" if result and result[0].is_complex() else None
    if all(torch.equal(*table.chunk(2, -1)) for table in result):
        return "halves"
    return "neighbours" if all(torch.equal(table[..., ::2], table[..., 1::2]) for table in result) else None


def rotation(own: Function, rope: Rope, form: str) -> TowerRotation | None:
    """Runs `own` on random inputs of many shapes, and notes those for which the kernel gives the same results."""
    pairing = "adjacent" if rope.pairing == "adjacent" else "half"
    columns = rope._width // 2 if form == "complex" else rope._width
    found = TowerRotation(form, rope.head_dim, columns, pairing, blocks_of(rope), (), True)

    def agrees(shapes: Shapes, layout: str, prefix: int) -> bool:
        ours = tower_rotations.replacement(signature_only(own), found._replace(layouts=((shapes, layout),)))
        arguments = _arguments(own, rope, form, shapes, layout, prefix)
        theirs = attempt(own, arguments)
        return ours is not None and theirs is not None and agree(attempt(ours, arguments), theirs)

    layouts = tuple((shapes, layout) for shapes, layout in _calls(own) if agrees(shapes, layout, 0))
    skips_prefix = all(agrees(shapes, layout, 2) for shapes, layout in layouts)
    return found._replace(layouts=layouts, skips_prefix=skips_prefix) if layouts else None


def _same_angles(candidate: TowerTables, ids: Tensor, theirs: tuple[Tensor, ...] | None) -> bool:
    """Whether the stock tables are the exact ones, but for float32's error, which grows with the angle."""
    ours = tower_tables.make(candidate, torch.zeros(1, dtype=torch.float64), ids)
    if theirs is None or [table.shape for table in theirs] != [table.shape for table in ours]:
        return False
    rope = candidate.rope
    bound = torch.from_numpy(rope.frequencies()).abs() * ids.max() * ANGLE_ERROR + 2e-6
    bounds = arrange_blocks(candidate.form, blocks_of(rope), bound, bound)
    return all(bool(((a - b).abs() <= bound).all()) for a, b, bound in zip(theirs, ours, bounds, strict=True))


def _calls(own: Function) -> Iterator[tuple[Shapes, str]]:
    unsqueeze_dims = (None, 0, 1, 2) if "unsqueeze_dim" in parameters(own) else (None,)
    for layout, rows, unsqueeze_dim in product(("shd", "bshd", "bhsd"), ("s", "1s", "bs"), unsqueeze_dims):
        yield (len(layout), rows, unsqueeze_dim), layout


def _arguments(own: Function, rope: Rope, form: str, shapes: Shapes, layout: str, prefix: int) -> Arguments:
    _, rows, unsqueeze_dim = shapes
    sizes = _SIZES | {"s": _SIZES["s"] + prefix, "d": rope.head_dim}
    values: Arguments = {name: random(*(sizes[axis] for axis in layout), seed=i) for i, name in enumerate(INPUTS)}
    values |= example_tables(rope, form, tuple(_SIZES[axis] for axis in rows))
    if unsqueeze_dim is not None:
        values["unsqueeze_dim"] = unsqueeze_dim
    return {name: values[name] for name in parameters(own) if name in values}


def example_tables(rope: Rope, form: str, rows: tuple[int, ...]) -> Arguments:
    """Random tables with these leading axes, and `position_ids` to go with them, under the names that towers use."""
    cos, sin = (random(*rows, rope._width // 2, seed=seed) for seed in (10, 11))
    made = arrange_blocks(form, blocks_of(rope), cos, sin)
    named = {"freqs_ci": made[..., None, :]} if form == "complex" else dict(zip(("cos", "sin"), made, strict=True))
    return named | {"position_ids": torch.zeros(*rows, len(rope.axes.pairs) if rope.axes else 1, dtype=torch.long)}
