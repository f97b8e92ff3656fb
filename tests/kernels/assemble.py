"""Compiles the Triton kernels for GPUs that need not be present: `python -m tests.kernels.assemble OUT.json`."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ropekit import KVCache, RMSNorm, Rope, rotate
from ropekit.axes import Axial, Sections
from ropekit.backends.torch import cuda, direct
from ropekit.kernels import gpu

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), "ptx"),
    "sm_90": (GPUTarget("cuda", 90, 32), "ptx"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "amdgcn"),
}
TYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int64": "i64", "int32": "i32"}
TOKENS = 64
IDS, TABLE = torch.arange(TOKENS), torch.zeros(1, TOKENS, 8, 32)


def inputs(dtype, head_dim, count=2):
    return [torch.zeros(1, TOKENS, 8, head_dim, dtype=getattr(torch, dtype)) for _ in range(count)]


def norms(dtype, size, **options):
    return (RMSNorm(torch.ones(size, dtype=getattr(torch, dtype), requires_grad=True), 1e-6, **options),) * 2


def plain(dtype, rope, **call):
    return lambda: rope(*inputs(dtype, rope.head_dim), layout="bshd", **call)


def backward(dtype, rope, **call):
    return lambda: torch.autograd.backward(plain(dtype, rope, **call)(), inputs(dtype, rope.head_dim))


def cached(dtype, **scales):
    cache = KVCache(*torch.zeros(2, 4, 16, 8, 128, dtype=dtype), layout="pshd", **scales)
    call = {"layout": "bshd", "cache": cache, "slots": IDS, "positions": IDS, "norm": norms("bfloat16", 128)}
    return torch.no_grad()(lambda: Rope(128).rotate_and_cache(*inputs("bfloat16", 128, 3), **call))


VARIANTS = {
    "bfloat16 half": plain("bfloat16", Rope(128)),
    "float16 adjacent ids": plain("float16", Rope(72, pairing="adjacent"), positions=IDS),
    "float32 partial packed": plain("float32", Rope(80, rotary_dim=32), cu_seqlens=IDS.int(), offset=IDS[1:]),
    "bfloat16 fractional axes": plain("bfloat16", Rope(96, axes=Sections((16, 32))), coords=torch.ones(TOKENS, 2)),
    "float32 tables": lambda: rotate(*inputs("float32", 64), cos=TABLE, sin=TABLE, layout="bshd"),
    "float64 fractions": plain("float64", Rope(64), positions=IDS.double()),
    "bfloat16 halves per axis": plain("bfloat16", Rope(64, pairing="half_per_axis", axes=Axial((8, 24)))),
    "bfloat16 norm across heads": plain(
        "bfloat16", Rope(128, pairing="adjacent"), norm=norms("bfloat16", 1024, across_heads=True)
    ),
    "bfloat16 norm and cache": cached(torch.bfloat16),
    "bfloat16 norm and float8 cache": cached(torch.float8_e4m3fn, key_scale=torch.ones(()), value_scale=2.0),
    "bfloat16 norm backward": backward("bfloat16", Rope(128), norm=norms("bfloat16", 128)),
    "float32 partial norm across heads backward": backward(
        "float32", Rope(128, rotary_dim=64), norm=norms("float32", 1024, across_heads=True)
    ),
}


def source(run):
    """The last kernel that `run` would launch, as Triton specialises it on 16-byte aligned tensors."""
    launches, original = [], gpu.Kernel.launches
    gpu.Kernel.launches = lambda *arguments: launches.extend(original(*arguments)) or ()
    run()
    gpu.Kernel.launches = original
    kernel, _, values = launches[-1]
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, values, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = "*" + TYPES.get(str(value.dtype).removeprefix("torch."), "u8")
            attributes[index,] = [["tt.divisibility", 16]]
        else:
            assert parameter.do_not_specialize
            signature[parameter.name] = parameter.annotation_type
    return ASTSource(kernel, signature, constants, attributes)


def resources(compiled):
    """Registers for each thread, and bytes or registers spilled."""
    if "amdgcn" in compiled.asm:
        names, text = (r"\.vgpr_count:\s+", r"\.vgpr_spill_count:\s+"), compiled.asm["amdgcn"]
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            names, text = ("REG:", "STACK:"), subprocess.check_output(command, text=True)
    return [int(re.search(name + r"(\d+)", text)[1]) for name in names]


if __name__ == "__main__":
    direct.kernel_for, torch.cuda.current_device = lambda call: cuda.Kernel, lambda: None
    torch.cuda.is_current_stream_capturing = lambda: False
    found = {}
    for variant, run in VARIANTS.items():
        kernel = source(run)
        for name, (target, kind) in TARGETS.items():
            compiled = triton.compile(kernel, target, {"num_warps": gpu.THREADS // target.warp_size})
            found[f"{name} {variant}"] = compiled.asm[kind], *resources(compiled)
    Path(sys.argv[1]).write_text(json.dumps(found))
