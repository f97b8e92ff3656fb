"""`rotate_and_cache`: the shared cases on the CPU, float8, and bad input."""

import tracemalloc

import numpy as np
import pytest
import torch

from ropekit import KVCache, RMSNorm, Rope
from tests.cache_cases import CACHE_CASES
from tests.runners import tensor, use_kernel

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@pytest.mark.parametrize("case", CACHE_CASES, ids=str)
def test_the_cpu_kernel_and_the_formula_keep_the_promise(case, monkeypatch):
    case.run_numpy()
    case.run_torch()
    case.run_torch()  # now through the gate alone
    use_kernel(monkeypatch, None)
    case.run_torch()


def check_float8_against_pytorch(dtype, device="cpu"):
    """Every value, the ties between them and their neighbours, and what lies past the largest."""
    every = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    finite, largest = every[every.isfinite()].sort().values, torch.finfo(dtype).max
    ties = (finite[1:] + finite[:-1]) / 2
    past = torch.tensor([1.01 * largest, 1.2 * largest, 2 * largest, 3e38, torch.inf, 1e-45, 1e-20])
    values = torch.cat([every, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), past, -past])
    x = torch.nn.functional.pad(values, (0, -len(values) % 32)).view(-1, 1, 32)
    for scale in (1.0, 0.3):
        pools = torch.zeros(2, *x.shape, dtype=dtype, device=device)
        cache = KVCache(*pools, layout="shd", key_scale=scale, value_scale=torch.tensor(scale, device=device))
        slots = torch.arange(len(x), device=device)
        Rope(32, rotary_dim=0).rotate_and_cache(*[x.to(device)] * 3, layout="shd", cache=cache, slots=slots)
        expected = (x / torch.tensor(scale)).clamp(-largest, largest).to(dtype)
        for pool in pools.cpu():
            assert torch.equal(pool.float().isnan(), x.isnan())
            assert torch.equal(pool.view(torch.uint8)[~x.isnan()], expected.view(torch.uint8)[~x.isnan()])


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("portable", [False, True])
def test_float8_is_pytorchs_cast_and_saturates(dtype, portable, monkeypatch):
    if portable:
        use_kernel(monkeypatch, None)
    check_float8_against_pytorch(dtype)


def test_no_temporary_grows_with_the_tokens():
    qkv, pools = np.ones((20_000, 4, 8), np.float32), np.zeros((2, 1250, 16, 1, 8), np.float32)
    call = {"layout": "shd", "cache": KVCache(*pools, layout="pshd"), "slots": np.arange(20_000), "inplace": True}
    for _ in range(2):
        tracemalloc.start()
        Rope(8).rotate_and_cache(*np.split(qkv, [2, 3], 1), **call, norm=(RMSNorm(None, 1e-6),) * 2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 20_000


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"slots": np.array([0, 1, 8])}, ValueError, "below the cache's 8 slots, or negative; got 8"),
        ({"slots": np.array([0, 1, 2**63], "u8")}, ValueError, "below the cache's 8 slots"),
        ({"slots": np.array([0, 1])}, ValueError, r"a slot for each token, in the shape \(3,\)"),
        ({"slots": np.array([0])}, ValueError, "a slot for each token"),
        ({"slots": np.array([[0, 1, 2]] * 2)}, ValueError, "a slot for each token"),
        ({"slots": ones(3)}, TypeError, "slots must hold integers"),
        ({"slots": 1.0}, TypeError, "slots must be an array"),
        ({"slots": None}, TypeError, "slots must be an array"),
        ({"k": ones(3, 1, 8)}, ValueError, "keys must hold 1 heads of 8, as k does, but have 2 heads of 8"),
        ({"v": ones(3, 2, 8)}, ValueError, "values must hold 2 heads of 8, as v does, but have 2 heads of 4"),
        ({"v": ones(2, 2, 4)}, ValueError, "differ in their sequence length"),
        ({"v": ones(3, 2, 4, dtype="f8")}, TypeError, "one dtype"),
        ({"v": None}, TypeError, "of one kind"),
        ({"keys": ones(2, 4, 2, 8, dtype="f2")}, TypeError, "keys must be float32, as the inputs are, or float8"),
        ({"keys": ones(2, 4, 2, 8, dtype="u1")}, TypeError, "view a buffer of bytes"),
        ({"keys": ones(3, 4, 2, 8)}, ValueError, "differ only in their head size"),
        ({"keys": ones(8, 2, 8)}, ValueError, "layout names 4 axes"),
        ({"pages": "bshd"}, ValueError, "layout must be 'pshd', 'phsd' or 'shd'"),
        ({"key_scale": 2}, ValueError, "applies to a float8 cache only"),
        ({"key_scale": 0}, ValueError, "key_scale must be positive"),
        ({"key_scale": ones(1)}, ValueError, "0-d array"),
        ({"key_scale": "1"}, TypeError, "key_scale must be a number"),
        ({"norm": RMSNorm(None, 1e-6)}, ValueError, "each of the 2 arrays"),
        ({"cu_seqlens": np.array([0, 4])}, ValueError, "cu_seqlens must end within"),
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, tensor])
def test_a_wrong_call_is_refused_with_the_cache_and_q_untouched(convert, changes, error, message):
    def call(q, k, v, keys, values, pages="pshd", key_scale=1.0, **options):
        cache = KVCache(keys, values, layout=pages, key_scale=key_scale)
        Rope(8).rotate_and_cache(q, k, v, layout="shd", cache=cache, inplace=True, offset=1, **options)

    def made(changes):
        arrays = {"q": ones(3, 4, 8), "k": ones(3, 2, 8), "v": 2 * ones(3, 2, 4), "slots": np.arange(3)}
        arrays |= {"keys": ones(2, 4, 2, 8), "values": ones(2, 4, 2, 4), **changes}
        return {name: convert(a.copy()) if isinstance(a, np.ndarray) else a for name, a in arrays.items()}

    call(**made({}))  # so that the wrong call meets the gate first
    arguments = made(changes)
    with pytest.raises(error, match=message):
        call(**arguments)
    assert all((arguments[name] == 1).all() for name in ("q", "keys", "values"))


@pytest.mark.parametrize("convert", [np.asarray, tensor])
def test_a_cache_that_overlaps_anything_is_refused(convert):
    pool, other, x = convert(ones(4, 1, 8)), convert(ones(4, 1, 8)), convert(2 * ones(2, 1, 8))
    expanded = convert(np.lib.stride_tricks.as_strided(ones(8), (4, 1, 8), (0, 0, 4)))
    Rope(8).rotate_and_cache(x, x, x, layout="shd", cache=KVCache(pool, other, layout="shd"), slots=[-1, -1])
    for k, values, message in ((x, pool, "share memory"), (pool[:2], other, "share memory"), (x, expanded, "expanded")):
        with pytest.raises(ValueError, match=message):
            Rope(8).rotate_and_cache(x, k, x, layout="shd", cache=KVCache(pool, values, layout="shd"), slots=[2, 3])
    assert (pool == 1).all()


def test_slots_without_a_batch_axis_are_refused_for_several_rows():
    cache = KVCache(*torch.zeros(2, 9, 1, 8), layout="shd")
    Rope(8).rotate_and_cache(*torch.ones(3, 1, 2, 1, 8), layout="bshd", cache=cache, slots=[0, 1])
    with pytest.raises(ValueError, match=r"in the shape \(2, 2\)"):
        Rope(8).rotate_and_cache(*torch.ones(3, 2, 2, 1, 8), layout="bshd", cache=cache, slots=[0, 1])


def test_pytorchs_guards_hold_for_the_cache():
    x, keys, values = torch.ones(1, 1, 8), torch.ones(2, 1, 8), torch.ones(2, 1, 8)
    weight = torch.ones(8, requires_grad=True)
    call = {"layout": "shd", "cache": KVCache(keys, values, layout="shd"), "slots": torch.tensor([1])}
    with pytest.raises(ValueError, match=r"need gradients.*torch.no_grad"):
        Rope(8).rotate_and_cache(x, x, x, **call, norm=(RMSNorm(weight, 1e-6), None))
    loss = (values * weight).sum()
    Rope(8).rotate_and_cache(x, x, x, **call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        frozen = KVCache(keys.clone(), values.clone(), layout="shd")
    with pytest.raises(ValueError, match="inference tensor"):
        Rope(8).rotate_and_cache(x, x, x, **call | {"cache": frozen})
    values.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="freed or shrunk"):
        Rope(8).rotate_and_cache(x, x, x, **call)


@pytest.mark.parametrize("scale", [0.0, -1.0, np.nan, np.inf])
@pytest.mark.parametrize("name", ["key_scale", "value_scale"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_scale_that_turns_bad_in_an_array_is_refused(scale, name, dtype):
    x, array, pools = torch.ones(1, 1, 4), torch.tensor(0.5, dtype=dtype), torch.zeros(2, 3, 1, 4, dtype=FLOAT8[0])
    cache = KVCache(*pools, layout="shd", **{name: array})
    Rope(4).rotate_and_cache(x, x, x, layout="shd", cache=cache, slots=[0])
    array.fill_(scale)
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        Rope(4).rotate_and_cache(x, x, x, layout="shd", cache=cache, slots=[1])
    assert not pools[:, 1].float().any()


@pytest.mark.parametrize("convert", [np.asarray, tensor])
def test_empty_lists_serve_a_call_without_tokens(convert):
    x, cache = convert(np.ones((0, 1, 4), "f4")), KVCache(*convert(np.zeros((2, 3, 1, 4), "f4")), layout="shd")
    assert Rope(4).rotate_and_cache(x, x, x, layout="shd", cache=cache, slots=[], positions=[]).shape == (0, 1, 4)
    assert Rope(4)(x, layout="shd", cu_seqlens=[0], offset=[]).shape == (0, 1, 4)
