import copy

import numpy as np
import pytest
import torch

from ropekit import tables
from ropekit.tables import RoPECache, apply_rope, precompute_rope_freqs, rotate_half
from tests import oracle
from tests.runners import assert_near


def exact(head_dim, rows, theta=10000.0):
    return torch.tensor(np.tile(oracle.cos_sin(np.arange(rows)[:, None], oracle.ladder(theta, head_dim // 2)), 2))


def formula(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def test_tables_are_float32_with_the_columns_twice():
    made = torch.stack(precompute_rope_freqs(8, 300, 500.0))
    assert torch.equal(made, exact(8, 300, 500.0).float())
    assert precompute_rope_freqs(8, 3, device="meta")[0].is_meta
    assert precompute_rope_freqs(8, 0)[0].shape == (0, 8)


def test_rotate_half_negates_the_second_half_and_puts_it_first():
    assert rotate_half(torch.tensor([1, 2, 3, 4])).tolist() == [-3, -4, 1, 2]


def test_the_usual_call_is_fused_and_keeps_shapes_and_norms(monkeypatch):
    monkeypatch.delattr(tables, "rotate_half")
    q, k = torch.randn(2, 2, 12, 16, 64, generator=torch.Generator().manual_seed(0))
    for x, y in zip((q, k), apply_rope(q, k, *RoPECache(64, 1024).get(16)), strict=True):
        assert_near(y, oracle.rotated(x, range(16)))
        assert_near(y.norm(dim=-1), x.norm(dim=-1), 1e-5)


@pytest.mark.parametrize("equal_halves", [False, True])
@pytest.mark.parametrize(
    "dtypes",
    [
        ("bfloat16", "bfloat16", "float32"),
        ("float32", "float32", "float64"),
        ("float64", "float32", "float16"),
        ("int64",) * 3,
    ],
)
def test_any_tables_give_the_formula_with_pytorchs_promotion(equal_halves, dtypes):
    torch.manual_seed(0)
    q, k, both = (
        torch.randn(shape).mul(3).to(getattr(torch, t))
        for shape, t in zip([(2, 3, 5, 8), (2, 1, 5, 8), (2, 5, 8)], dtypes, strict=True)
    )
    cos, sin = both[..., :4].repeat(1, 1, 2) if equal_halves else both
    torch.testing.assert_close(apply_rope(q, k, cos, sin), (formula(q, cos, sin), formula(k, cos, sin)))


@pytest.mark.parametrize("learned", [False, True])
def test_gradients_reach_all_four(learned):
    q, k = (torch.randn(1, heads, 3, 4, dtype=torch.float64, requires_grad=True) for heads in (2, 1))
    assert torch.autograd.gradcheck(apply_rope, (q, k, *(t.clone().requires_grad_(learned) for t in exact(4, 3))))


def test_the_interface_compiles_whole():
    cache, x = RoPECache(4, 2), torch.ones(1, 1, 3, 4)
    compiled = torch.compile(lambda x: apply_rope(x, x, *cache.get(x.shape[2])), fullgraph=True, backend="aot_eager")
    assert_near(compiled(x)[0], oracle.rotated(x, range(3)))


def test_the_cache_is_two_persistent_buffers():
    cache = RoPECache(8, 4)
    assert not list(cache.parameters())
    assert list(cache.state_dict()) == ["cos", "sin"]
    assert cache.to("meta").cos.is_meta


def test_rows_past_the_end_are_all_returned_and_the_buffers_keep_their_shape():
    cache = RoPECache(8, 4).double()
    assert_near(torch.stack(cache.get(9)), exact(8, 9), 1e-15)
    assert cache.cos.shape == (4, 8)


def test_a_cast_rounds_once_and_back_is_exact_again():
    cache = torch.nn.Sequential(RoPECache(8, 300)).bfloat16()[0]
    assert torch.equal(torch.stack(cache.get(300)), exact(8, 300).bfloat16())
    assert torch.equal(torch.stack(cache.float().get(300)), exact(8, 300).float())


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_to_empty_fills_the_tables(device):
    with torch.device(device):
        cache = RoPECache(8, 30)
    assert torch.equal(torch.stack(cache.to_empty(device="cpu").get(30)), exact(8, 30).float())


@pytest.mark.parametrize("assign", [False, True])
def test_loaded_tables_are_kept_as_loaded(assign):
    model, cos, sin = torch.nn.Sequential(RoPECache(8, 4)), torch.rand(4, 8), torch.rand(4, 8)
    model.load_state_dict({"0.cos": cos.clone(), "0.sin": sin.clone()}, strict=True, assign=assign)
    cache = copy.deepcopy(model).bfloat16().float()[0]
    assert torch.equal(torch.stack(cache.get(4)), torch.stack((cos, sin)).bfloat16().float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_loaded_tables_are_continued_only_if_they_have_the_caches_theta(dtype):
    def usual_state(theta):
        angles = torch.outer(torch.arange(4096.0), 1 / theta ** (torch.arange(0, 24, 2) / 24)).repeat(1, 2)
        return {"cos": angles.cos().to(dtype).float(), "sin": angles.sin().to(dtype).float()}

    cache = RoPECache(24, 4096, 5e5)
    cache.load_state_dict(usual_state(5.001e5))
    assert torch.equal(cache.get(4096)[1], usual_state(5.001e5)["sin"])
    with pytest.raises(ValueError, match="not made with theta=500000"):
        cache.get(4097)
    cache.load_state_dict(usual_state(5e5))
    assert_near([table[4096, :12] for table in cache.get(4097)], oracle.cos_sin([4096], oracle.ladder(5e5, 12)), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: precompute_rope_freqs(7, 4), "head_dim must be even"),
        (lambda: RoPECache(8, -1), "max_seq_len must be at least 0"),
        (lambda: RoPECache(8, 4, theta=0), "theta must be positive"),
        (lambda: RoPECache(8, 4).get(-1), "seq_len must be at least 0"),
        (lambda: rotate_half(torch.ones(3)), "even last axis"),
        (lambda: apply_rope(*torch.ones(2, 1, 1, 3, 4), *torch.ones(2, 1, 4)), r"cos and sin must be \(T, D\)"),
        (lambda: apply_rope(*torch.ones(2, 1, 1, 3, 5), *torch.ones(2, 3, 5)), "even last axis"),
    ],
)
def test_wrong_arguments_are_value_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
