"""Replacements for the rotation functions of vision towers, such as `apply_rotary_pos_emb_vision`.

They differ from those of text layers in their shapes: there may be no batch axis, or class tokens that have no angles.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ..patching.columns import one_per_pair, with_unrotated
from ..rope import rotate
from .pending import computed
from .rotations import Function, parameters, rotate_pending
from .tables import unrounded

INPUTS = ("q", "k", "x", "query", "key")
_KNOWN_PARAMETERS = {*INPUTS, "cos", "sin", "freqs_ci", "position_ids", "unsqueeze_dim", "kwargs"}

Shapes = tuple[int, str, int | None]
"""What tells one kind of call from another: the `ndim` of q, the tables' leading axes (`s`, `1s` or `bs`), and
`unsqueeze_dim` if it is passed."""


class TowerRotation(NamedTuple):
    """What one of a tower's rotation functions does. Pickles hold the fields in this order."""

    form: str
    """The column order of cos and sin: one of `columns.FORMS`."""
    head_dim: int
    columns: int
    """The tables' number of columns."""
    pairing: str
    """`half` or `adjacent`."""
    blocks: int
    """The number of equal blocks of the head that are each paired by themselves."""
    layouts: tuple[tuple[Shapes, str], ...]
    """The layout of q and k in each kind of call that was compared. Other calls go to the model's own function."""
    skips_prefix: bool
    """Whether tables with too few rows belong to the last tokens, as in DINOv3, whose class tokens come first."""


def replacement(own: Function, rotation: TowerRotation) -> Function | None:
    """A function that takes the arguments of the model's `own`, or None if it has a parameter of unknown meaning."""
    form, head_dim, columns, pairing, blocks, _, skips_prefix = rotation
    names, layouts = parameters(own), dict(rotation.layouts)
    inputs = [name for name in names if name in INPUTS]
    if not inputs or not set(names) <= _KNOWN_PARAMETERS:
        return None

    def fused(given: dict[str, Any]) -> Any:
        """None if the call is of a kind that was never compared."""
        xs = tuple([given[name] for name in inputs])
        if form != "complex":
            cos, sin = unrounded(given["cos"]), unrounded(given["sin"])
        elif (table := given["freqs_ci"]).is_complex():  # Llama 4: (tokens, 1, pairs)
            cos, sin = table.real.squeeze(1), table.imag.squeeze(1)
        else:
            return None
        rows = "s" if cos.ndim == 2 else "" if cos.ndim != 3 else "1s" if cos.shape[0] == 1 else "bs"
        layout = layouts.get((xs[0].ndim, rows, given.get("unsqueeze_dim")))
        if layout is None or cos.shape[-1] != columns:
            return None
        tokens = xs[0].shape[layout.index("s")]
        if any([x.shape[-1] != head_dim or x.shape[layout.index("s")] != tokens for x in xs]):
            return None
        prefix = tokens - cos.shape[-2]
        if prefix < 0 or (prefix > 0 and not skips_prefix):
            return None
        if blocks > 1:
            return by_block(xs[0], cos, sin, layout) if len(xs) == 1 and not prefix else None
        cos, sin = one_per_pair(form, cos, sin)
        if prefix:
            cos, sin = with_unrotated(cos, sin, prefix, 0)
        return rotate_pending(xs, cos, sin, layout, pairing)

    def by_block(x: Any, cos: Tensor, sin: Tensor, layout: str) -> Any:
        """One launch for each block. The first also applies a pending norm, to the whole head."""
        for block, tables in enumerate(zip(cos.chunk(blocks, -1), sin.chunk(blocks, -1), strict=True)):
            cos, sin = one_per_pair(form, *tables)
            if block == 0:
                x = rotate_pending((x,), cos, sin, layout, pairing)
            else:
                start, inplace = block * columns // blocks, not (x.requires_grad or cos.requires_grad)
                x = rotate(x, cos=cos, sin=sin, layout=layout, pairing=pairing, rotary_start=start, inplace=inplace)
        return x

    def rotate_tower(*args: Any, **kwargs: Any) -> Any:
        result = fused({names[i]: value for i, value in enumerate(args)} | kwargs)
        if result is None:
            return own(*computed(args), **{name: computed(value) for name, value in kwargs.items()})
        return result

    return rotate_tower
