"""What `torch.onnx.export` sees: the portable formula's exact angles, and `RotaryEmbedding` where it fits."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layout import Given, bsh, check_offset
from ...plan import Plan
from .. import portable
from .formula import TorchArrays


class _OnnxArrays(TorchArrays):
    def count_up_to(self, rising: Tensor, values: Tensor) -> Tensor:
        return (rising <= values[:, None]).sum(-1)  # ONNX has no sorted search


def rotate(xs: Sequence[Tensor], plan: Plan, layout: str, offset: Any, given: Given) -> list[Tensor]:
    if type(offset) is int:
        check_offset(offset)
    arrays = _OnnxArrays(xs[0].device)
    cos, sin, real = portable.tables(arrays, xs[0], plan, layout, offset, given)
    fits = xs[0].dtype != torch.float64 and real is None and cos.shape[2] == 1 and cos.shape[3] > 0
    if fits and _target_opset() >= 23:
        return [_standard_operator(x, plan, layout, cos[:, :, 0], sin[:, :, 0]) for x in xs]
    return [portable.turn(arrays, x, plan, layout, cos, sin, real) for x in xs]


def _target_opset() -> int:
    """The `opset_version` of the running export, which PyTorch tells a model in no other way. 0 if it is not stated."""
    if torch.compiler.is_exporting():  # the TorchScript exporter has no RotaryEmbedding
        for frame, _ in traceback.walk_stack(None):
            if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.onnx", "export"):
                return frame.f_locals.get("opset_version") or 0
    return 0


def _standard_operator(x: Tensor, plan: Plan, layout: str, cos: Tensor, sin: Tensor) -> Tensor:
    """The operator turns features from 0, in the dtype of its tables, and takes `(b, h, s, d)` or `(b, s, h * d)`."""
    batch, length, heads = bsh(layout, x.shape, 1)
    tables = (table.expand(batch, length, -1) for table in (cos, sin))
    turned = x[..., plan.start :].float()
    options: dict[str, Any] = {"interleaved": plan.pairing == "adjacent", "rotary_embedding_dim": 2 * cos.shape[-1]}
    if layout == "bshd":
        turned = torch.onnx.ops.rotary_embedding(turned.flatten(2), *tables, num_heads=heads, **options).view_as(turned)
    else:
        turned = torch.onnx.ops.rotary_embedding(portable.as_bshd(turned, layout).transpose(1, 2), *tables, **options)
        turned = portable.align(turned.transpose(1, 2), layout)
    turned = turned.to(x.dtype)
    return torch.cat((x[..., : plan.start], turned), -1) if plan.start else turned
