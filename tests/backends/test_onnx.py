import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ropekit import Rope, rotate
from ropekit.scaling import Yarn
from tests import oracle
from tests.cases import CASES
from tests.runners import arguments, assert_near, tensor
from tests.sweeps import sampled

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning", "ignore::DeprecationWarning")


class Model(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn
        self.eval()

    def forward(self, inputs):
        return self.fn(*inputs)


def export(fn, inputs, shapes=None, **options):
    """The graph's operators, and a function that runs it on ONNX Runtime."""
    program = torch.onnx.export(
        Model(fn), (list(inputs),), dynamic_shapes=shapes and (shapes,), verbose=False, **options
    )
    model = program.model_proto
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(*inputs):
        return session.run(None, {i.name: t.numpy() for i, t in zip(session.get_inputs(), inputs, strict=True)})

    return [node.op_type for node in model.graph.node], run


@pytest.mark.parametrize(("opset", "layout"), sampled([(None, "bhsd"), (23, "bhsd"), (23, "bshd")], 99, [(23, "bhsd")]))
def test_an_export_has_dynamic_batch_and_length_and_is_exact_at_any_position(opset, layout):
    rope = Rope(64, 500_000, scaling=Yarn(4, 1024))

    def fn(q, k, ids):
        return rope(q, k, layout=layout, positions=ids)

    def inputs(batch, length):
        torch.manual_seed(0)
        q, k = (torch.randn([{"b": batch, "s": length, "h": h, "d": 64}[a] for a in layout]) for h in (4, 1))
        return q, k, torch.randint(1 - 2**31, 2**31, (batch, length))

    batch, length = torch.export.Dim("batch"), torch.export.Dim("length")
    shapes = [{0: batch, layout.index("s"): length}] * 2 + [{0: batch, 1: length}]
    operators, run = export(fn, inputs(2, 3), shapes, opset_version=opset)
    assert operators.count("RotaryEmbedding") == (2 if opset else 0)
    for size in ((1, 1), (3, 700)):
        for ours, theirs in zip(fn(*inputs(*size)), run(*inputs(*size)), strict=True):
            assert_near(theirs, ours, 1e-5)


def test_the_torchscript_exporter_is_exact_at_negative_positions(tmp_path):
    x, ids = torch.ones(3, 4), torch.tensor([-5, -(2**31) + 1, 2**31 - 1])
    torch.onnx.export(
        Model(lambda x, ids: Rope(4)(x, layout="sd", positions=ids)), ([x, ids],), tmp_path / "m", dynamo=False
    )
    session = onnxruntime.InferenceSession(tmp_path / "m")
    (out,) = session.run(None, {i.name: t.numpy() for i, t in zip(session.get_inputs(), (x, ids), strict=True)})
    assert_near(out, oracle.rotated(x, ids))


def test_default_positions_may_start_at_a_cache_of_dynamic_length():
    def fn(x, cache):
        return Rope(4)(x, layout="sd", offset=cache.shape[0])

    shapes = [{0: torch.export.Dim("length")}, {0: torch.export.Dim("cached")}]
    _, run = export(fn, (torch.ones(2, 4), torch.ones(5)), shapes, opset_version=23)
    assert_near(run(torch.ones(3, 4), torch.ones(70_001))[0], oracle.rotated(np.ones((3, 4)), range(70_001, 70_004)))


EXPORTED = (
    *("float16 adjacent partial", "float64 half", "layout sbhd", "fractions float32", "packed offsets"),
    *("negative offset", "sections", "shift each row", "tables by head", "tables by token"),
    *("halves per axis float32", "norm across heads bhsd", "positions past the limit"),
)


@pytest.mark.parametrize("name", sampled(EXPORTED, 4))
def test_exported_cases_keep_the_promise(name):
    (case,) = (case for case in CASES if case.name == name)
    xs = case.inputs()[1]
    arrays = {name: tensor(a) for name, a in case.call.items() if isinstance(a, np.ndarray)}
    options = arguments(case, tensor)
    inputs = [*(tensor(x.copy()) for x in xs), *arrays.values()]

    def fn(*inputs):
        return case.apply(inputs[: len(xs)], options | dict(zip(arrays, inputs[len(xs) :], strict=True)))

    case.check(xs, export(fn, inputs, opset_version=23)[1](*inputs))


def test_rotate_passes_the_conformance_cases_of_the_onnx_package():
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in node.collect_testcases("RotaryEmbedding") if "expanded" not in case.name]
    assert len(cases) >= 8
    for case in cases:
        options = {attribute.name: attribute.i for attribute in case.model.graph.node[0].attribute}
        (x, cos, sin, *ids), (expected,) = case.data_sets[0]
        cos, sin = (cos[ids[0]], sin[ids[0]]) if ids else (cos, sin)
        layout = "bhsd" if x.ndim == 4 else "bshd"
        heads = x if x.ndim == 4 else x.reshape(*x.shape[:2], options["num_heads"], -1)
        out = rotate(
            heads, cos=cos, sin=sin, layout=layout, pairing="adjacent" if options.get("interleaved") else "half"
        )
        assert_near(out.reshape(x.shape), expected, 1e-6)
