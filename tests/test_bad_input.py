"""Each wrong call is a clear error, and leaves its input untouched."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from ropekit import Rope, rotate
from ropekit.axes import Axial, Sections
from ropekit.scaling import Divisors, DynamicNTK, Linear, LongRope, PerAxis, Yarn
from tests import oracle
from tests.runners import assert_near, tensor, use_kernel

ROPE = Rope(8, axes=Sections((2, 2)))


@pytest.fixture(params=["numpy", "torch", "portable"])
def convert(request, monkeypatch):
    if request.param == "portable":
        use_kernel(monkeypatch, None)
    return np.asarray if request.param == "numpy" else tensor


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"head_dim": 7}, ValueError, "rotary_dim must be even.*got 7"),
        ({"head_dim": 0}, ValueError, "head_dim must be at least 1"),
        ({"head_dim": 8.0}, TypeError, "head_dim must be an integer"),
        ({"rotary_dim": 3}, ValueError, "rotary_dim must be even.*got 3"),
        ({"rotary_dim": 10}, ValueError, r"rotary_dim must be at most.*\(8\), got 10"),
        ({"rotary_dim": 6, "rotary_start": 4}, ValueError, "rotary_dim must be at most"),
        ({"rotary_dim": -2}, ValueError, "rotary_dim must be at least 0"),
        ({"rotary_start": 10}, ValueError, "rotary_start must be at most"),
        ({"rotary_start": -2}, ValueError, "rotary_start must be at least 0"),
        *(({"base": base}, ValueError, "base must be") for base in (0, -1.0, np.inf, np.nan, 10**400)),
        ({"head_dim": 128, "base": 5e-324}, ValueError, "base is too small"),
        ({"base": "10000"}, TypeError, "base must be a number"),
        ({"pairing": "interleaved"}, ValueError, "got 'interleaved'.*interleaved or GPT-J style is 'adjacent'"),
        ({"scaling": {"type": "yarn"}}, TypeError, "scaling must be None or"),
        ({"scaling": Divisors((1, 2))}, ValueError, "each of the 4 pairs, got 2"),
        ({"scaling": LongRope((1, 2), (1, 2), 16)}, ValueError, "each of the 4 pairs, got 2"),
        ({"head_dim": 10**9}, ValueError, "head_dim must be at most 65,536"),
        ({"scaling": Yarn(2, 64, beta_slow=1e-320)}, ValueError, "too large or too small for float64"),
        ({"scaling": Linear(1e-320)}, ValueError, "finite frequencies"),
        ({"pairing": "half_per_axis"}, ValueError, "needs axes=Axial"),
        ({"pairing": "half_per_axis", "axes": Sections((2, 2))}, ValueError, "needs axes=Axial"),
        ({"scaling": PerAxis((None, None)), "axes": Sections((2, 2))}, ValueError, "needs Axial with as many"),
        ({"scaling": PerAxis((None,)), "axes": Axial((2, 2))}, ValueError, "needs Axial with as many"),
        ({"scaling": Divisors((1, 2, 3)), "axes": Axial((2, 2))}, ValueError, "got 3 values"),
        ({"axes": (2, 2)}, TypeError, "axes must be None or"),
        ({"axes": Sections((4, 4))}, ValueError, "axes must share out 4 pairs"),
    ],
)
def test_a_wrong_rope_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        Rope(**{"head_dim": 8, **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *(({"layout": text}, ValueError, "layout must name each") for text in ("bhds", "bhhd", "BHSD", "bhtd", "")),
        ({"layout": ["b", "h", "s", "d"]}, TypeError, "layout must be a string"),
        ({"layout": "shd"}, ValueError, "layout 'shd' names 3 axes"),
        ({"k": ones(2, 1, 3, 6)}, ValueError, r"last axis must be head_dim \(8\)"),
        ({"k": ones(2, 1, 4, 8)}, ValueError, "differ in their sequence length"),
        ({"k": ones(1, 1, 3, 8)}, ValueError, "differ in their batch size"),
        ({"k": ones(2, 1, 3, 8, dtype="float64")}, TypeError, "one dtype, got float32 and float64"),
        *(({"k": ones(2, 1, 3, 8, dtype=t)}, TypeError, f"bfloat16, got {t}") for t in ("int32", "bool", "complex64")),
        ({"k": [[1.0]]}, TypeError, "of one kind"),
        *(
            ({"positions": ones(*s)}, ValueError, "positions must have the shape")
            for s in ((), (1,), (4,), (3, 3), (2, 1), (2, 3, 2))
        ),
        *(
            ({"positions": ones(3, dtype=t)}, TypeError, "positions must be integers")
            for t in ("float16", "bfloat16", "bool")
        ),
        ({"positions": ["a", "b", "c"]}, TypeError, "positions must"),
        ({"positions": ones(3), "coords": ones(3, 2)}, ValueError, "positions and coords cannot be used together"),
        ({"positions": ones(3), "cu_seqlens": np.array([0, 3])}, ValueError, "cannot be used together"),
        ({"coords": ones(3, 3)}, ValueError, "2 coordinates as the last axis"),
        ({"coords": ones(4, 2)}, ValueError, "coords must have the shape"),
        *(({"offset": n}, ValueError, "offset must lie within") for n in (2**31, -(2**31), 10**30, np.int64(2**40))),
        *(({"offset": value}, TypeError, "offset must") for value in (1.5, True, None, "3", ones(2))),
        *(({"offset": ones(*s, dtype=int)}, ValueError, "each batch row") for s in ((3,), (0,), (2, 1))),
        ({"offset": ones(2, dtype=int), "cu_seqlens": np.arange(4)}, ValueError, r"each packed sequence \(3\)"),
        ({"cu_seqlens": np.array([0, 2, 1, 3])}, ValueError, "must not fall, got 1 after 2"),
        ({"cu_seqlens": np.array([0, 2, 1, 3], np.uint8)}, ValueError, "must not fall, got 1 after 2"),
        ({"cu_seqlens": np.array([0, 2, 4])}, ValueError, "within the 3 tokens along s, got 4"),
        ({"cu_seqlens": np.array([1, 3])}, ValueError, "must start at 0"),
        ({"cu_seqlens": np.array([0.0, 3.0])}, TypeError, "cu_seqlens must hold integers"),
        *(
            ({"cu_seqlens": ones(*s, dtype=int)}, ValueError, "cu_seqlens must have the shape")
            for s in ((), (0,), (1, 2))
        ),
    ],
)
@pytest.mark.parametrize("inplace", [False, True])
def test_a_wrong_call_is_refused(convert, arguments, error, message, inplace):
    arguments = {"k": ones(2, 1, 3, 8), "layout": "bhsd", **arguments}
    arguments = {name: convert(a) if isinstance(a, np.ndarray) else a for name, a in arguments.items()}
    q, k = convert(ones(2, 2, 3, 8)), arguments.pop("k")
    for _ in range(2):  # the second time, after anything that the first may have remembered
        with pytest.raises(error, match=message):
            ROPE(q, k, inplace=inplace, **arguments)
    assert (q == 1).all()


@pytest.mark.parametrize(
    ("cos", "sin", "options", "error", "message"),
    [
        (ones(3, 8), ones(3, 8), {}, ValueError, "one column for each pair"),
        (ones(3, 4), ones(3, 4), {"rotary_start": 2}, ValueError, "hold fewer pairs"),
        (ones(3, 4), ones(3, 4), {"rotary_start": -2}, ValueError, "rotary_start must be at least 0"),
        (ones(3, 4), ones(3, 4), {"pairing": "neox"}, ValueError, "pairing must be"),
        (ones(3, 4), ones(3, 4), {"pairing": "half_per_axis"}, ValueError, "needs a Rope's axes"),
        (ones(3, 4), ones(3, 2), {}, ValueError, "one shape"),
        (ones(3, 4), ones(3, 4, dtype=int), {}, TypeError, "sin must be float64"),
        *(
            (ones(*s), ones(*s), {}, ValueError, "cos and sin must be")
            for s in ((4,), (2, 4), (9, 4), (3, 3, 4), (2, 3, 5, 4))
        ),
    ],
)
def test_wrong_tables_are_refused(convert, cos, sin, options, error, message):
    x = convert(ones(2, 2, 3, 8))
    with pytest.raises(error, match=message):
        rotate(x, cos=convert(cos), sin=convert(sin), layout="bhsd", inplace=True, **options)
    assert (x == 1).all()


@pytest.mark.parametrize(
    ("value", "dtype"), [(2**31, "i8"), (-(2**53), "i8"), (2**64 - 1, "u8"), (2**31, "u4"), (3e9, "f4"), (np.inf, "f8")]
)
def test_arrays_past_the_limit_are_refused_by_every_call_of_a_form(convert, value, dtype):
    x = convert(ones(3, 8))
    for name, shape in (("positions", (3,)), ("coords", (3, 2)), ("by", (3,)), ("offset", ())):
        if name != "offset" or dtype[0] != "f":
            call = partial(ROPE.shift if name == "by" else ROPE, layout="sd", inplace=True)
            array = np.zeros(shape, dtype)
            call(convert(ones(3, 8)), **{name: convert(array)})
            array.flat[-1] = value
            with pytest.raises(ValueError, match=f"{name} must lie within"):
                call(x, **{name: convert(array)})
    assert (x == 1).all()


def test_where_positions_cannot_be_read_those_far_past_the_limit_give_nan():
    positions = torch.tensor([[1], [2**33], [2**48 + 1], [-(2**53)]])
    out = torch.vmap(lambda ids: ROPE(torch.ones(1, 8), layout="sd", positions=ids))(positions)
    assert out.isnan().flatten(1).all(1).tolist() == [False, True, True, True]


def test_wrong_uses_of_the_other_methods_are_refused(convert):
    x = convert(ones(3, 8))
    for by, error in (
        (2**31, ValueError),
        (np.nan, ValueError),
        (True, TypeError),
        (convert(ones(2)), ValueError),
        (np.int64(2**40), ValueError),
        (np.float32(3e9), ValueError),
        (None, TypeError),
    ):
        with pytest.raises(error, match="by must"):
            ROPE.shift(x, by, layout="sd")
    with pytest.raises(ValueError, match=r"by must .* \(3, 1\), \(1, 3\) or"):  # it could count rows or tokens
        ROPE.shift(convert(ones(3, 3, 8)), convert(ones(3)), layout="bsd")
    for rope, axis in ((ROPE, 2), (ROPE, -1), (Rope(8), 0)):
        with pytest.raises(ValueError, match="axis must be"):
            rope.shift(x, 1, layout="sd", axis=axis)
    for change in ({"axes": None}, {"axes": Axial((2, 2))}, {"pairing": "adjacent"}, {"head_dim": 10, "rotary_dim": 8}):
        with pytest.raises(ValueError, match=f"{next(iter(change))} differs"):
            ROPE.convert(x, replace(ROPE, **change), layout="sd")
    with pytest.raises(TypeError, match="to must be a Rope"):
        ROPE.convert(x, Linear(2), layout="sd")
    with pytest.raises(ValueError, match="coords needs a Rope with axes"):
        Rope(8)(x, layout="sd", coords=convert(ones(3, 1)))
    with pytest.raises(TypeError, match="either positions or coords"):
        ROPE.cos_sin()
    with pytest.raises(TypeError, match="positions must be integers"):
        ROPE.cos_sin(convert(ones(3, dtype="float16")))
    with pytest.raises(TypeError, match="dtype must be"):
        ROPE.cos_sin(convert(ones(3)), dtype=convert(ones(1, dtype="int32")).dtype)
    with pytest.raises(TypeError, match="no array to rotate"):
        ROPE(layout="sd")
    with pytest.raises(TypeError, match="PyTorch tensors, JAX arrays or MLX arrays, got list"):
        ROPE([[1.0] * 8], layout="sd")


@pytest.mark.parametrize("scaling", [DynamicNTK(2, 16), LongRope((1, 1), (2, 2), 16)])
def test_a_scaling_that_depends_on_the_length_must_be_fixed_first(scaling):
    rope, x = Rope(4, scaling=scaling), ones(1, 4)
    for use in (
        lambda: rope(x, layout="sd"),
        lambda: rope.shift(x, 1, layout="sd"),
        lambda: rope.cos_sin(x),
        lambda: Rope(4).convert(x, rope, layout="sd"),
        rope.frequencies,
    ):
        with pytest.raises(ValueError, match=r"use rope.for_length\(n\)"):
            use()


def test_arrays_that_share_elements_are_refused_in_place(convert):
    buffer = convert(ones(3, 6, 8))
    ROPE(buffer[:, :3], buffer[:, 3:], layout="shd", offset=0, positions=[0, 0, 0], inplace=True)
    for q, k in ((buffer, buffer), (buffer[:, :3], buffer[:, 2:5]), (buffer[1:], buffer[:-1])):
        with pytest.raises(ValueError, match="share memory"):
            ROPE(q, k, layout="shd", positions=[0] * len(q), inplace=True)
    with pytest.raises(ValueError, match="share memory"):
        rotate(buffer, cos=buffer[:, 0, :4], sin=buffer[:, 0, 4:], layout="shd", inplace=True)
    with pytest.raises(ValueError, match="share memory"):
        ROPE(buffer, layout="shd", positions=buffer[:, 0, 0], inplace=True)
    assert (buffer == 1).all()


@pytest.mark.parametrize("strides", [(0, 1), (1, 0), (4, 1), (1, 1)])
def test_an_array_that_overlaps_itself_is_refused_in_place_and_served_otherwise(convert, strides):
    buffer = np.linspace(-1, 1, 64, dtype=np.float32)
    view = np.lib.stride_tricks.as_strided(buffer, (3, 8), [4 * stride for stride in strides])
    before = view.copy()
    with pytest.raises(ValueError, match="expanded or self-overlapping"):
        ROPE(convert(view), layout="sd", inplace=True)
    assert_near(ROPE(convert(view), layout="sd"), oracle.rotated(before, range(3)))


def test_a_read_only_array_is_refused_in_place():
    q, k = ones(3, 8), np.frombuffer(bytes(96), np.float32).reshape(3, 8)
    ROPE(q.copy(), k.copy(), layout="sd", inplace=True)
    with pytest.raises(ValueError, match="read-only"):
        ROPE(q, k, layout="sd", inplace=True)
    assert (q == 1).all()


def test_tensors_that_pytorch_guards_are_refused_in_place():
    x = torch.ones(3, 8)
    ROPE(x.clone(), x.clone(), layout="sd", inplace=True)
    with pytest.raises(ValueError, match="need gradients"):
        ROPE(x, torch.ones(3, 8, requires_grad=True), layout="sd", inplace=True)
    with pytest.raises(ValueError, match="need gradients"):
        rotate(x, cos=torch.ones(3, 4, requires_grad=True), sin=torch.ones(3, 4), layout="sd", inplace=True)
    with torch.inference_mode():
        frozen = ROPE(torch.ones(3, 8), layout="sd", inplace=True)
    with pytest.raises(ValueError, match="inference tensor"):
        ROPE(x, frozen, layout="sd", inplace=True)
    assert (x == 1).all()


def test_tensors_without_ordinary_memory_are_refused():
    x = torch.ones(3, 8)
    ROPE(x, layout="sd")
    with pytest.raises(ValueError, match="one device, got cpu and meta"):
        ROPE(x, x.to("meta"), layout="sd")
    with pytest.raises(ValueError, match="positions must be on the arrays' device"):
        ROPE(x, layout="sd", positions=torch.arange(3, device="meta"))
    for strange in (x.to_sparse(), x.to_mkldnn(), torch.nested.nested_tensor([x[0], x[1]], layout=torch.jagged)):
        with pytest.raises(TypeError, match="must be dense"):
            ROPE(strange, layout="sd")
    for size in (0, 100):
        shrunk = torch.ones(4, 8)[1:]
        shrunk.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match="freed or shrunk"):
            ROPE(shrunk, layout="sd")
