"""The angles of patched models, under scalings and casts."""

import numpy as np
import pytest
import torch

from ropekit import hf
from tests import oracle
from tests.hf.small import distance, outputs, small_model, tokens
from tests.hf.spy import kernel_calls

FAR = [0, 1, 4095, 2**24 + 1, 2**31 - 1]
SCALINGS = {
    "linear": {"factor": 4.0},
    "yarn": {"factor": 32.0, "original_max_position_embeddings": 16},
    "llama3": {"factor": 8.0, "original_max_position_embeddings": 16, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "dynamic": {"factor": 2.0},
    "longrope": {
        "original_max_position_embeddings": 16,
        "short_factor": [1 + i / 16 for i in range(16)],
        "long_factor": [2.0 + i for i in range(16)],
    },
}


def scaled_model(kind):
    parameters = {"rope_type": kind, "rope_theta": 10000.0, **SCALINGS[kind]}
    if kind == "longrope":
        return small_model(
            "phi3", rope_parameters=parameters, max_position_embeddings=512, original_max_position_embeddings=16
        )
    return small_model(rope_parameters=parameters, max_position_embeddings=16 if kind == "dynamic" else 512)


def table_error(model, positions, frequencies):
    """The largest error in the cos and sin that reach the kernel."""
    with kernel_calls() as calls:
        model(tokens(1, len(positions)), position_ids=torch.tensor([positions]))
    truth = oracle.cos_sin([[p] for p in positions], frequencies)
    tables = (calls[0].kwargs[name][0].double().numpy() for name in ("cos", "sin"))
    return max(np.abs(ours - true).max() for ours, true in zip(tables, truth, strict=True))


@pytest.mark.parametrize("kind", SCALINGS)
def test_a_scaling_gives_the_stock_logits_on_both_sides_of_its_trained_length(kind):
    model = scaled_model(kind)
    starts = (0, 4, 5, 20)  # with 12 tokens: lengths 12, 16, 17 and 32
    stock = [outputs(model, start) for start in starts]
    hf.patch(model)
    for start, expected in zip(starts, stock, strict=True):
        assert distance(outputs(model, start), expected) < 1e-5


def test_dynamic_ntk_forgets_an_earlier_longer_call():
    expected = outputs(scaled_model("dynamic"), 20)
    model = scaled_model("dynamic")
    hf.patch(model)
    outputs(model, 1000)
    assert distance(outputs(model, 20), expected) < 1e-5


def test_dynamic_ntk_is_exact_far_out():
    model = scaled_model("dynamic")
    hf.patch(model)
    base = 10000 * (oracle.mp.mpf(2) * 2**31 / 16 - 1) ** (oracle.mp.mpf(32) / 30)
    assert table_error(model, FAR, oracle.ladder(base, 16)) < 1e-6


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_checking_a_model_leaves_its_own_frequencies_alone(kind):
    model = scaled_model(kind)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    hf.patch(model)
    assert all(torch.equal(buffer, before[name]) for name, buffer in model.named_buffers())


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_scaling_that_depends_on_the_length_compiles_to_one_graph(kind):
    model = scaled_model(kind)
    stock = {start: outputs(model, start) for start in (0, 20)}
    hf.patch(model)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for start, expected in stock.items():
        assert distance(outputs(compiled, start), expected) < 1e-5
    assert len(graphs) == 1
    assert not any("item" in str(node.target).split("get")[0] for node in graphs[0].graph.nodes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", ["cast, patch", "patch, cast", "cast, cast back, patch"])
def test_a_cast_to_half_precision_does_not_round_the_angles(dtype, order):
    model = small_model()
    steps = {"cast": lambda: model.to(dtype), "cast back": model.float, "patch": lambda: hf.patch(model)}
    for step in order.split(", "):
        steps[step]()
    assert table_error(model, FAR, oracle.ladder(10000, 16)) < 1e-6
    assert outputs(model).dtype == model.dtype


def test_a_float64_model_gets_float64_angles():
    model = small_model()
    hf.patch(model)
    assert table_error(model.double(), [1, 1000], oracle.ladder(10000, 16)) < 2e-12


def test_in_bfloat16_the_patched_model_is_nearer_to_float32_than_the_stock_one():
    model = small_model().bfloat16()
    reference = small_model()
    reference.load_state_dict(model.state_dict())
    ids = tokens(1, 1024)  # over a few tokens, the rounding of the other layers hides that of the frequencies
    truth, stock = outputs(reference, 1000, ids), outputs(model, 1000, ids)
    hf.patch(model)
    assert (outputs(model, 1000, ids) - truth).norm() < (stock - truth).norm()


@pytest.mark.parametrize("family", ["llama", "qwen3", "deepseek_v3"])
def test_autocast_rounds_no_more_than_in_the_stock_model(family):
    model = small_model(family, first_k_dense_replace=4)
    truth = outputs(model)
    with torch.autocast("cpu", torch.bfloat16):
        stock = outputs(model)
        hf.patch(model)
        patched = outputs(model)
    assert (patched - truth).norm() < 1.5 * (stock - truth).norm()


def test_a_model_patched_on_the_meta_device_is_right_once_it_has_weights():
    source = small_model()
    with torch.device("meta"):
        model = type(source)(source.config).eval()
        hf.patch(model)
    model.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert distance(outputs(model), outputs(source)) < 1e-5
