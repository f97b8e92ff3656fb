"""The Triton kernel and its launch, run by Triton's interpreter on CPU tensors."""

import contextlib
import gc
import weakref
from functools import partial

import pytest
import torch

from ropekit import Rope
from ropekit.backends import launches
from ropekit.backends.torch import direct
from tests import oracle
from tests.cases import CASES, Case
from tests.runners import run_torch, use_kernel

pytest.importorskip("triton", reason="needs Triton, which has wheels for Linux only")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs the same cases in test_gpu_device.py")


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    from ropekit.backends.torch import cuda

    use_kernel(monkeypatch, partial(cuda.Launch, torch.device("cpu")))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return cuda


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_keeps_the_promise(case):
    run_torch(case, truncates=case.dtype == "bfloat16")  # the interpreter truncates where hardware rounds


@pytest.fixture
def grids(cuda, monkeypatch):
    """The grid of each launch."""
    seen, kernel = [], cuda.gpu.kernel.rotate

    class Counting:
        def __getitem__(self, grid):
            seen.append(grid)
            return kernel[grid]

    monkeypatch.setattr(cuda.gpu.kernel, "rotate", Counting())
    return seen


def test_one_token_of_q_and_k_is_one_launch_spread_over_heads(grids):
    Rope(128)(torch.ones(1, 32, 1, 128), torch.ones(1, 8, 1, 128), layout="bhsd", offset=9)
    assert len(grids) == 1
    assert grids[0][1] > 1


def test_a_program_that_takes_many_heads_crosses_from_q_to_k(cuda, grids, monkeypatch):
    monkeypatch.setattr(cuda.gpu, "_PROGRAMS", 2)
    run_torch(Case("many heads", Rope(8), heads=(7, 5)))
    assert grids == [(1, 2, 1)]


def test_the_backward_pass_is_one_launch_of_the_same_kernel(grids):
    q, k = (torch.ones(2, heads, 4, requires_grad=True) for heads in (3, 1))
    out = Rope(4)(q, k, layout="shd", offset=2**30)
    torch.autograd.backward(out, [torch.ones_like(y) for y in out])
    assert len(grids) == 2
    torch.testing.assert_close(k.grad.numpy(), oracle.rotated(k.detach(), [[-(2**30)], [-(2**30) - 1]]).astype("f"))


@pytest.mark.parametrize("boundaries", [[0, 9, 2, 5], [0, 3, 10**9], [-(10**9), 4], [7, 7, 7], [2**31 - 1, -(2**31)]])
def test_boundaries_that_a_device_cannot_check_only_change_angles(boundaries, monkeypatch):
    monkeypatch.setattr(direct, "check_boundaries", lambda *_: None)
    buffer = torch.arange(1.0, 14 * 8 + 1).reshape(14, 8)
    before, boundaries = buffer.clone(), torch.tensor(boundaries, dtype=torch.int32)
    Rope(8)(buffer[4:10], layout="sd", cu_seqlens=boundaries, offset=boundaries[1:] // 2, inplace=True)
    assert torch.equal(buffer[:4], before[:4])
    assert torch.equal(buffer[10:], before[10:])
    torch.testing.assert_close(buffer.norm(dim=-1), before.norm(dim=-1))


def test_phases_that_a_graph_captured_outlive_every_cache(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    rope = Rope(4, 123.0)
    with torch.inference_mode():
        rope(torch.ones(1, 4), layout="sd")
    table = weakref.ref(cuda._phases(rope._plans.forward.text, torch.device("cpu")))
    cuda._phases.cache_clear()
    launches.known.clear()
    gc.collect()
    assert not table().is_inference()
