"""The views in the table of docs/serving.md, against the code with which vLLM writes its caches."""

import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType

from ropekit import KVCache, Rope
from tests.processes import ROOT

DEVICE = current_platform.device_type
SLOTS, PADDED = [0, 31, 70, -1, 33], 8


def assert_writes_as_vllm(engine, vllm_writes, kv):
    """`kv` is `(blocks, h, block_size, 2 * d)`. The tokens are padded beyond the slots."""
    page = (ROOT / "docs/serving.md").read_text(encoding="utf-8")
    arguments = re.search(rf"^\| vLLM [\d.]+, {engine} \|[^|]*\| `(.*?)` \|", page, re.MULTILINE)[1]
    (p, h, s, _), d = kv.shape, kv.shape[-1] // 2
    cache = eval(f"KVCache({arguments})", {"KVCache": KVCache, "kv": kv, "p": p, "h": h, "s": s, "d": d})
    q, k, v = torch.randn(3, PADDED, h, d, dtype=kv.dtype, device=DEVICE)
    rope, slots, n, expected = Rope(d), torch.tensor(SLOTS, device=DEVICE), len(SLOTS), kv.clone()
    vllm_writes(rope(k, layout="shd"), v, expected, slots)
    rope.rotate_and_cache(q[:n], k[:n], v[:n], layout="shd", cache=cache, slots=slots)
    assert (expected != 0).sum() > 3 * h * 2 * d
    torch.testing.assert_close(kv, expected)


@pytest.mark.skipif(DEVICE != "cpu", reason="needs vLLM's CPU build")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("isa", "d"), [("vec", 64), ("vec16", 80)])
def test_the_cpu_cache(isa, d, dtype):
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    backend = SimpleNamespace(attn_type=AttentionType.DECODER, kv_cache_dtype="auto")
    layer = SimpleNamespace(isa=isa, _k_scale_float=1.0, _v_scale_float=1.0)

    def write(k, v, kv, slots):
        CPUAttentionBackendImpl.do_kv_cache_update(backend, layer, k[: len(slots)], v[: len(slots)], kv, slots)

    assert_writes_as_vllm("CPU", write, torch.zeros(3, 2, 32, 2 * d, dtype=dtype))


@pytest.mark.parametrize("by_head", [True, False], ids=["HND", "NHD"])
def test_the_flashattention_cache(by_head, monkeypatch):
    from vllm.v1.attention.backends import flash_attn

    if DEVICE == "cpu":
        monkeypatch.setattr(flash_attn, "reshape_and_cache_flash", interpreted_writer(monkeypatch), raising=False)
    backend = SimpleNamespace(attn_type=AttentionType.DECODER, kv_cache_dtype="auto", head_size=64)
    layer = SimpleNamespace(_k_scale=torch.ones((), device=DEVICE), _v_scale=torch.ones((), device=DEVICE))

    def write(*arguments):
        flash_attn.FlashAttentionImpl.do_kv_cache_update(backend, layer, *arguments)

    kv = torch.zeros(3, 32, 2, 128, dtype=torch.float16, device=DEVICE).transpose(1, 2)
    assert_writes_as_vllm("FlashAttention", write, kv.contiguous() if by_head else kv)


def interpreted_writer(monkeypatch):
    """vLLM's Triton version of its CUDA writer, in Triton's interpreter. A CPU build of vLLM hides Triton."""
    triton = pytest.importorskip("triton", reason="needs a GPU, or Triton's interpreter")
    monkeypatch.setattr("vllm.triton_utils.triton", triton)
    monkeypatch.setattr("vllm.triton_utils.tl", triton.language)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    module = "vllm.v1.attention.ops.triton_reshape_and_cache_flash"
    return runpy.run_module(module)["triton_reshape_and_cache_flash"]
