"""The portable formula where it serves a GPU, with CPU and meta tensors in the place of the GPU's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ropekit import KVCache, RMSNorm, Rope
from ropekit.axes import Sections
from ropekit.backends import eager
from ropekit.backends.torch import direct, internals, tensors
from tests.kernels.gpu_cases import BAD_VALUES, LAST_GOOD_VALUES, call_with
from tests.runners import use_kernel

ROPE = Rope(8, axes=Sections((2, 2)))


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """The host reads no tensor's values."""
    monkeypatch.setattr(tensors, "is_gpu", lambda device: True)
    for module in (eager, tensors):
        monkeypatch.setattr(module, "check_values", lambda *_: None)
    use_kernel(monkeypatch, None)


@pytest.mark.parametrize(("words", "call"), [bad for bad in BAD_VALUES if "positions" not in bad[0]])
def test_a_bad_value_fails_the_kernels_assertion(words, call):
    with pytest.raises(RuntimeError, match=f"ropekit: .*{words}"):
        call_with("cpu", **call)


@pytest.mark.parametrize("call", LAST_GOOD_VALUES)
def test_the_last_good_values_are_written(call):
    assert call_with("cpu", **call).float().count_nonzero() >= 16


def test_a_cache_that_no_kernel_can_write_has_its_slots_asserted(monkeypatch):
    monkeypatch.setattr(direct, "kernel_for", lambda call: eager.cpu_kernel())
    x, cache = torch.ones(1, 2, 8), KVCache(*torch.zeros(2, 4, 8, 2).mT, layout="shd")
    with pytest.raises(RuntimeError, match="ropekit: slots must"):
        ROPE.rotate_and_cache(x, x, x, layout="shd", cache=cache, slots=torch.tensor([4]))


def test_cu_seqlens_are_asserted_under_torch_func():
    def call(cu_seqlens):
        return ROPE(torch.ones(3, 8), layout="sd", cu_seqlens=cu_seqlens)

    with pytest.raises(RuntimeError, match="ropekit: cu_seqlens must"):
        torch.vmap(call)(torch.tensor([[0, 3], [0, 4]]))


class HostTraffic(TorchDispatchMode):
    """Notes the operations that make a tensor of Python's data, or that take one from another device."""

    def __init__(self, device):
        super().__init__()
        self.device, self.seen = device, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        devices = {t.device.type for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        if operation is torch.ops.aten.lift_fresh.default or devices - {self.device}:
            self.seen.append(operation)
        return operation(*args, **kwargs or {})  # on the meta device, this refuses to read a value


CALLS = {
    "shift by an int": lambda x, ids: ROPE.shift(x, -7, layout="shd"),
    "shift by a float": lambda x, ids: ROPE.shift(x, 0.5, layout="shd", axis=1),
    "offset": lambda x, ids: ROPE(x, layout="shd", offset=2**30, norm=RMSNorm(x[0, 0], 1e-6)),
    "coords": lambda x, ids: ROPE(x, layout="shd", coords=torch.stack([ids, ids], -1).float()),
    "packed": lambda x, ids: ROPE(x, layout="shd", cu_seqlens=ids, offset=ids[1:]),
    "cos_sin": lambda x, ids: ROPE.cos_sin(ids),
    "cache": lambda x, ids: ROPE.rotate_and_cache(
        x.clone(), x, x, layout="shd", positions=ids, cache=KVCache(x.clone(), x.clone(), layout="shd"), slots=ids
    ),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", CALLS)
def test_a_second_call_copies_nothing_from_the_host(name, device, monkeypatch):
    monkeypatch.setattr(internals, "_len_torch_dispatch_stack", lambda: 0)  # so that the call stays eager
    monkeypatch.setattr(direct, "_run_with_checks", tensors.run_formula)  # which the meta device would skip
    x, ids = torch.ones(3, 2, 8, device=device), torch.arange(3, device=device)
    CALLS[name](x, ids)
    with HostTraffic(device) as traffic:
        CALLS[name](x, ids)
        assert not traffic.seen
        ROPE(x, layout="shd", positions=[0, 1, 2])
        assert traffic.seen
