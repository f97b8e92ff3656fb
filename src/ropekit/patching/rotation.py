"""Runs the fused kernel on a model's own cos and sin tables, in the place of its rotation and its QK norms.

To fuse a norm, the model's code is given a `Proxy` for its attention module, whose norms also rotate at once. Its own
rotation is then skipped. Every value that the code sees is a real tensor.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad

from ..backends.torch import is_eager
from ..backends.torch.internals import is_compiling_to_run
from ..norm import RMSNorm
from ..rope import rotate
from .norms import as_rms_norm

FORMS = ("halves", "neighbours", "once", "swapped", "complex")
"""What a rotary module returns, for two pairs `a` and `b`. `halves`, `neighbours` and `once`: `(cos, sin)` with the
columns `abab`, `aabb` and `ab`. `swapped`: `(sin, cos)` with `ab`. `complex`: one tensor, `cos + i sin`."""
REPEATING = FORMS[:2]

Pairs = tuple[Tensor, Tensor]
"""cos and sin with one column for each pair: `(s, pairs)` or `(b, s, pairs)`."""

# Attributes of a table.
_EXACT = "_ropekit_exact"  # its form, its blocks, and the unrounded columns that it was made from
_CHECKED = "_ropekit_checked"  # its form, its blocks and its version when its repeated columns were found equal


class Rotation(NamedTuple):
    """What a model's rotation does."""

    form: str
    """One of `FORMS`."""
    pairing: str
    """`half`, `adjacent`, or `regrouped`: adjacent pairs come in and go out as halves, as in DeepSeek V3."""
    sign: int = 1
    """Multiplies sin."""
    trailing: bool = False
    """Whether a head that is wider than the tables has its last features rotated, not its first."""
    blocks: int = 1
    """The number of equal blocks of the head that are each paired by themselves, as in Gemma 4's tower."""
    skips_prefix: bool = False
    """Whether tables with too few rows belong to the last tokens, as in DINOv3, whose class tokens come first."""


# Tables.


def arrange(form: str, cos: Tensor, sin: Tensor, blocks: int = 1) -> Any:
    """Tables with one column for each pair, put into one of `FORMS`."""
    if blocks > 1:
        cos, sin = arrange(form, cos.unflatten(-1, (blocks, -1)), sin.unflatten(-1, (blocks, -1)))
        return cos.flatten(-2), sin.flatten(-2)
    if form == "halves":
        return torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
    if form == "neighbours":
        return cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    if form == "complex":
        return torch.complex(cos, sin)
    return (sin, cos) if form == "swapped" else (cos, sin)


def columns(form: str, table: Tensor, blocks: int = 1, member: int = 0) -> Tensor:
    """The columns of a real table that belong to the first member of each pair, or to the second."""
    if blocks > 1:
        return columns(form, table.unflatten(-1, (blocks, -1)), 1, member).flatten(-2)
    if form == "halves":
        pairs = table.shape[-1] // 2
        return table.narrow(-1, member * pairs, pairs)
    return table[..., member::2] if form == "neighbours" else table


def attach_exact(table: Tensor, exact: Tensor, form: str, blocks: int) -> None:
    """A stock layer needs tables in the model's form and dtype, and the kernel wants float32. So one carries both."""
    if table is not exact:
        setattr(table, _EXACT, (form, blocks, exact))


def pairs_of(rotation: Rotation, tables: Any) -> Pairs | None:
    """What the kernel takes for the model's `(cos, sin)` or complex table. None if the model's own code must run."""
    if rotation.form == "complex":
        return (tables.real, tables.imag) if isinstance(tables, Tensor) and tables.is_complex() else None
    cos, sin = _pairs_in(rotation, tables[0]), _pairs_in(rotation, tables[1])
    if cos is None or sin is None or cos.shape != sin.shape:
        return None
    return (cos, sin) if cos.dtype == sin.dtype else (cos.float(), sin.float())


def _pairs_in(rotation: Rotation, table: Tensor) -> Tensor | None:
    """None if a pair's two columns differ, as they may after an edit, or if each needs a gradient of its own."""
    if table.requires_grad:
        return None
    form, blocks = rotation.form, rotation.blocks
    made = getattr(table, _EXACT, None)
    exact: Tensor | None = made[2] if made is not None and made[0] == form and made[1] == blocks else None
    if is_dynamo_compiling():  # which can neither count edits nor branch on values
        first = columns(form, table, blocks)
        if form in REPEATING and is_compiling_to_run():
            same = (first == columns(form, table, blocks, 1)).all()
            torch._assert_async(same, "compiled with ropekit, both features of a pair need the same cos and sin")
        if exact is None or exact.dtype == first.dtype:
            return first
        precision = torch.finfo(first.dtype)
        return torch.where((first - exact).abs() <= precision.eps * (exact.abs() + precision.tiny), exact, first)
    version = None if table.is_inference() else table._version
    if exact is not None and version == 0:
        return exact
    first = columns(form, table, blocks)
    if form in REPEATING and getattr(table, _CHECKED, None) != (form, blocks, version):
        if not can_read(table) or not torch.equal(first, columns(form, table, blocks, 1)):
            return None
        setattr(table, _CHECKED, (form, blocks, version))  # the other layers get the same table
    return first


def can_read(x: Tensor) -> bool:
    """Whether the host may look at the values: no tracer is at work, and no CUDA graph is being captured."""
    return is_eager(x) and not x.is_meta and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def with_unrotated(pairs: Pairs, before: int, after: int) -> Pairs:
    """The tables with rows of angle 0 around them, for class tokens or text that a model does not rotate."""
    return pad(pairs[0], (0, 0, before, after), value=1.0), pad(pairs[1], (0, 0, before, after))


def fitted(rotation: Rotation, pairs: Pairs | None, batch: int, tokens: int) -> Pairs | None:
    """Tables with a row for each token, or None if these do not fit: the model's code may broadcast them, or raise."""
    if pairs is None:
        return None
    shape = pairs[0].shape
    if len(shape) != 2 and (len(shape) != 3 or (shape[0] != 1 and shape[0] != batch)):
        return None
    if shape[-2] == tokens:
        return pairs
    return with_unrotated(pairs, tokens - shape[-2], 0) if rotation.skips_prefix and shape[-2] < tokens else None


# The kernel.


def run_kernel(
    rotation: Rotation, xs: tuple[Tensor, ...], pairs: Pairs, layout: str, norm: RMSNorm | None = None
) -> Any:
    """Rotates a query or a key, perhaps after its norm; or both."""
    _, pairing, sign, trailing, blocks, _ = rotation
    if len(xs) == 2 and (blocks > 1 or xs[0].dtype != xs[1].dtype or xs[0].shape[-1] != xs[1].shape[-1]):
        return tuple([run_kernel(rotation, (x,), pairs, layout) for x in xs])
    cos, sin = pairs[0], pairs[1] if sign > 0 else -pairs[1]
    if cos.device != xs[0].device:
        cos, sin = cos.to(xs[0].device), sin.to(xs[0].device)
    if pairing == "regrouped":
        xs, pairing = tuple([torch.cat((x[..., ::2], x[..., 1::2]), -1) for x in xs]), "half"
    if blocks == 1:
        start = xs[0].shape[-1] - 2 * cos.shape[-1] if trailing else 0
        return rotate(*xs, cos=cos, sin=sin, layout=layout, pairing=pairing, rotary_start=start, norm=norm)
    x = xs[0]
    for block, (c, s) in enumerate(zip(cos.chunk(blocks, -1), sin.chunk(blocks, -1), strict=True)):
        start, inplace = 2 * block * c.shape[-1], block > 0 and not x.requires_grad
        x = rotate(x, cos=c, sin=s, layout=layout, pairing=pairing, rotary_start=start, inplace=inplace, norm=norm)
        norm = None  # the first launch has applied it to the whole head
    return x


class RotatingNorm:
    """Stands in for a QK norm module, which may be None, during one call of its attention module."""

    __slots__ = ("head_dim", "layout", "module", "pairs", "rotation")

    def __init__(self, module: Any, rotation: Rotation, pairs: Pairs, layout: str, head_dim: int) -> None:
        self.module, self.rotation, self.layout, self.head_dim = module, rotation, layout, head_dim
        self.pairs: Pairs | None = pairs

    def __call__(self, x: Tensor) -> Any:
        pairs, self.pairs = self.pairs, None
        if pairs is None:  # only the first call was seen to lead to the rotation
            return self.module(x)
        across_heads = x.ndim < len(self.layout)  # OLMo 2 and Wan normalise before they split the heads
        norm = as_rms_norm(self.module, x, across_heads)
        if norm is None and self.module is not None:
            x = self.module(x)
        heads = x.unflatten(-1, (-1, self.head_dim)) if across_heads else x
        rotated = run_kernel(self.rotation, (heads,), pairs, self.layout, norm)
        return rotated.flatten(-2) if across_heads else rotated


class Proxy:
    """Stands in for an attention module during one call, with other norms. Nothing can be assigned to it."""

    def __init__(self, module: Any, norms: Mapping[str, RotatingNorm]) -> None:
        # Attributes and submodules are copied, since each would otherwise cost two calls of `__getattr__`.
        copied = {} if is_dynamo_compiling() else module.__dict__ | module._modules
        self.__dict__.update(copied, _module=module, **norms)

    def __getattr__(self, name: str) -> Any:
        if name == "_module":  # `torch.compile` asks for it before it is set
            raise AttributeError(name)
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(name)
