"""The Triton kernel and its launch, run by Triton's interpreter on CPU tensors."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from ropekit import Rope
from ropekit.backends import eager
from ropekit.core.call import Call
from ropekit.scaling import Yarn
from tests import oracle
from tests.cache_cases import CACHE_CASES
from tests.cases import CASES, Case
from tests.runners import assert_near, run_torch, use_kernel
from tests.test_kv_cache import FLOAT8, check_float8_against_pytorch
from tests.test_norm import NORM_CASES, check_gradients

pytest.importorskip("triton", reason="needs Triton, which has wheels for Linux only")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs the same cases in test_gpu_device.py")


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    from ropekit.backends.torch import cuda

    use_kernel(monkeypatch, cuda.Kernel)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)  # the index of the CPU
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return cuda


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_keeps_the_promise(case):
    run_torch(case, truncates=case.dtype == "bfloat16")  # the interpreter truncates where hardware rounds


@pytest.mark.parametrize("case", CACHE_CASES, ids=str)
def test_cache_writes_keep_the_promise(case):
    case.run_torch(truncates=case.case.dtype == "bfloat16")


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_is_pytorchs_cast_and_saturates(dtype):
    check_float8_against_pytorch(dtype)


@pytest.mark.parametrize("case", NORM_CASES, ids=str)
def test_gradients_reach_inputs_and_weights(case):
    check_gradients(case, roundings=1 if case.dtype == "bfloat16" else 0.5)


def test_a_device_skips_a_slot_past_the_end(monkeypatch):
    monkeypatch.setattr(eager, "check_last_slot", lambda *_: None)
    replace(CACHE_CASES[0], slots=np.array([0, 12, 2**40, 11, -1, 2**62, 3])).run_torch()


def test_one_preparation_serves_every_length_batch_and_alignment():
    for length, batch, skip in ((1, 1, 0), (2, 3, 1), (77, 1, 4)):
        x = torch.randn(batch, length, 2, 8 + skip, generator=torch.Generator().manual_seed(0))[..., skip:]
        out = Rope(8)(x, layout="bshd", positions=torch.arange(batch * length).view(batch, length))
        assert_near(out, oracle.rotated(x, np.arange(batch * length).reshape(batch, length, 1)))
    assert eager.kernel_slot.cache_info().currsize == 1


def test_arguments_are_positional_and_an_attention_factor_is_no_compile_time_constant(cuda, monkeypatch):
    launched, kernel = [], cuda.gpu.entries.rotate_kernel
    monkeypatch.setattr(
        type(kernel), "__getitem__", lambda *_: lambda *values, **named: launched.append((values, named))
    )
    monkeypatch.setattr(torch.cuda, "device", None)  # the device is the current one, so it must not be switched
    for factor in (2, 8):
        Rope(8, scaling=Yarn(factor, 64))(torch.ones(1, 8), layout="sd")
    (first, named), (second, _) = launched
    assert list(named) == ["num_warps"]
    differing = [name for name, a, b in zip(kernel.arg_names, first, second, strict=True) if type(a) is int and a != b]
    assert differing == ["magnitude_bits"]


@pytest.mark.parametrize(
    ("generation", "dtype", "head_dim", "served"),
    [(6, torch.float32, 8, False), (7, torch.float16, 8, True), (7, torch.bfloat16, 8, False),
     (8, torch.bfloat16, 8, True), (9, torch.float32, 8192, False)],
)  # fmt: skip
def test_what_triton_cannot_compile_goes_to_the_formula(cuda, monkeypatch, generation, dtype, head_dim, served):
    monkeypatch.setattr(cuda, "_generation", lambda device: generation)
    call = Call((torch.ones(1, head_dim, dtype=dtype),), None, "sd")
    assert (cuda.kernel_for(call) is cuda.Kernel) == served


@pytest.fixture
def grids(cuda, monkeypatch):
    """The grid of each launch."""
    seen, launches = [], cuda.Kernel.launches

    def noted(*arguments):
        for launch in launches(*arguments):
            seen.append(launch[1])
            yield launch

    monkeypatch.setattr(cuda.Kernel, "launches", noted)
    return seen


def test_one_token_of_q_and_k_is_one_launch_spread_over_heads(grids):
    Rope(128)(torch.ones(1, 32, 1, 128), torch.ones(1, 8, 1, 128), layout="bhsd", offset=9)
    assert len(grids) == 1
    assert grids[0][1] > 1


def test_a_program_that_takes_many_heads_crosses_from_q_to_k(cuda, grids, monkeypatch):
    monkeypatch.setattr(cuda.gpu, "_PROGRAMS", 2)
    run_torch(Case("many heads", Rope(8), heads=(7, 5)))
    assert grids == [(1, 2)]


def test_a_norm_with_its_backward_pass_and_a_cache_write_are_one_launch_each(grids):
    check_gradients(NORM_CASES[1])
    CACHE_CASES[0].run_torch()
    assert len(grids) == 3


def test_the_backward_pass_is_one_launch_of_the_same_kernel(grids):
    q, k = (torch.ones(2, heads, 4, requires_grad=True) for heads in (3, 1))
    out = Rope(4)(q, k, layout="shd", offset=2**30)
    torch.autograd.backward(out, [torch.ones_like(y) for y in out])
    assert len(grids) == 2
    torch.testing.assert_close(k.grad.numpy(), oracle.rotated(k.detach(), [[-(2**30)], [-(2**30) - 1]]).astype("f"))


@pytest.mark.parametrize("boundaries", [[0, 9, 2, 5], [0, 3, 10**9], [-(10**9), 4], [7, 7, 7], [2**31 - 1, -(2**31)]])
def test_boundaries_that_a_device_cannot_check_only_change_angles(boundaries, monkeypatch):
    monkeypatch.setattr(eager, "check_boundaries", lambda *_: None)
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
    eager.kernel_slot.cache_clear()
    gc.collect()
    assert not table().is_inference()
