"""Runs a case on each back end, and checks it."""

import numpy as np
import pytest
import torch

from ropekit.backends import launches
from ropekit.backends.torch import direct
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
    return {name: convert(a) if isinstance(a, np.ndarray) else a for name, a in case.call.items()}


def run_numpy(case):
    buffer, xs = case.inputs()
    ys = case.apply(xs, case.call)
    for x, y in zip(xs, ys, strict=True):
        assert (y is x) == case.inplace
        assert case.inplace or 0 in x.strides or y.strides == np.empty_like(x).strides
    _check(case, buffer, ys)


def run_torch(case, device="cpu", truncates=False, wrap=lambda apply: apply):
    buffer, views = case.inputs()
    flat = tensor(buffer, device).to(getattr(torch, case.dtype))
    xs = [
        flat.as_strided(
            v.shape, [s // v.itemsize for s in v.strides], (v.ctypes.data - buffer.ctypes.data) // v.itemsize
        )
        for v in views
    ]
    ys = wrap(case.apply)(xs, arguments(case, lambda array: tensor(array, device)))
    for x, y in zip(xs, ys, strict=True):
        assert (y is x) == case.inplace
        assert y.device == x.device
        assert case.inplace or y.stride() == torch.empty_like(x).stride()
    _check(case, numpy(flat), [numpy(y) for y in ys], truncates)


def _check(case, buffer, ys, truncates=False):
    """The results are right, and no element of the buffer has changed but the outputs of a call in place."""
    expected, xs = case.inputs()
    case.check(xs, ys, truncates)
    if case.inplace:
        for x, y in zip(xs, ys, strict=True):
            x[...] = y
    assert buffer.tobytes() == expected.tobytes()


def use_kernel(monkeypatch, kernel):
    """Makes CPU tensors take another device's path: None is the portable formula."""
    monkeypatch.setattr(direct, "_kernel", lambda device: kernel)
    monkeypatch.setattr(launches, "known", {})


def assert_near(actual, expected, atol=5e-6):
    """By default, the float32 promise for pairs no longer than 5."""
    actual, expected = (numpy(a) if isinstance(a, torch.Tensor) else np.asarray(a) for a in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(
        actual.astype(np.float64), expected.astype(np.float64), rtol=0, atol=atol, equal_nan=False
    )
