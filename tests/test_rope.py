import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ropekit
from ropekit import Rope
from ropekit.axes import Axial, Interleaved, Sections
from ropekit.scaling import NTK, Divisors, DynamicNTK, Frequencies, Linear, Llama3, LongRope, Proportional, Yarn
from tests import oracle
from tests.cases import DTYPES
from tests.processes import ROOT, script
from tests.runners import assert_near, numpy, tensor, use_kernel

ROPES = [
    Rope(64),
    Rope(16, 5e5, rotary_dim=8, rotary_start=2, pairing="adjacent", scaling=Linear(2)),
    Rope(8, scaling=NTK(2), axes=Axial((1, 3))),
    Rope(8, scaling=DynamicNTK(2, 16), axes=Sections((1, 3))),
    Rope(8, scaling=Yarn(4, 64, truncate=False, softmax_factor=1.5), axes=Interleaved((2, 2))),
    Rope(4, scaling=LongRope([1, 2], np.array([3, 4]), 16, factor=4, long_attention_factor=1.3)),
    Rope(8, scaling=Llama3(8, 64)),
    Rope(8, scaling=Proportional(0.5)),
    Rope(4, scaling=Divisors((1, 2))),
    Rope(4, scaling=Frequencies((1, -0.1))),
]
X = np.float32([[1, 2, 3, 4]])


@pytest.mark.parametrize("rope", ROPES, ids=repr)
def test_a_rope_is_a_value(rope):
    names = {"Rope": Rope, **vars(ropekit.scaling), **vars(ropekit.axes)}
    for twin in (
        eval(repr(rope), names),
        pickle.loads(pickle.dumps(rope)),
        copy.deepcopy(rope),
        dataclasses.replace(rope),
    ):
        assert twin == rope
        assert hash(twin) == hash(rope)
        x = np.ones((2, rope.head_dim))
        assert (twin.for_length(99)(x, layout="sd") == rope.for_length(99)(x, layout="sd")).all()
    assert sum(other == rope for other in ROPES) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        rope.base = 1.0


def test_a_rope_with_a_scaling_and_halves_for_each_axis_is_a_value():
    rope = Rope(8, pairing="half_per_axis", scaling=ropekit.scaling.PerAxis([Linear(2), None]), axes=Axial((1, 3)))
    twins = eval(repr(rope), {"Rope": Rope, "Axial": Axial, **vars(ropekit.scaling)}), pickle.loads(pickle.dumps(rope))
    assert {*twins} == {rope}


def test_pickles_of_the_first_release_open():
    assert pickle.loads((ROOT / "tests/stored/ropes-0.1.pickle").read_bytes()) == ROPES


def test_no_rotary_dim_means_the_rest_of_the_head():
    assert dataclasses.replace(Rope(64), head_dim=128) == Rope(128, rotary_dim=128)
    assert len(dataclasses.replace(Rope(64), rotary_start=48).frequencies()) == 8


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("portable", [False, True])
def test_position_zero_and_features_outside_the_pairs_are_unchanged(dtype, portable, monkeypatch):
    if portable:
        use_kernel(monkeypatch, None)
    x = np.frombuffer(np.random.default_rng(0).bytes(2**16), dtype).reshape(-1, 1, 64).copy()  # NaNs, subnormals
    with np.errstate(invalid="ignore"):
        x[..., 4:44][~np.isfinite(x[..., 4:44])] = 0
    out = numpy(Rope(64, rotary_dim=40, rotary_start=4)(tensor(x), layout="bsd"))
    assert (out[..., 4:44] == x[..., 4:44]).all()
    assert np.delete(out, range(4, 44), -1).tobytes() == np.delete(x, range(4, 44), -1).tobytes()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pairing", ["half", "adjacent"])
def test_half_precision_is_the_float32_result_rounded_to_nearest_even(dtype, pairing):
    torch.manual_seed(0)
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16)[torch.randperm(2**16)].view(dtype).reshape(-1, 64)
    cos, sin = torch.randint(-3, 4, (2, len(x), 32)) / 2  # such tables give many ties
    cos.view(torch.int32)[0] = 0x7FFFFFFF  # a NaN that a careless rounding carries into zero
    out, wide = (ropekit.rotate(t, cos=cos, sin=sin, layout="sd", pairing=pairing) for t in (x, x.float()))
    torch.testing.assert_close(out, wide.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_bfloat16_subnormals_are_rounded_and_not_flushed():
    x = torch.arange(1, 513, dtype=torch.int16).view(torch.bfloat16).reshape(-1, 64)
    cos, sin = torch.full((8, 32), 0.75), torch.zeros(8, 32)
    assert torch.equal(ropekit.rotate(x, cos=cos, sin=sin, layout="sd"), (x.float() * 0.75).bfloat16())


def test_scores_depend_on_the_distance_alone():
    q, k = np.random.default_rng(0).standard_normal((2, 5, 64))
    rope = Rope(64)
    near, far = (np.inner(*rope(q, k, layout="sd", offset=offset)) for offset in (0, 2**31 - 5))
    assert_near(far, near, 1e-8)


def test_inverse_undoes_the_call_and_shift_does_not_scale_again():
    rope, x = Rope(16, rotary_dim=8, scaling=Yarn(16, 8)), np.random.default_rng(0).standard_normal((3, 16))
    rotated = rope(x, layout="sd", offset=10)
    assert_near(rope(rotated, layout="sd", offset=10, inverse=True), x, 1e-14)
    assert_near(rope.shift(rotated, -7, layout="sd"), rope(x, layout="sd", offset=3), 1e-14)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 1, 3)])
def test_cos_sin_gives_exact_contiguous_tables_of_the_inputs_kind(convert, shape):
    positions = np.random.default_rng(0).integers(-(2**31) + 1, 2**31, shape)
    rope = Rope(12, rotary_dim=8, rotary_start=2, pairing="adjacent", scaling=Divisors([1] * 4, attention_factor=2))
    truth = 2 * np.stack(
        oracle.cos_sin(positions[..., None].tolist(), oracle.ladder(10000, 4))
        if positions.size
        else np.zeros((2, 0, 4))
    )
    for dtype, wanted, atol in (
        (None, convert(np.float32(0)).dtype, 2e-6),
        (convert(np.float64(0)).dtype,) * 2 + (2e-6,),
    ):
        for table, expected in zip(rope.cos_sin(convert(positions), dtype=dtype), truth, strict=True):
            assert (type(table), table.dtype) == (type(convert(0)), wanted)
            assert np.asarray(table).flags.c_contiguous
            assert_near(table, expected, atol)


def test_the_identity_has_empty_tables():
    assert Rope(4, rotary_dim=0).cos_sin([1, 2])[0].shape == (2, 0)


@pytest.mark.parametrize("inplace", [False, True])
def test_unaligned_reversed_and_byte_swapped_arrays_are_served(inplace):
    values = np.random.default_rng(0).uniform(-1, 1, (3, 4)).astype(np.float32)
    unaligned = np.frombuffer(bytearray(49), np.float32, offset=1).reshape(3, 4)
    unaligned[...] = values
    for x in (unaligned, values.astype(">f4"), values[::-1].copy()[::-1], values[:, ::-1].copy()[:, ::-1]):
        out = Rope(4)(
            x, layout="sd", positions=np.array([3, 2, 1], ">i8" if x is unaligned else "i8")[::-1], inplace=inplace
        )
        assert out.dtype == x.dtype
        assert_near(out, oracle.rotated(values, [1, 2, 3]))


def test_lazily_negated_tensors_are_served():
    x, positions = tensor(-X)._neg_view(), torch.tensor([-3.0])._neg_view()
    assert_near(Rope(4)(x, layout="sd", positions=positions), oracle.rotated(X, 3))
    assert_near(Rope(4)(x, layout="sd", offset=3, inplace=True).resolve_neg(), oracle.rotated(X, 3))


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rope, self.weight = Rope(4), torch.nn.Parameter(torch.ones(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("portable", [False, True])
def test_casts_autocast_and_the_meta_device_cannot_damage_a_rope(dtype, portable, monkeypatch):
    if portable:
        use_kernel(monkeypatch, None)
    with torch.device("meta"):
        module = Attention()
    rope = module.to_empty(device="cpu").to(dtype).rope
    positions = [1, 2049, 4095, 65537, 131071, 2**31 - 1]
    with torch.autocast("cpu", dtype):
        out = rope(tensor(X).expand(6, 4), layout="sd", positions=torch.tensor(positions))
    assert out.dtype == torch.float32
    assert_near(out, oracle.rotated(X.repeat(6, 0), positions))
    assert list(module.state_dict()) == ["weight"]


def test_the_portable_formula_uses_no_float64_and_no_matrix_product():
    from ropekit.backends.torch.tensors import run_formula
    from ropekit.core.call import Call, Sources

    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if getattr(out, "is_meta", False):  # stands for the device
                seen.append((func.__name__.split(".")[0], out.dtype))
            return out

    x, fractions = torch.empty(2, 4, device="meta"), torch.tensor([0.1, 2**30 + 0.5], dtype=torch.float64)
    with Watch():
        for given in ({}, {"positions": fractions}, {"cu_seqlens": torch.tensor([0, 2])}):
            run_formula(Call((x,), Rope(4)._plans.forward, "sd", 2**30, Sources(**given)))
    operations, dtypes = map(set, zip(*seen, strict=True))
    assert "sin" in operations
    assert not operations & {"mm", "bmm", "mv", "dot", "addmm"}
    assert torch.float64 not in dtypes


@pytest.mark.parametrize("convert", [np.asarray, tensor])
def test_no_call_changes_a_later_one(convert):
    x, ids = convert(X.repeat(2, 0)[:, None]), convert(np.array([[1], [2]]))
    for base in (10000.0, 50.0, 10000.0):
        for offset in (1, 3, -3, 1):
            assert_near(Rope(4, base)(x, layout="bsd", offset=offset), oracle.rotated(x, offset, base))
            ids += 5
            assert_near(Rope(4, base)(x, layout="bsd", positions=ids), oracle.rotated(x, ids, base))


def test_a_layout_is_never_guessed_from_equal_sizes():
    x = np.broadcast_to(X, (1, 3, 3, 4))
    assert_near(Rope(4)(x, layout="bshd"), oracle.rotated(x, [[0], [1], [2]]))
    assert_near(Rope(4)(x, layout="bhsd"), oracle.rotated(x, [0, 1, 2]))


def test_import_loads_no_framework_and_numba_waits_for_the_first_rotation():
    out = script("""
        import sys, numpy, ropekit
        def loaded():
            names = "numba torch jax triton transformers huggingface_hub gguf onnx typer rich matplotlib".split()
            return [name for name in names if name in sys.modules]
        rope = ropekit.Rope(4)
        rope.frequencies()
        print(loaded())
        ropekit.flat.RopeEmbedding(ropekit.flat.RopeConfig(dim=4)).apply([1.0] * 4, 1, 4)
        print(loaded())
    """)
    assert out.splitlines() == ["[]", "['numba']"]
