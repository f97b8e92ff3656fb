"""The way to a kernel: one preparation serves every size, and the gate stands in for the full checks."""

import itertools
import random

import numpy as np
import pytest
import torch

from ropekit import KVCache, RMSNorm, Rope, rotate
from ropekit.backends import eager
from tests import oracle
from tests.runners import assert_near, forget_kernels, tensor

ROPE = Rope(8)
pytestmark = pytest.mark.parametrize("convert", [np.asarray, tensor])


@pytest.fixture
def full_checks(monkeypatch):
    """The calls that have gone through the checks in Python, as every first call of its form does."""
    forget_kernels(monkeypatch)
    seen, run = [], eager.run_with_checks
    monkeypatch.setattr(eager, "run_with_checks", lambda memory, call: seen.append(call) or run(memory, call))
    return seen


@pytest.mark.parametrize("kind", ["offset", "positions", "packed", "tables", "in place", "out", "norm", "cache"])
def test_one_preparation_serves_every_length_batch_and_count_of_heads(convert, kind, full_checks):
    rng = np.random.default_rng(0)
    for (length, heads), batch in itertools.product(((1, 1), (2, 3), (777, 2)), (1, 3)):
        buffer = rng.uniform(-1, 1, (batch, length, 3 * heads, 8)).astype(np.float32)
        ids = np.arange(length) + 5
        truth = oracle.rotated(buffer, ids[:, None])
        q, k, v = (convert(buffer)[:, :, i * heads : (i + 1) * heads] for i in range(3))
        if kind == "tables":
            cos, sin = (convert(t.astype("f2")) for t in oracle.cos_sin(ids[:, None], oracle.ladder(10000, 4)))
            results = rotate(q, k, cos=cos, sin=sin, layout="bshd")
        elif kind == "cache":
            cache = KVCache(*convert(np.zeros((2, batch, length, heads, 8), np.float32)), layout="pshd")
            slots = convert(np.arange(batch * length).reshape(batch, length))
            results = ROPE.rotate_and_cache(q, k, v, layout="bshd", offset=5, cache=cache, slots=slots), cache.keys
        else:
            cuts = np.array([0, length // 2, length][-1 - min(length, 2) :]) * (np.arange(1 + min(length, 2)) > 0)
            options = {
                "positions": {"positions": convert(np.tile(ids, (batch, 1))), "offset": 0},
                "packed": {"cu_seqlens": convert(cuts), "offset": convert(cuts[:-1] + 5)},
                "in place": {"inplace": True},
                "out": {"out": (q, v)},
                "norm": {"norm": (RMSNorm(convert(np.full(8, 1e4, "f4")), 1e8), None)},  # which changes nothing
            }
            results = ROPE(q, k, layout="bshd", **{"offset": 5, **options.get(kind, {})})
        for i, y in enumerate(results):
            assert_near(y, truth[:, :, i * heads : (i + 1) * heads], 1e-3 if kind == "tables" else 5e-6)
    assert len(full_checks) == 1


def test_a_kernel_in_use_stays_while_more_forms_pass_than_the_cache_holds(convert, full_checks):
    x = convert(np.ones((1, 8), np.float32))
    for eps in range(eager.kernel_slot.cache_parameters()["maxsize"] + 10):
        ROPE(x, layout="sd")
        ROPE(x, layout="sd", norm=RMSNorm(None, eps))
    assert sum(call.norms is None for call in full_checks) == 1
    assert eager.kernel_slot.cache_info().currsize == eager.kernel_slot.cache_parameters()["maxsize"]


def test_an_output_is_refused_exactly_when_it_shares_a_byte(convert):
    r, refused = random.Random(0), 0
    for _ in range(600):
        buffer = np.arange(400, dtype=np.float32)
        shape, period = (r.randint(1, 3), r.randint(1, 3), 8), r.choice([24, 48, 56])
        x, out = (
            np.lib.stride_tricks.as_strided(
                buffer[r.choice([0, 4, 8, 24]) :], shape, (4 * period, r.choice([32, 64]), 4)
            )
            for _ in range(2)
        )
        before, truth = buffer.copy(), oracle.rotated(x, np.arange(shape[0])[:, None])
        is_distinct = len(np.unique(out)) == out.size
        is_valid = is_distinct and (np.array_equal(x, out) or not np.intersect1d(x, out).size)
        try:
            ROPE(convert(x), layout="shd", out=convert(out))
        except ValueError as error:
            refused += 1
            assert not is_valid or "self-overlapping" in str(error)  # heads that reach into the next token's span
            assert (buffer == before).all()
        else:
            assert is_valid
            assert_near(out, truth, 2e-4)
    assert 100 < refused < 500


def test_out_writes_keys_straight_into_a_cache(convert):
    q, k, keys = (convert(np.ones((2, heads, n, 8), np.float32)) for heads, n in ((4, 1), (2, 1), (2, 5)))
    place = keys[:, :, 3:4]
    results = ROPE(q, k, layout="bhsd", offset=3, out=(q, place))
    assert results[0] is q
    assert results[1] is place
    assert_near(keys, oracle.rotated(np.ones(keys.shape), [0, 0, 0, 3, 0]))
    assert_near(q, oracle.rotated(np.ones(q.shape), 3))


def test_a_wrong_out_is_refused_untouched(convert):
    def ones(*shape, dtype="float32"):
        return convert(np.ones(shape, dtype))

    q, k, spare = ones(3, 2, 8), ones(3, 2, 8), ones(3, 2, 8)
    ROPE(q, k, layout="shd", out=(ones(3, 2, 8), ones(3, 2, 8)))
    for out, options, error, message in (
        (spare, {}, ValueError, "an entry for each of the 2 arrays"),
        ((spare, None), {}, TypeError, "an array for each input"),
        ((spare, ones(3, 1, 8)), {}, ValueError, r"its input's shape \(3, 2, 8\)"),
        ((spare, ones(3, 2, 8, dtype="f8")), {}, TypeError, "its input's dtype float32"),
        (
            (spare, (tensor if convert is np.asarray else np.asarray)(np.ones((3, 2, 8), "f4"))),
            {},
            TypeError,
            "one kind",
        ),
        ((spare, spare), {}, ValueError, "share memory"),
        ((k, q), {}, ValueError, "share memory"),
        ((q, k), {"inplace": True}, ValueError, "cannot be used together"),
        ((spare, k), {"positions": spare[:, 0, 0]}, ValueError, "share memory"),
    ):
        with pytest.raises(error, match=message):
            ROPE(q, k, layout="shd", out=out, **options)
    assert all((array == 1).all() for array in (q, k, spare))


def test_out_respects_each_frameworks_guards(convert):
    x, out = convert(np.ones((3, 8), np.float32)), convert(np.ones((3, 8), np.float32))
    if convert is np.asarray:
        out.flags.writeable = False
        with pytest.raises(ValueError, match="out= cannot write a read-only"):
            ROPE(x, layout="sd", out=out)
        return
    loss = (out * torch.ones(8, requires_grad=True)).sum()
    ROPE(x, layout="sd", out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for pair in ((x.clone().requires_grad_(), out), (x, out.clone().requires_grad_())):
        with pytest.raises(ValueError, match="out= cannot be used on tensors that need gradients"):
            ROPE(pair[0], layout="sd", out=pair[1])
