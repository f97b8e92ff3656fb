"""`norm=`: gradients, peers and bad input. Its forward results are among the shared cases."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from ropekit import RMSNorm, Rope, rotate
from tests import oracle
from tests.cases import CASES
from tests.runners import arguments, assert_near, tensor, use_kernel

NORM_CASES = [case for case in CASES if "norm" in case.call]


def check_gradients(case, device="cpu", roundings=0.5):
    """Against autograd through PyTorch's own `rms_norm`, in float64, with the oracle's rotation."""
    case, dtype = replace(case, inplace=False, out=None), getattr(torch, case.dtype)
    arrays = case.inputs()[1]
    xs = [tensor(x.copy(), device).to(dtype).requires_grad_() for x in arrays]
    call = arguments(case, lambda array: tensor(array.copy(), device))
    weights = [norm.weight.requires_grad_() for norm in call["norm"] if norm and norm.weight is not None]
    grads = [x.detach().flip(-1) for x in xs]
    ours = torch.autograd.grad(case.apply(xs, call), xs + weights, grads)

    cos, sin, _, real = case._tables()
    rope, truths, of_weights = case.rope, [], []
    for x, grad, norm in zip(arrays, grads, case.call["norm"], strict=True):
        x, grad = torch.tensor(case.bshd(x).astype("f8"), requires_grad=True), case.bshd(grad.double().cpu().numpy())
        back = oracle.turn(grad, cos, -sin, rope.pairing, rope.rotary_start, rope.axes and rope.axes.pairs)[0]
        y = x * 1
        if norm:
            y = torch.nn.functional.rms_norm(x, x.shape[2 if norm.across_heads else 3 :], eps=norm.eps)
        if norm and norm.weight is not None:
            of_weights.append(torch.tensor(norm.weight.astype("f8"), requires_grad=True))
            y = y * (of_weights[-1] + norm.add_one).reshape(x.shape[2:] if norm.across_heads else norm.weight.shape)
        y.backward(torch.tensor(np.where(real, back, grad)))
        truths.append(x.grad.numpy())
    truths += [weight.grad.numpy() for weight in of_weights]
    for i, (got, truth) in enumerate(zip(ours, truths, strict=True)):
        noise = (1e-5 if case.dtype == "float64" else 1) * 2e-6 * np.abs(truth).max(initial=1)
        noise += (
            1e-6 * np.abs(truth).max(initial=1) * (case.dtype == "float64" and "positions" in case.call)
        )  # far ones
        bound = noise + roundings * torch.finfo(got.dtype).eps * np.abs(truth)
        got = got.double().cpu().numpy()
        assert (np.abs((case.bshd(got) if i < len(xs) else got) - truth) <= bound).all(), f"gradient {i}"


def weight_gradient():
    x = torch.randn(3, 50, 2, 8, generator=torch.Generator().manual_seed(0))
    weight = torch.ones(8, requires_grad=True)
    return torch.autograd.grad(Rope(8)(x, layout="bshd", norm=RMSNorm(weight, 1e-6)), weight, x)[0]


@pytest.mark.parametrize("case", NORM_CASES, ids=str)
@pytest.mark.parametrize("portable", [False, True])
def test_gradients_reach_inputs_and_weights(case, portable, monkeypatch):
    if portable:
        use_kernel(monkeypatch, None)
    check_gradients(case)


def test_a_weights_gradient_sums_many_rows_and_tokens():
    case = next(case for case in NORM_CASES if case.name == "norm of three arrays")
    check_gradients(replace(case, batch=3, length=1500, heads=(2, 1, 1)))


@pytest.mark.parametrize(
    ("shape", "options"), [((8,), {}), ((2, 8), {"add_one": True}), ((16,), {"across_heads": True})]
)
def test_second_forward_mode_and_batched_gradients_match_finite_differences(shape, options):
    torch.manual_seed(0)
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((3, 2, 8), (3, 1, 8), shape)]

    def fn(q, k, weight):
        return Rope(8, rotary_dim=4)(q, k, layout="shd", offset=9, norm=(RMSNorm(weight, 0.1, **options), None))

    assert gradcheck(fn, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(fn, inputs, fast_mode=True)


def test_gradients_reach_tables_beside_a_norm():
    torch.manual_seed(0)
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((3, 8), (8,), (3, 4), (3, 4))]
    assert gradcheck(lambda x, w, cos, sin: rotate(x, cos=cos, sin=sin, layout="sd", norm=RMSNorm(w, 0.1)), inputs)


def test_an_unused_result_and_a_frozen_input_leave_the_other_gradients_right():
    torch.manual_seed(0)
    q, k, weight = torch.randn(3, 8), torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    Rope(8)(q, k, layout="sd", norm=(RMSNorm(weight, 0.1),) * 2)[0].sum().backward()
    back = torch.tensor(oracle.rotated(np.ones((3, 8)), [0, -1, -2]))
    assert_near(weight.grad, (back * torch.nn.functional.rms_norm(q, [8], eps=0.1)).sum(0))
    assert k.grad is None


def test_the_backward_pass_saves_only_the_input_and_the_weight():
    x, weight, saved = torch.ones(3, 8, requires_grad=True), torch.ones(8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        Rope(8)(x, layout="sd", norm=RMSNorm(weight, 1e-6))
    assert saved == [x.data_ptr(), weight.data_ptr()]


@pytest.mark.parametrize(
    ("family", "options"), [("qwen3", {}), ("gemma3", {"add_one": True}), ("olmo2", {"across_heads": True})]
)
def test_the_norms_of_transformers_are_reproduced(family, options):
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}", reason="needs transformers")
    torch.manual_seed(0)
    x = torch.randn(5, 2, 8)
    module = getattr(modeling, f"{family.capitalize()}RMSNorm")(16 if family == "olmo2" else 8, eps=0.01)
    torch.nn.init.uniform_(module.weight, -1, 1)
    theirs = module(x.flatten(1) if family == "olmo2" else x).view_as(x).detach()
    ours = Rope(8)(x, layout="shd", norm=RMSNorm(module.weight, 0.01, **options))
    assert_near(ours, oracle.rotated(theirs, np.arange(5)[:, None]))


def test_a_nan_weight_stays_a_nan_in_bfloat16():
    weight = torch.ones(7)
    weight.view(torch.int32)[-1] = 0x7FFFFFFF  # which a careless rounding carries into zero
    out = Rope(7, rotary_dim=0)(torch.ones(1, 7, dtype=torch.bfloat16), layout="sd", norm=RMSNorm(weight, 0.0))
    assert out.isnan().tolist() == [[False] * 6 + [True]]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda w: RMSNorm(w(8), 1e-6), ValueError, "an entry for each of the 2 arrays"),
        (lambda w: (torch.nn.RMSNorm(8), None), TypeError, "torch.nn.*pass ropekit.RMSNorm"),
        (lambda w: (torch.nn.LayerNorm(8), None), TypeError, "such as LayerNorm, yourself before the call"),
        (lambda w: (RMSNorm(w(4), 1e-6), None), ValueError, r"shape \(8,\) or \(2, 8\), got \(4,\)"),
        (lambda w: (RMSNorm(w(16), 1e-6), None), ValueError, "needs across_heads=True"),
        (lambda w: (None, RMSNorm(w(2, 8), 1e-6)), ValueError, r"\(8,\) or \(1, 8\)"),
        (lambda w: (RMSNorm(w(8), 1e-6, across_heads=True), None), ValueError, r"shape \(16,\) for 2 heads"),
        (lambda w: (RMSNorm(w(8) > 0, 1e-6), None), TypeError, "weight must be float64"),
        (lambda w: (RMSNorm([1.0] * 8, 1e-6), None), TypeError, "weight must be an array"),
        (lambda w: (RMSNorm(None, None), None), TypeError, "eps must be a number"),
        (lambda w: (RMSNorm(None, -1), None), ValueError, "eps must be finite and not negative"),
        (lambda w: (RMSNorm(None, float("nan")), None), ValueError, "eps must be finite"),
        (lambda w: (RMSNorm(None, 1e-6, add_one="no"), None), TypeError, "True or False"),
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, tensor])
def test_a_wrong_norm_is_refused(convert, make, error, message):
    def ones(*shape):
        return convert(np.ones(shape, np.float32))

    q, k = ones(3, 2, 8), ones(3, 1, 8)
    with pytest.raises(error, match=message):
        Rope(8)(q, k, layout="shd", norm=make(ones), inplace=True)
    assert (q == 1).all()


def test_a_weight_for_each_head_is_checked_against_every_calls_heads():
    for norm in (RMSNorm(torch.ones(2, 8), 1e-6), RMSNorm(torch.ones(16), 1e-6, across_heads=True)):
        Rope(8)(torch.ones(3, 2, 8), layout="shd", norm=norm)
        with pytest.raises(ValueError, match="weight must have the shape"):
            Rope(8)(torch.ones(3, 4, 8), layout="shd", norm=norm)


def test_a_norm_is_refused_with_inverse_or_with_a_weight_that_would_be_overwritten():
    x = torch.ones(3, 8)
    with pytest.raises(ValueError, match="cannot be undone"):
        Rope(8)(x, layout="sd", norm=RMSNorm(None, 1e-6), inverse=True)
    with pytest.raises(ValueError, match="share memory"):
        Rope(8)(x, layout="sd", norm=RMSNorm(x[0], 1e-6), inplace=True)
