import re
from dataclasses import replace

import numpy as np
import pytest

from ropekit import KVCache, RMSNorm, Rope, rotate
from tests import oracle
from tests.cases import CASES
from tests.runners import assert_near, position_gradient
from tests.sweeps import sampled

jax = pytest.importorskip("jax", reason="needs JAX")
jnp = jax.numpy
P = jax.sharding.PartitionSpec

ROPE = Rope(8)
X = np.random.default_rng(0).uniform(-2, 2, (4, 8, 4, 8)).astype(np.float32)
IDS = np.arange(32).reshape(4, 8) * 60_000_001


@pytest.mark.parametrize("case", sampled(CASES, 5, key=str), ids=str)
def test_jax_keeps_the_promise(case):
    """In the default 32-bit mode unless the case is float64. Integer arguments are traced where they fit."""
    xs = case.inputs()[1]
    with jax.enable_x64(case.dtype == "float64"), jax.numpy_rank_promotion("raise"):
        numbers = {name: np.asarray(a) for name, a in case.call.items() if name not in ("axis", "norm")}
        traced = {
            name: case.call[name] for name, a in numbers.items() if a.dtype.kind in "iu" and (a == a.astype("i4")).all()
        }
        if case.inplace or case.out:
            with pytest.raises(ValueError, match="immutable"):
                jax.eval_shape(lambda xs: case.apply(xs, case.call, case.out and xs), xs)
        compiled = jax.jit(lambda xs, traced: replace(case, inplace=False).apply(xs, case.call | traced))
        case.check(xs, [np.asarray(y) for y in compiled(xs, traced)])


@pytest.mark.parametrize("dtype", [">i8", ">i4", ">f8", ">u2"])
def test_big_endian_positions_are_read_by_their_values(dtype):
    ids = np.arange(8, dtype=dtype)
    out = ROPE(jnp.asarray(X), layout="bshd", positions=ids, offset=np.array(300, ">i4"))
    assert_near(out, oracle.rotated(X, np.arange(300, 308)[:, None]))


def test_gradients_reach_a_norms_weight():
    norm = RMSNorm(np.linspace(-1, 1, 8, dtype=np.float32), 0.1)
    grad = jax.grad(lambda w: ROPE(jnp.asarray(X[0]), layout="shd", norm=replace(norm, weight=w)).sum())(norm.weight)
    back = oracle.rotated(np.ones((8, 4, 8)), -np.arange(8)[:, None])
    assert_near(grad, (back * oracle.normalised(X[:1], replace(norm, weight=None))).sum((0, 1, 2)))


def test_a_rope_may_be_a_static_argument_with_traced_fractions():
    fn = jax.jit(lambda rope, x, ids: rope(x, layout="bshd", positions=ids, offset=2**30), static_argnums=0)
    ids = np.float32(np.arange(8) * 0.3)
    for rope in (ROPE, Rope(8, 500.0, pairing="adjacent")):
        truth = oracle.rotated(X, ids[:, None].astype(float) + 2**30, rope.base, rope.pairing)
        assert_near(fn(rope, X, ids), truth)


def test_the_gradient_is_the_rotation_turned_backward_and_reaches_float_positions():
    of_x, of_ids = jax.grad(lambda x, ids: ROPE(x, layout="bshd", positions=ids).sum(), (0, 1))(X, jnp.arange(8.0))
    assert_near(of_x, oracle.rotated(np.ones_like(X), -np.arange(8)[:, None]))
    assert_near(of_ids, position_gradient(X, np.arange(8)), 1e-5)


def test_gradients_reach_tables():
    x = jnp.array([[1.0, 2.0]])
    grads = jax.grad(lambda cos, sin: rotate(x, cos=cos, sin=sin, layout="sd").sum(), (0, 1))(x[:, :1], x[:, :1])
    assert_near(grads, [[[1 + 2]], [[1 - 2]]])


def test_vmap_maps_over_inputs_and_positions():
    out = jax.vmap(lambda x, ids: ROPE(x, layout="shd", positions=ids))(X, IDS)
    assert_near(out, oracle.rotated(X, IDS[..., None]))


def test_scan_carries_the_offset():
    def step(offset, x):
        return offset + 8, ROPE(x, layout="shd", offset=offset)

    assert_near(jax.lax.scan(step, 2**30, X)[1], oracle.rotated(X, 2**30 + np.arange(32).reshape(4, 8, 1)))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x"), P(None, None, "x")], ids=["batch", "sequence", "heads"])
@pytest.mark.parametrize(
    "call", [{}, {"positions": IDS}, {"cu_seqlens": np.array([0, 3, 7])}], ids=["plain", "ids", "packed"]
)
def test_sharded_arrays_stay_sharded_without_communication(kind, spec, call):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    x = jax.device_put(X, jax.sharding.NamedSharding(mesh, spec))
    compiled = jax.jit(lambda x: ROPE(x, layout="bshd", **call)).lower(x).compile()
    out = compiled(x)
    assert out.sharding.is_equivalent_to(x.sharding, 4)
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())
    ids = np.array([0, 1, 2, 0, 1, 2, 3, 0]) if "cu_seqlens" in call else call.get("positions", np.arange(8))
    assert_near(out, oracle.rotated(X, ids[..., None]))


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
def test_xla_computes_angles_once_for_each_token_not_for_each_head(pairing):
    q, k = jnp.ones((1, 32, 512, 128)), jnp.ones((1, 8, 512, 128))
    fn = jax.jit(lambda q, k, n: Rope(128, pairing=pairing)(q, k, layout="bhsd", offset=n))
    computations = fn.lower(q, k, 3).compile().as_text().split("\n\n")
    with_sines = [text for text in computations if "sine(" in text]
    assert with_sines
    assert not any(re.search(r"\[1,(32|8),512", text) for text in with_sines)


def test_cos_sin_gives_jax_tables():
    cos, sin = jax.jit(lambda ids: ROPE.cos_sin(ids))(IDS)
    assert (isinstance(cos, jax.Array), cos.dtype) == (True, jnp.float32)
    assert_near((cos, sin), oracle.cos_sin(IDS[..., None], oracle.ladder(10000, 4)), 1e-6)


def test_bad_input_is_refused():
    x = jnp.ones((3, 8))
    with pytest.raises(ValueError, match="cu_seqlens must end within"):
        ROPE(x, layout="sd", cu_seqlens=jnp.array([0, 4]))
    with pytest.raises(ValueError, match="offset must lie within"):
        ROPE(x, layout="sd", offset=2**31)
    with pytest.raises(ValueError, match="positions must lie within"):
        ROPE(x, layout="sd", positions=np.array([0, 1, 2**53]))
    with pytest.raises(TypeError, match="positions must be integers, float32 or float64"):
        ROPE(x, layout="sd", positions=jnp.ones(3, jnp.bfloat16))
    with pytest.raises(TypeError, match="of one kind"):
        ROPE(x, np.ones((3, 8), np.float32), layout="sd")
    with pytest.raises(ValueError, match="by must lie within"):
        ROPE.shift(x, np.int64(2**40), layout="sd")
    with pytest.raises(TypeError, match="immutable"):
        ROPE.rotate_and_cache(
            x, x, x, layout="sd", cache=KVCache(x[:, None], x[:, None], layout="shd"), slots=[0, 1, 2]
        )
