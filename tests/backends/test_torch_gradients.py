import math
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

from ropekit import RMSNorm, Rope, rotate
from ropekit.axes import Sections
from ropekit.scaling import Yarn
from tests import oracle
from tests.runners import assert_near, use_kernel

ROPE = Rope(8, rotary_dim=4, rotary_start=2, scaling=Yarn(4, 16), axes=Sections((1, 1)))


def randn(*shape, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, dtype=torch.float64, generator=generator).requires_grad_(grad)


@pytest.mark.parametrize(
    "call",
    [
        {"offset": 2**30},
        {"positions": torch.tensor([[0.5, -3, 9], [1, 2, 3]])},
        {"coords": torch.arange(6).reshape(3, 2), "inverse": True},
        {"cu_seqlens": torch.tensor([0, 1, 2]), "offset": torch.tensor([3, 4])},
    ],
    ids=lambda call: next(iter(call)),
)
@pytest.mark.parametrize("portable", [False, True])
def test_first_and_second_gradients_match_finite_differences(call, portable, monkeypatch):
    if portable:
        use_kernel(monkeypatch, None)
    inputs = randn(2, 2, 3, 8), randn(2, 1, 3, 8)

    def fn(q, k):
        return ROPE(q, k, layout="bhsd", **call)

    assert gradcheck(fn, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(fn, inputs, fast_mode=True)


def test_a_shift_has_gradients():
    assert gradcheck(lambda k: ROPE.shift(k, -7, layout="sd"), randn(3, 8))


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize("shape", [(3, 2), (1, 3, 2), (2, 3, 2), (1, 3, 2, 2), (2, 3, 1, 2)])
@pytest.mark.parametrize("piece", [10**6, 40], ids=["whole", "in pieces"])
def test_gradients_reach_tables(pairing, shape, piece, monkeypatch):
    monkeypatch.setattr("ropekit.backends.torch.autograd._PIECE", piece)
    inputs = (
        randn(2, 2, 3, 6),
        randn(2, 2, 3, 6, grad=False),
        randn(*shape),
        randn(*shape).detach().cos().requires_grad_(),
    )

    def fn(q, k, cos, sin):
        return rotate(q, k, cos=cos, sin=sin, layout="bhsd", pairing=pairing, rotary_start=1)

    assert gradcheck(fn, inputs, check_forward_ad=True)
    assert gradgradcheck(fn, inputs, fast_mode=True)


def test_one_table_alone_can_be_learned_in_another_dtype():
    x, cos = torch.ones(3, 4, dtype=torch.bfloat16), torch.ones(3, 2, requires_grad=True)
    rotate(x, cos=cos, sin=torch.zeros(3, 2), layout="sd").sum().backward()
    assert torch.equal(cos.grad, torch.full((3, 2), 2.0))


@pytest.mark.parametrize(
    "grad",
    [
        torch.ones(()).expand(3, 2, 4),
        torch.arange(4.0).expand(3, 2, 4),
        torch.arange(6.0).reshape(3, 2, 1).expand(3, 2, 4) / 2,
        torch.arange(24.0).reshape(4, 2, 3).permute(2, 1, 0) / 8,
        torch.arange(24.0).reshape(2, 3, 4).transpose(0, 1) / 8,
        (torch.arange(24.0).reshape(3, 2, 4) / 8)._neg_view(),
    ],
    ids=["scalar", "rows", "features", "features first", "transposed", "negated"],
)
def test_gradients_may_arrive_with_any_strides(grad):
    x = torch.ones(3, 2, 4, requires_grad=True)
    Rope(4)(x, layout="shd", offset=1).backward(grad)
    assert_near(x.grad, oracle.rotated(grad.resolve_neg(), [[-1], [-2], [-3]]))


def test_only_positions_are_saved():
    q, k, positions, saved = randn(3, 8), randn(3, 8, grad=False), randn(3, grad=False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        out = ROPE(q, k, layout="sd", positions=positions)
    assert saved == [(3,)]
    assert not out[1].requires_grad


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x, p: ROPE(x, layout="sd", positions=p, offset=2**20), (3,)),
        (lambda x, p: ROPE(x, layout="sd", coords=p, norm=RMSNorm(None, 0.1)), (3, 2)),
        (lambda x, p: ROPE.shift(x, p, layout="sd", axis=1), (3,)),
        (lambda x, p: ROPE.shift(x, p, layout="sd"), ()),
        (lambda x, p: ROPE.convert(x, replace(ROPE, base=3.0), layout="sd", positions=p), (3,)),
        (lambda x, p: x[:, :2] * sum(ROPE.cos_sin(p, dtype=x.dtype)), (3,)),
    ],
    ids=["positions", "coords", "by", "one by", "convert", "cos_sin"],
)
def test_gradients_reach_positions_in_every_argument(fn, shape):
    places = (randn(3, 2, grad=False).flatten()[: math.prod(shape)].reshape(shape) * 100).requires_grad_()
    assert gradcheck(fn, (randn(3, 8), places), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(fn, (randn(3, 8), places), fast_mode=True)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.compile(fullgraph=True, backend="aot_eager")], ids=["eager", "compiled"]
)
def test_the_gradient_of_whole_float32_positions_is_the_derivative_of_the_rotation(wrap):
    rope = Rope(2)
    x, positions = torch.tensor([[1.0, 0.0]] * 3), torch.tensor([0.0, 5.0, 2.0**20], requires_grad=True)
    wrap(lambda p: rope(x, layout="sd", positions=p))(positions)[:, 1].sum().backward()  # the sines
    assert_near(positions.grad, oracle.rotated(x, [0, 5, 2**20])[:, 0], 1e-6)
    with pytest.raises(ValueError, match="need gradients"):
        Rope(2)(x, layout="sd", positions=positions, inplace=True)


def test_a_program_exported_with_fixed_positions_refuses_to_give_them_no_gradient():
    class Layer(torch.nn.Module):
        def forward(self, x, positions):
            return ROPE(x, layout="sd", positions=positions)

    program = torch.export.export(Layer(), (randn(3, 8, grad=False), randn(3, grad=False))).module()
    with pytest.raises(ValueError, match="export it with positions that require a gradient"):
        program(randn(3, 8), randn(3))


def test_a_norm_checks_the_input_that_it_saved():
    def gradient(change):
        x = (randn(3, 8, grad=False).bfloat16().float()).requires_grad_()
        saved = x * 1
        out = Rope(8)(saved, layout="sd", norm=RMSNorm(None, 0.1))
        saved.data = change(saved.data)
        return torch.autograd.grad(out, x, torch.ones(3, 8))[0]

    expected = gradient(lambda t: t)
    for change in (torch.Tensor.bfloat16, torch.Tensor.double, lambda t: t.T.contiguous().T):
        assert torch.equal(gradient(change), expected)
    with pytest.raises(ValueError, match="its data was replaced"):
        gradient(lambda t: t[:1].clone())


def test_a_call_and_positions_from_inference_mode_do_not_spoil_training():
    rope, x = Rope(4, 321.0), torch.ones(1, 4, requires_grad=True)
    with torch.inference_mode():
        positions = torch.tensor([1])
        rope(x, layout="sd", positions=positions)
    rope(x, layout="sd", positions=positions).sum().backward()
    assert_near(x.grad, oracle.rotated(x.detach(), -1, 321.0))


def test_writing_in_place_is_seen_by_operations_that_saved_the_tensor():
    x, weight = torch.ones(2, 4), torch.ones(4, requires_grad=True)
    loss = (x * weight).sum()
    Rope(4)(x, layout="sd", inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_result_may_be_changed_in_place():
    x = torch.ones(1, 4, requires_grad=True)
    Rope(4)(x, layout="sd", offset=1).mul_(2).sum().backward()
    assert_near(x.grad, 2 * oracle.rotated(x.detach(), -1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradient(reentrant):
    x = randn(3, 4)
    checkpoint(
        lambda x: Rope(4)(x, layout="sd", positions=torch.arange(3)), x, use_reentrant=reentrant
    ).sum().backward()
    assert_near(x.grad, oracle.rotated(torch.ones(3, 4), [0, -1, -2]), 1e-12)


def test_vmap_maps_over_inputs_and_over_positions():
    x, positions = randn(5, 3, 4, grad=False), torch.arange(15).reshape(5, 3) * 10**8

    def fn(x, positions):
        return Rope(4)(x, layout="sd", positions=positions)

    assert_near(torch.vmap(fn)(x, positions), oracle.rotated(x, positions))
    assert_near(torch.vmap(fn, (0, None))(x, positions[1]), oracle.rotated(x, positions[1]))
    assert_near(torch.vmap(fn, (None, 0))(x[0], positions), oracle.rotated(x[:1].expand(5, 3, 4), positions))


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.compile(fullgraph=True, backend="aot_eager")], ids=["eager", "compiled"]
)
def test_func_grad_and_jvp_are_the_rotations(wrap):
    rope, x, tangent = Rope(4), randn(3, 4, grad=False), torch.ones(3, 4, dtype=torch.float64)

    def fn(x):
        return rope(x, layout="sd", offset=5)

    assert_near(
        wrap(lambda x: torch.func.grad(lambda x: fn(x).sum())(x))(x), oracle.rotated(tangent, [-5, -6, -7]), 1e-12
    )
    assert_near(wrap(lambda x: torch.func.jvp(fn, (x,), (tangent,))[1])(x), oracle.rotated(tangent, [5, 6, 7]), 1e-12)


def test_dual_tensors_carry_their_tangent():
    x = randn(1, 4, grad=False)
    with forward_ad.dual_level():
        out = forward_ad.unpack_dual(Rope(4)(forward_ad.make_dual(x, 2 * x), layout="sd", offset=3))
    assert_near(out.tangent, oracle.rotated(2 * x, 3), 1e-11)


def test_a_lazy_zero_gradient_is_served():
    x = randn(3, 4)
    (grad,) = torch.autograd.grad(Rope(4)(x, layout="sd").abs().sum() + x.pow(3).sum(), x, create_graph=True)
    grad.sum().backward()
    assert_near(x.grad, 6 * x, 1e-12)


def test_a_lazy_zero_gradient_is_served_by_a_norm_and_by_tables():
    inputs = x, weight, cos = randn(3, 4), randn(4), randn(3, 2)
    for call in ({"norm": RMSNorm(weight, 0.1), "cos": cos.detach()}, {"cos": cos}):
        out = rotate(x, sin=cos.detach(), layout="sd", **call)
        grads = torch.autograd.grad(
            out, inputs, torch.ops.aten._efficientzerotensor([3, 4], dtype=x.dtype), allow_unused=True
        )
        assert [bool(grad.any()) for grad in grads if grad is not None] == [False, False]


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize(("layout", "shape"), [("sd", (3, 4)), ("bshd", (1, 3, 2, 4)), ("bhsd", (2, 2, 3, 6))])
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorised_jacobian_reaches_tables(pairing, layout, shape, strategy):
    inputs = randn(*shape), randn(3, 2), randn(1, 3, 2)[0]

    def fn(x, cos, sin):
        return rotate(x, cos=cos, sin=sin, layout=layout, pairing=pairing)

    torch.testing.assert_close(jacobian(fn, inputs, vectorize=True, strategy=strategy), jacobian(fn, inputs))


def test_transforms_check_the_boundaries_of_packed_sequences():
    x, good, bad = torch.ones(2, 3, 4), torch.tensor([0, 3]), torch.tensor([2, 3])

    def fn(x, boundaries):
        return Rope(4)(x, layout="sd", cu_seqlens=boundaries)

    assert_near(torch.vmap(fn)(x, torch.stack((good, good))), oracle.rotated(x, range(3)))
    for run in (
        lambda: torch.vmap(fn, (0, None))(x, bad),
        lambda: torch.vmap(fn, (0, 1))(x, torch.stack((good, bad), 1)),
        lambda: torch.func.grad(lambda x, boundaries: fn(x, boundaries).sum())(x[0], bad),
        lambda: torch.func.jvp(lambda x: fn(x, bad), (x[0],), (x[0],)),
    ):
        with pytest.raises(ValueError, match="must start at 0"):
            run()
