import io
import re
from dataclasses import replace

import numpy as np
import pytest

from ropekit import KVCache, RMSNorm, Rope, rotate
from tests import oracle
from tests.cases import CASES
from tests.runners import arguments, assert_near, position_gradient

mx = pytest.importorskip("mlx.core", reason="needs MLX")

ROPE = Rope(8)
X = np.random.default_rng(0).uniform(-2, 2, (4, 8, 4, 8)).astype(np.float32)
IDS = np.arange(32).reshape(4, 8) * 60_000_001
NAMED = {case.name: case for case in CASES}


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Metal has no float64, which some cases use."""
    with mx.stream(mx.cpu):
        yield


def to_mlx(array):
    return mx.array(array.copy(), getattr(mx, array.dtype.name))


def check(case, ys):
    xs = case.inputs()[1]
    assert all(y.dtype == getattr(mx, case.dtype) for y in ys)
    case.check(xs, [np.array(y.astype(mx.float64)).astype(xs[0].dtype) for y in ys])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_mlx_keeps_the_promise(case):
    """With the other arguments as NumPy's arrays, and as MLX's."""
    xs = [to_mlx(x) for x in case.inputs()[1]]
    if case.inplace or case.out:
        with pytest.raises(ValueError, match="immutable"):
            case.apply(xs, case.call, case.out and xs)
    for call in (case.call, arguments(case, to_mlx)):
        check(case, replace(case, inplace=False).apply(xs, call))


# On the CPU, MLX starts a C++ compiler for each of some twenty fused kernels.
@pytest.mark.parametrize("name", ["packed offsets", pytest.param("norm with axes", marks=pytest.mark.sweep)])
def test_compiled_code_keeps_the_promise_and_computes_no_angle_again_for_each_head(name):
    case, graph = NAMED[name], io.StringIO()
    call = arguments(case, to_mlx)
    traced = {name: value for name, value in call.items() if isinstance(value, mx.array)}
    ys = mx.compile(lambda xs, traced: case.apply(xs, call | traced))([to_mlx(x) for x in case.inputs()[1]], traced)
    mx.export_to_dot(graph, *ys)
    assert re.findall(r"Sin\w*", graph.getvalue()) == ["SinDivide"]  # a kernel is named for its operations
    check(case, ys)


def test_the_gradient_is_the_rotation_turned_backward_and_reaches_float_positions():
    ids = np.float32(np.arange(8) * 100.3)
    of_x, of_ids = mx.grad(lambda x, ids: ROPE(x, layout="bshd", positions=ids).sum(), (0, 1))(*map(to_mlx, (X, ids)))
    assert_near(of_x, oracle.rotated(np.ones_like(X), -ids[:, None]))
    assert_near(of_ids, position_gradient(X, ids), 1e-5)


def test_gradients_reach_a_norms_weight_and_tables():
    def total(weight):
        return ROPE(mx.array(X[0]), layout="shd", norm=RMSNorm(weight, 0.1), cu_seqlens=mx.array([0, 8])).sum()

    back = oracle.rotated(np.ones((8, 4, 8)), -np.arange(8)[:, None])
    assert_near(mx.grad(total)(mx.ones(8)), (back * oracle.normalised(X[:1], RMSNorm(None, 0.1))).sum((0, 1, 2)))
    x = mx.array([[1.0, 2.0]])
    grads = mx.grad(lambda cos, sin: rotate(x, cos=cos, sin=sin, layout="sd").sum(), (0, 1))(x[:, :1], x[:, :1])
    assert_near(mx.stack(grads), [[[1 + 2]], [[1 - 2]]])


def test_vmap_maps_over_inputs_and_positions():
    out = mx.vmap(lambda x, ids: ROPE(x, layout="shd", positions=ids))(mx.array(X), mx.array(IDS))
    assert_near(out, oracle.rotated(X, IDS[..., None]))


def test_cos_sin_gives_mlx_tables():
    cos, sin = ROPE.cos_sin(mx.array(IDS))
    assert_near(mx.stack([cos, sin]), oracle.cos_sin(IDS[..., None], oracle.ladder(10000, 4)), 1e-6)
    assert (cos.dtype, ROPE.cos_sin(mx.array(3), dtype=mx.bfloat16)[0].dtype) == (mx.float32, mx.bfloat16)


def test_bad_input_is_refused_and_a_position_far_past_the_limit_gives_nan():
    x = mx.ones((3, 8))
    with pytest.raises(ValueError, match="cu_seqlens must end within"):
        ROPE(x, layout="sd", cu_seqlens=mx.array([0, 4]))
    with pytest.raises(ValueError, match="positions must lie within"):
        ROPE(x, layout="sd", positions=[0, 1, 2**40])
    with pytest.raises(TypeError, match="positions must be integers, float32 or float64, got bfloat16"):
        ROPE(x, layout="sd", positions=mx.ones(3, mx.bfloat16))
    with pytest.raises(TypeError, match="of one kind"):
        ROPE(x, np.ones((3, 8), np.float32), layout="sd")
    with pytest.raises(TypeError, match="dtype must be one of MLX's"):
        ROPE.cos_sin(mx.arange(3), dtype=np.float32)
    with pytest.raises(TypeError, match="immutable"):
        ROPE.rotate_and_cache(x, x, x, layout="sd", cache=KVCache(x[None], x[None], layout="shd"), slots=[0, 1, 2])
    assert mx.isnan(ROPE(x, layout="sd", offset=mx.array(np.array(2**48)))).all()
