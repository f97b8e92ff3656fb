"""`diagnose_arrays` names the faults that one call shows, and passes only what the data can show."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers.models.llama import modeling_llama

from ropekit import Rope, diagnose, diagnose_arrays
from ropekit.axes import Sections
from ropekit.scaling import DynamicNTK, Llama3
from tests import oracle
from tests.diagnosis import faults
from tests.diagnosis.faults import BF16, FAULTS, PLAIN, right
from tests.diagnosis.ports import LLAMA3, apply, inv_freq, llama_embedding, make_inputs, port, torch_port
from tests.diagnosis.sweep import trial
from tests.hf.hub import TEXT, pretrained

LLAMA = Rope(64, 5e5, scaling=Llama3(8, 8192))
ELSEWHERE = {
    "dynamic dropped": "begins wherever the call is long enough",
    "positions along heads": "needs as many heads as tokens",
    "cache omits the offset": "needs two calls",
    "rows share positions": "needs positions for each row",
    "decoding writes one row": "needs a single token",
    "no restart for the second axis": "needs coordinates",
    "long factors always": "needs a short call",
    "dynamic unasked": "looks like another base in one call",
}
"""Faults that have their own test below, or in test_axes.py."""


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def run(fn, x, positions):
    """Calls a port for NumPy or PyTorch, which may write into its input."""
    x = x.copy()
    if "torch" in fn.__qualname__:
        return fn(torch.tensor(x), torch.tensor(positions)).float().numpy()
    return x if (out := fn(x, positions)) is None else out


def only_problem(before, after, layout="bhsd", expected=PLAIN, **more):
    (problem,) = diagnose_arrays(before, after, layout=layout, expected=expected, **more).problems
    return problem


@pytest.mark.parametrize(("fn", "expected", "words", "facts"), [case for case in FAULTS if case.id not in ELSEWHERE])
def test_the_vectors_show_the_faults_that_diagnose_finds(fn, expected, words, facts):
    x, positions = make_inputs(expected, 32768, "hsd")
    x = np.stack([x, -x[::-1]])
    for dtype in (torch.float32, BF16):
        after = torch.tensor(run(fn, x, positions)).to(dtype)
        found = diagnose_arrays(x, after, layout="bhsd", positions=positions, expected=expected)
        assert (found.verdict, len(found.problems)) == ("wrong", 1), found
        assert words in found.problems[0]
        assert {name: getattr(found, name) for name in facts if name != "fails_from"} == {
            name: value for name, value in facts.items() if name != "fails_from"
        }
        if "fails_from" in facts:
            assert found.fails_from == positions[positions >= facts["fails_from"]].min()


def test_faults_of_layout_and_position_are_named():
    x, rows = random(2, 8, 8, 64), np.array([np.arange(8), [0, 0, 0, *range(5)]]) + 40
    assert "written for layout 'bshd'" in only_problem(x, faults.positions_along_heads(x, rows[0]), offset=40)
    assert "ignores positions" in only_problem(x, right(x, np.arange(8)), offset=40)
    assert "their own positions" in only_problem(x, faults.first_row_positions(x, rows), positions=rows)
    token = x[:, :, :1]
    assert "Batch rows do not" in only_problem(token, run(faults.decodes_first_row, token, rows[0, :1]), offset=40)

    x = random(1, 20, 3, 64)
    misread = right(x.reshape(1, 3, 20, 64), np.arange(20)).reshape(x.shape)
    assert "written for layout 'bhsd', not 'bshd'" in only_problem(x, misread, "bshd")
    transposed = right(x.swapaxes(1, 2), np.arange(20)).reshape(x.shape)
    assert "output is in layout 'bhsd'" in only_problem(x, transposed, "bshd")


def test_a_dynamic_scaling_is_judged_at_the_dumps_length():
    x, positions, expected = random(1, 2, 16, 64), np.arange(5000, 5016), Rope(64, scaling=DynamicNTK(2, 2048))
    scaled = faults.dynamic()(x, positions)
    assert diagnose_arrays(x, scaled, layout="bhsd", offset=5000, expected=expected).verdict == "right"
    assert "does not rescale" in only_problem(x, right(x, positions), expected=expected, offset=5000)
    unasked = diagnose_arrays(x, scaled, layout="bhsd", offset=5000, expected=PLAIN)
    assert (unasked.verdict, unasked.base) == (
        "wrong",
        pytest.approx(1e4 * (2 * 5016 / 2048 - 1) ** (64 / 62), rel=0.05),
    )


def test_several_faults_are_measured_together_with_or_without_expected():
    x = random(1, 2, 200, 64)
    after = port(-inv_freq(48, 3e4), "adjacent", 1.25, lambda p: p + 2)(x, np.arange(200))
    found = diagnose_arrays(x, after, layout="bhsd", expected=Rope(64, rotary_dim=48))
    words = ["neighbours", "other way", "base is 30000", "magnitude is 1.25", "adds 2"]
    assert all(word in problem for word, problem in zip(words, found.problems, strict=True)), found

    found = diagnose_arrays(x, after, layout="bhsd")
    facts = found.pairing, found.rotary_dim, found.direction, found.base, found.magnitude, found.offset
    assert (found.problems, facts) == ((), ("adjacent", 48, -1, 3e4, 1.25, 2))
    np.testing.assert_allclose(found.frequencies, -inv_freq(48, 3e4), atol=2e-6)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (torch_port(angles=BF16, x=BF16), "in float32"),
        (lambda x, p: right(x, p) * 0.9999 ** p[:, None], "the length of its pairs changes"),
        (lambda x, p: right(x / np.linalg.norm(x, axis=-1, keepdims=True), p), "QK norm"),
        (lambda x, p: right(x / x.std(-1, keepdims=True) * np.linspace(1, 2, 64), p), "no norm or projection"),
        (lambda x, p: right(x[..., np.r_[0:64:2, 1:64:2]], p), "another order"),
    ],
)
def test_other_faults_of_real_dumps_are_named(fn, words):
    x = random(1, 3, 100, 64)
    found = diagnose_arrays(x, run(fn, x, np.arange(100)), layout="bhsd", expected=PLAIN)
    assert (found.verdict, words in found.problems[-1]) == ("wrong", True), found


def test_one_wrong_number_in_a_large_dump_is_found():
    x = random(1, 8, 700, 64)
    after = right(x, np.arange(700))
    assert diagnose_arrays(x, after, layout="bhsd", expected=PLAIN).verdict == "right"
    after[0, 5, 333, 17] += 0.05
    assert diagnose_arrays(x, after, layout="bhsd", expected=PLAIN).verdict == "wrong"


@pytest.mark.parametrize(
    ("tokens", "dtype", "expected", "parameters", "hidden"),
    [
        (1, torch.float32, PLAIN, {}, "at position 0 alone, the dump would look the same with no rotation"),
        (3, BF16, LLAMA, LLAMA3, "no scaling"),
        (64, BF16, Rope(64, scaling=DynamicNTK(2, 2048)), {"rope_type": "dynamic", "factor": 2.0}, "no rescaling"),
    ],
)
def test_too_little_data_is_not_passed_and_the_advice_settles_it(tokens, dtype, expected, parameters, hidden):
    module = llama_embedding(max_length=2048 if "dynamic" in str(parameters) else 131072, **parameters)

    def check(count):
        x = torch.tensor(random(1, 1, count, 64)).to(dtype)
        after, _ = modeling_llama.apply_rotary_pos_emb(x, x, *module(x, torch.arange(count)[None]))
        return diagnose_arrays(x, after, layout="bhsd", expected=expected)

    found = check(tokens)
    assert (found.verdict, found.base, hidden in found.problems[0]) == ("cannot tell", None, True), found
    assert check(int(re.search(r"from position 0 to (\d+)", found.problems[0])[1]) + 1).verdict == "right"


def test_zeros_and_lone_tokens_show_nothing():
    zeros, token = np.zeros((40, 64)), random(1, 64)
    assert "not zero" in only_problem(zeros, zeros, "sd")
    assert diagnose_arrays(zeros, zeros, layout="sd").verdict == "cannot tell"
    assert diagnose_arrays(token, right(token, np.array([9])), layout="sd", offset=9).verdict == "cannot tell"


def test_a_pass_says_what_the_dump_left_open():
    x = random(100, 64)
    notes = " ".join(diagnose_arrays(x, right(x, np.arange(100)), layout="sd", expected=PLAIN).notes)
    assert "ends at position 99" in notes
    assert "ignores them" in notes


def test_a_layer_without_rope_passes_as_a_copy():
    x = random(4, 64)
    assert diagnose_arrays(x, x, layout="sd", expected=Rope(64, rotary_dim=0)).verdict == "right"


@pytest.mark.parametrize(("digits", "fn"), [("%g", right), ("%.6f", right), ("%g", torch_port(x=BF16))])
def test_numbers_that_were_printed_pass(digits, fn):
    x = random(2, 100, 64)
    before, after = (np.char.mod(digits, array).astype(float) for array in (x, run(fn, x, np.arange(100))))
    assert diagnose_arrays(before, after, layout="hsd", expected=PLAIN).verdict == "right"


@pytest.mark.parametrize("expected", [PLAIN, None])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_half_precision_tables_in_float32_code_pass_only_with_precision(dtype, expected):
    x, name = random(2, 100, 64), str(dtype).removeprefix("torch.")
    after = apply(x, *(torch.tensor(table).to(dtype).float().numpy() for table in faults.tables(np.arange(100))))
    assert f"--precision {name}" in only_problem(x, after, "hsd", expected)
    assert diagnose_arrays(x, after, layout="hsd", expected=expected, precision=name).verdict == "right"


@pytest.mark.parametrize("size", [0.001, 0.003, 0.01, 0.02])
def test_noise_in_a_float32_dump_is_a_problem_of_precision(size):
    x = random(2, 100, 64)
    after = (right(x, np.arange(100)) * (1 + size * x[::-1, ::-1])).astype(np.float32)
    found = diagnose_arrays(x, after, layout="hsd", expected=PLAIN)
    assert (found.kinds, size < found.error < 5 * size) == (("precision",), True), found


def test_the_largest_error_is_given_with_its_position():
    x = random(2, 100, 64)
    after = oracle.rotated(x, np.arange(100))
    after[1, 70, [3, 35]] *= 1 + 3e-5
    found = diagnose_arrays(x, after, layout="hsd", expected=PLAIN)
    assert (found.error, found.error_position) == (pytest.approx(3e-5), 70)
    assert "3e-05 at position 70, judged as float32\n\nNo problem found at positions 0 to 99." in str(found)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, BF16])
def test_exact_passes_one_rounding_of_the_true_result_and_no_more(dtype):
    x, positions = make_inputs(PLAIN, 2**31, "sd")

    def kinds(after, **more):
        return diagnose_arrays(x, after, layout="sd", positions=positions, expected=PLAIN, exact=True, **more).kinds

    true = torch.tensor(oracle.rotated(x, positions))
    assert kinds(true.to(dtype)) == ()
    assert kinds(PLAIN(torch.tensor(x).to(dtype), layout="sd", positions=torch.tensor(positions))) == ()
    assert kinds(true.to(dtype) * (1 + max(torch.finfo(dtype).eps, 2e-6 if dtype == torch.float32 else 1e-11))) == (
        "precision",
    )
    if dtype != torch.float64:
        assert kinds(true.to(dtype).double()) == ("precision",)
        assert kinds(true.to(dtype).double(), precision=str(dtype).removeprefix("torch.")) == ()


def test_one_token_that_is_rotated_twice_is_not_taken_for_an_offset():
    x, position = random(8, 1, 64), np.array([3000])
    assert "rotates twice" in only_problem(x, right(right(x, position), position), "hsd", offset=3000)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_mlx_arrays_are_taken_by_both_kinds_of_diagnosis(dtype):
    mx = pytest.importorskip("mlx.core", reason="MLX is not installed")

    def fn(x, positions):
        assert isinstance(positions, mx.array)
        x = x.astype(getattr(mx, dtype))
        return mx.fast.rope(x, 64, traditional=False, base=1e4, scale=1.0, offset=int(positions[0]))

    x, positions = mx.array(random(1, 2, 64, 64)).astype(getattr(mx, dtype)), mx.arange(500, 564)
    for expected, kinds in ((PLAIN, ()), (Rope(64, 5e5), ("base",))):
        assert diagnose(fn, 64, layout="bhsd", expected=expected).kinds == kinds
        found = diagnose_arrays(x, fn(x, positions), layout="bhsd", positions=positions, expected=expected)
        assert (found.kinds, found.dtype) == (kinds, dtype)


def test_float32_angles_pass_with_a_note_at_far_positions():
    x, positions = make_inputs(PLAIN, 2**21, "hsd")
    found = diagnose_arrays(x, run(torch_port(), x, positions), layout="hsd", positions=positions, expected=PLAIN)
    assert (found.verdict, found.fails_from > 2**16) == ("right", True)
    assert "as float32 angles are" in found.notes[-1]


def test_jax_arrays_and_an_offset_for_each_row_are_read():
    x, offsets = random(2, 40, 64), np.array([100, 900])
    after = jnp.asarray(right(x, offsets[:, None] + np.arange(40)), jnp.bfloat16)
    assert diagnose_arrays(x, after, layout="bsd", offset=jnp.asarray(offsets), expected=PLAIN).verdict == "right"


def test_random_right_ports_raise_no_alarm_and_random_faults_never_pass():
    for seed in range(90):
        kind, _, _, found = trial(seed, faulty=False)
        assert found.verdict in (["right"] if kind == "vectors" else ["right", "cannot tell"]), seed
        kind, _, fault, found = trial(seed, faulty=True)
        if fault == "precision" and kind != "vectors" and found.verdict == "right":
            # Half-precision positions are exact up to 256 or 2048, and a dump of activations may end before that.
            assert any("half precision. Consecutive" in note for note in found.notes), seed
        else:
            assert found.verdict in (["wrong"] if kind == "vectors" else ["wrong", "cannot tell"]), seed


def test_the_activations_of_a_real_model_pass_and_show_a_wrong_config(monkeypatch):
    (model, tokenizer), calls, stock = pretrained(), [], modeling_llama.apply_rotary_pos_emb

    def record(*tensors):
        for dtype in (torch.float32, BF16):
            q, k, cos, sin = (tensor.to(dtype) for tensor in tensors)
            calls.extend(zip((q, k), stock(q, k, cos, sin), strict=True))
        return stock(*tensors)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", record)
    with torch.no_grad():
        model.model(**tokenizer(TEXT, return_tensors="pt"))
    expected = Rope.from_config(model.config)
    assert [diagnose_arrays(*call, layout="bhsd", expected=expected).verdict for call in calls[::15]] == ["right"] * 8
    assert "base is 100000, not 10000" in only_problem(*calls[-1])
    assert diagnose_arrays(*calls[-1], layout="bhsd").base == 1e5


X = np.ones((2, 3, 64), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"before": X.tolist()}, TypeError, "before must be a NumPy, PyTorch, JAX or MLX array"),
        ({"after": X.astype(np.uint16)}, TypeError, "got uint16"),
        ({"after": X.swapaxes(0, 1)}, ValueError, "one shape and layout"),
        ({"before": X * np.nan}, ValueError, "before holds NaN"),
        ({"before": X[:, :0], "after": X[:, :0]}, ValueError, "at least one token"),
        ({"layout": "sd"}, ValueError, "names 2 axes"),
        ({"positions": [0, 1]}, ValueError, r"shape \(3,\) or \(2, 3\)"),
        ({"positions": torch.arange(3).bfloat16()}, TypeError, "got bfloat16"),
        ({"positions": [0, 1, np.nan]}, ValueError, "must lie within"),
        ({"offset": 2**31}, ValueError, "must lie within"),
        ({"precision": "half"}, ValueError, "precision must be"),
        ({"exact": True}, ValueError, "need expected"),
        ({"offset": [1, 2, 3]}, ValueError, "one for each batch row"),
        ({"expected": Rope(128)}, ValueError, "head_dim=64"),
        ({"expected": Rope(64, axes=Sections((16, 16))), "positions": np.ones((2, 3))}, ValueError, r"\(3, 2\)"),
    ],
)
def test_wrong_arguments_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        diagnose_arrays(**{"before": X, "after": X, "layout": "bsd"} | changes)
