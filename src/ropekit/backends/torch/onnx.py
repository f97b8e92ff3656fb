"""What `torch.onnx.export` sees: the portable formula's exact angles, and `RotaryEmbedding` where it fits."""

import traceback
from typing import Any

import torch
from torch import Tensor

from ...core.call import Call
from ...core.layout import as_bshd, bsh, in_layout
from ...core.plan import Plan
from .. import formula
from . import internals
from .tensors import TorchArrays, check_number


class _OnnxArrays(TorchArrays):
    def cut(self, x: Tensor, sizes: list[int]) -> list[Tensor]:
        return formula.Arrays.cut(self, x, sizes)  # slices, so that the empty ones can be dropped

    def count_up_to(self, rising: Tensor, values: Tensor) -> Tensor:
        return (rising <= values[:, None]).sum(-1)  # ONNX has no sorted search


def rotate(call: Call) -> list[Tensor]:
    check_number("offset", call.offset)
    plan, arrays = call.plan, _OnnxArrays(call.xs[0].device)
    cos, sin, rotates = tables = formula.make_tables(arrays, call)
    fits = call.xs[0].dtype != torch.float64 and rotates is None and cos.shape[2] == 1
    if fits and len(plan.blocks(cos.shape[3])) == 1 and _target_opset() >= 23:
        return [_standard_operator(x, plan, call.layout, cos[:, :, 0], sin[:, :, 0]) for x in call.xs]
    return [formula.apply_tables(arrays, x, plan, call.layout, tables) for x in call.xs]


def _target_opset() -> int:
    """The `opset_version` of the running export, which PyTorch tells a model in no other way. 0 if it is not stated."""
    if internals.is_exporting():  # the TorchScript exporter has no RotaryEmbedding
        for frame, _ in traceback.walk_stack(None):
            if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.onnx", "export"):
                return frame.f_locals.get("opset_version") or 0
    return 0


def _standard_operator(x: Tensor, plan: Plan, layout: str, cos: Tensor, sin: Tensor) -> Tensor:
    """The operator rotates features from 0, in the dtype of its tables, and takes `(b, h, s, d)` or `(b, s, h * d)`."""
    batch, length, heads = bsh(layout, x.shape, 1)
    tables = (table.expand(batch, length, -1) for table in (cos, sin))
    turned = x[..., plan.start :].float()
    options: dict[str, Any] = {"interleaved": plan.pairing == "adjacent", "rotary_embedding_dim": 2 * cos.shape[-1]}
    if layout == "bshd":
        turned = torch.onnx.ops.rotary_embedding(turned.flatten(2), *tables, num_heads=heads, **options).view_as(turned)
    else:
        turned = torch.onnx.ops.rotary_embedding(as_bshd(turned, layout).transpose(1, 2), *tables, **options)
        turned = in_layout(turned.transpose(1, 2), layout)
    turned = turned.to(x.dtype)
    return torch.cat((x[..., : plan.start], turned), -1) if plan.start else turned
