"""Runs a case on each back end, and checks it."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import pytest
import torch

from ropekit import RMSNorm
from ropekit.backends import eager
from ropekit.backends.torch import direct
from tests import oracle
from tests.cases import bfloat16

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")


def tensor(array, device="cpu"):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def numpy(t):
    t = t.detach().cpu()
    if t.dtype != torch.bfloat16:
        return t.numpy()
    return t.float().numpy() if bfloat16 is np.float32 else t.view(torch.int16).numpy().view(bfloat16)


def arguments(case, convert):
    def converted(value):
        if isinstance(value, RMSNorm) and value.weight is not None:
            return replace(value, weight=convert(value.weight))
        if isinstance(value, tuple):
            return tuple(map(converted, value))
        return convert(value) if isinstance(value, np.ndarray) else value

    return {name: converted(value) for name, value in case.call.items()}


def as_tensors(buffer, views, dtype, device="cpu"):
    """The buffer as a tensor, and the same views of that."""
    flat = tensor(buffer, device).to(getattr(torch, dtype))
    return flat, [
        flat.as_strided(
            v.shape, [s // v.itemsize for s in v.strides], (v.ctypes.data - buffer.ctypes.data) // v.itemsize
        )
        for v in views
    ]


def run_numpy(case):
    (buffer, xs), (out_buffer, outs) = case.inputs(), case.outputs() if case.out else (None, None)
    ys = case.apply(xs, case.call, outs)
    for x, y, target in zip(xs, ys, outs or xs, strict=True):
        assert (y is target) == bool(case.inplace or outs)
        assert y is target or 0 in x.strides or y.strides == np.empty_like(x).strides
    _check(case, buffer, ys, out_buffer)


def run_torch(case, device="cpu", truncates=False, wrap=lambda apply: apply):
    flat, xs = as_tensors(*case.inputs(), case.dtype, device)
    out_flat, outs = as_tensors(*case.outputs(), case.dtype, device) if case.out else (None, None)
    apply = wrap(case.apply)
    ys = apply(xs, arguments(case, lambda array: tensor(array, device)), outs)
    for x, y, target in zip(xs, ys, outs or xs, strict=True):
        assert (y is target) == bool(case.inplace or outs)
        assert y.device == x.device
        assert y is target or y.stride() == torch.empty_like(x).stride()
    _check(case, numpy(flat), [numpy(y) for y in ys], outs and numpy(out_flat), truncates)


def _check(case, buffer, ys, out_buffer, truncates=False):
    """The results are right, and no element of either buffer has changed but those of the outputs."""
    (expected, xs), (expected_out, outs) = case.inputs(), case.outputs() if case.out else (None, None)
    case.check(xs, ys, truncates)
    for target, y in zip(outs or xs, ys, strict=True) if case.inplace or outs else ():
        target[...] = y
    assert buffer.tobytes() == expected.tobytes()
    assert not outs or out_buffer.tobytes() == expected_out.tobytes()


def forget_kernels(monkeypatch):
    """Gives the test an empty cache of kernels, and returns it."""
    slots = lru_cache(**eager.kernel_slot.cache_parameters())(eager.kernel_slot.__wrapped__)
    for module in (eager, direct):
        monkeypatch.setattr(module, "kernel_slot", slots)
    return slots


def use_kernel(monkeypatch, kernel_class):
    """Makes CPU tensors take another device's path: None is the portable formula."""
    monkeypatch.setattr(direct, "kernel_for", lambda call: kernel_class)
    forget_kernels(monkeypatch)


def position_gradient(x, positions):
    """Of the sum of plain RoPE on a `(b, s, h, d)` array. A pair `(a, b)` moves along `(-b, a)` at its frequency."""
    a, b = np.split(oracle.rotated(x, positions[:, None]), 2, -1)
    return ((a - b) * np.array(oracle.ladder(10000, a.shape[-1]), float)).sum((0, 2, 3))


def assert_near(actual, expected, atol=5e-6):
    """By default, the float32 promise for pairs no longer than 5."""
    actual, expected = (numpy(a) if isinstance(a, torch.Tensor) else np.asarray(a) for a in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(
        actual.astype(np.float64), expected.astype(np.float64), rtol=0, atol=atol, equal_nan=False
    )
