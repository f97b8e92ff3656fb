"""Compiles the Triton kernel for GPUs that need not be present: `python -m tests.kernels.assemble OUT.json`."""

import json
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ropekit import Rope
from ropekit.axes import Sections
from ropekit.kernels import describe, gpu
from ropekit.plan import Plan

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), "ptx"),
    "sm_90": (GPUTarget("cuda", 90, 32), "ptx"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "amdgcn"),
}
TYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int64": "i64", "int32": "i32"}
TOKENS = 64
ids, table = torch.arange(TOKENS), torch.zeros(1, TOKENS, 8, 32)
VARIANTS = {
    "bfloat16 half": (torch.bfloat16, Rope(128), {}),
    "float16 adjacent ids": (torch.float16, Rope(72, pairing="adjacent"), {"positions": ids}),
    "float32 partial packed": (torch.float32, Rope(80, rotary_dim=32), {"cu_seqlens": ids.int(), "offset": ids[1:]}),
    "bfloat16 fractional axes": (torch.bfloat16, Rope(96, axes=Sections((16, 32))), {"coords": torch.ones(TOKENS, 2)}),
    "float32 tables": (torch.float32, Rope(64), {"cos": table, "sin": table}),
    "float64 fractions": (torch.float64, Rope(64), {"positions": ids.double()}),
}


def source(dtype, rope, given):
    """The kernel as Triton specialises it for the real launch's arguments, on 16-byte aligned tensors."""
    xs = [torch.empty(1, TOKENS, 8, rope.head_dim, dtype=dtype) for _ in range(2)]
    ys = [torch.empty_like(x) for x in xs]
    plan = Plan("half", 0) if "cos" in given else rope._plans.forward
    call = describe(xs, ys, plan, "bshd", given, lambda t: [s * t.itemsize for s in t.stride()])
    launch = gpu.Launch(call, torch.tensor(gpu.phase_table(plan)))
    ((_, arguments),) = launch.launches(0, (*xs, *given.values(), *ys))
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(gpu.kernel.rotate.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = "*" + TYPES[str(value.dtype).removeprefix("torch.")]
            attributes[index,] = [["tt.divisibility", 16]]
        else:
            assert parameter.do_not_specialize
            signature[parameter.name] = parameter.annotation_type
    return ASTSource(gpu.kernel.rotate, signature, constants, attributes)


if __name__ == "__main__":
    assembly = {
        f"{name} {variant}": triton.compile(source(*VARIANTS[variant]), target, {"num_warps": gpu.WARPS}).asm[kind]
        for name, (target, kind) in TARGETS.items()
        for variant in VARIANTS
    }
    Path(sys.argv[1]).write_text(json.dumps(assembly))
