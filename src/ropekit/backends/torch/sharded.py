"""DTensors. Each rank rotates its own shard at the shard's global positions, so nothing is communicated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ...layout import PLACES, TABLES, Given, check_boundaries, check_call, given_layout
from ...plan import Plan

Rotate = Callable[[Sequence[Tensor], Plan, str, Any, Given, bool], Sequence[Tensor]]


def rotate(
    rotate_local: Rotate, xs: Sequence[Any], plan: Plan, layout: str, offset: Any, given: Given, inplace: bool
) -> Sequence[Tensor]:
    if not all(isinstance(x, DTensor) for x in xs):
        raise TypeError("arrays must all be DTensors where any argument is one, got a plain tensor among them")
    check_call(xs, plan, layout, given)
    if "cu_seqlens" in given:
        boundaries = given["cu_seqlens"]
        boundaries = boundaries.full_tensor() if isinstance(boundaries, DTensor) else boundaries
        if boundaries.is_cpu and not torch.compiler.is_compiling():
            check_boundaries(boundaries.tolist(), xs[0].shape[layout.index("s")])
        given = {**given, "cu_seqlens": boundaries}
    cuts = [_cuts(x, layout) for x in xs]
    if all(x.device_mesh == xs[0].device_mesh and x.placements == xs[0].placements for x in xs):
        groups = [(xs, cuts[0])]
    else:
        groups = [((x,), cut) for x, cut in zip(xs, cuts, strict=True)]

    out: list[Tensor] = []
    for group, cut in groups:
        first = group[0]
        # The gradient of a sum's term is the whole gradient.
        grads = [Replicate() if p.is_partial() else p for p in first.placements]
        local = [x.to_local(grad_placements=grads) for x in group]
        ys = rotate_local(local, plan, layout, *_localise(first, cut, layout, plan, offset, given), inplace)
        if inplace:
            torch.autograd.graph.increment_version(group)
        for x, y in zip(group, ys, strict=True):
            shape = {"shape": x.shape, "stride": _dense_strides(x)}
            out.append(x if inplace else DTensor.from_local(y, x.device_mesh, x.placements, run_check=False, **shape))
    return out


def _dense_strides(x: DTensor) -> tuple[int, ...]:
    return torch.empty_like(torch.empty_strided(x.shape, x.stride(), device="meta")).stride()


def _cuts(x: DTensor, layout: str) -> list[str]:
    """For each axis of the mesh, the letter of the axis that it shards, or "+" for a sum, or ""."""
    cuts = []
    for placement in x.placements:
        if type(placement) is Shard and layout[placement.dim] != "d":
            cuts.append(layout[placement.dim])
        elif type(placement) is Partial and placement.reduce_op in ("sum", "avg"):
            cuts.append("+")
        elif placement.is_replicate():
            cuts.append("")
        else:
            raise ValueError(
                f"a DTensor must be replicated, or sharded plainly over batch, heads or sequence; got {placement!r} "
                f"in layout {layout!r}: redistribute it first"
            )
    return cuts


def _localise(x: DTensor, cuts: list[str], layout: str, plan: Plan, offset: Any, given: Given) -> tuple[Any, Given]:
    """The offset and the given arrays for this rank's shard. A plain tensor among them is the whole, global one."""
    packed = "cu_seqlens" in given
    local = {}
    for name, array in given.items():
        if name in (*PLACES, *TABLES):
            axes = given_layout(name, array.ndim).replace("h", "c" if name == "coords" else "h")
        else:
            axes = "" if packed else "b" * array.ndim
        local[name] = _shard_like(x, cuts, array, axes)
    if "s" not in cuts or not plan.head_dim or any(name in given for name in PLACES):
        return offset, local

    # Not `get_local_rank`, which PyTorch 2.6 cannot compile. A rank outside the mesh has no coordinate, and no tokens.
    ranks = x.device_mesh.get_coordinate() or [0] * len(cuts)
    start, length = 0, x.shape[layout.index("s")]
    for axis, cut in enumerate(cuts):
        if cut == "s":
            size = -(-length // x.device_mesh.size(axis))
            skipped = min(size * ranks[axis], length)
            start, length = start + skipped, min(size, length - skipped)
    if not packed:
        return offset + start, local
    # A sequence that began on an earlier rank goes on from where that one stopped.
    boundaries = local["cu_seqlens"].long() - start
    earlier = (-boundaries[:-1]).clamp(min=0)
    offsets = earlier + local["offset"].to(earlier.device) if "offset" in local else earlier
    return offset, {"cu_seqlens": boundaries.clamp(0, length), "offset": offsets}


def _shard_like(x: DTensor, cuts: list[str], array: Tensor, axes: str) -> Tensor:
    """This rank's part of a given array, whose axes have the letters `axes`."""
    dims = {letter: dim for dim, letter in enumerate(axes) if array.shape[dim] != 1}
    placements: list[Placement] = [Shard(dims[cut]) if cut in dims else Replicate() for cut in cuts]
    # A table that all ranks of a mesh axis use gets a term of its gradient from each.
    grads = [
        Partial(x.placements[axis].reduce_op if cut == "+" else "sum") if cut and cut not in dims else placements[axis]  # type: ignore[attr-defined]
        for axis, cut in enumerate(cuts)
    ]
    if not isinstance(array, DTensor):
        if not array.requires_grad and not any(cut in dims for cut in cuts):
            return array
        array = DTensor.from_local(array, x.device_mesh, [Replicate()] * len(cuts), run_check=False)
    return array.redistribute(x.device_mesh, placements).to_local(grad_placements=grads)
