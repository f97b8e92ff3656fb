import numpy as np
import pytest

from tests.cli.running import DYNAMIC, GEMMA, LLAMA3, QWEN_VL, SMOLLM3, UNKNOWN, folder, refusal, run
from tests.configs.gguf_files import write
from tests.diagnosis.ports import peer_frequencies


def llama3_divisors():
    """From the float32 frequencies of transformers, as inexact as a converter's."""
    return peer_frequencies(16)[0] / peer_frequencies(16, **LLAMA3)[0]


def test_a_gguf_conversion_is_alike_and_its_pairing_is_explained(tmp_path):
    converted = write(tmp_path, tensors={"rope_freqs": llama3_divisors().astype(np.float32)})
    sources = [folder(tmp_path, rope_scaling=LLAMA3), converted]
    for a, b in (sources, sources[::-1]):
        status, out, _ = run("diff", a, b)
        assert status == 0
        assert "rotate alike" in out
        assert f"permuted the q and k weights of {converted}" in out


def test_a_conversion_that_lost_its_divisors_differs(tmp_path):
    status, out, _ = run("diff", folder(tmp_path, rope_scaling=LLAMA3), write(tmp_path))
    assert status == 1
    assert "scaling: Llama3(factor=8.0" in out
    assert "frequencies: pairs 4-7 differ" in out
    assert "pairing:" not in out


def test_one_miscomputed_divisor_is_found(tmp_path):
    divisors = (llama3_divisors() * np.where(np.arange(8) == 4, 1.001, 1)).astype(np.float32)
    status, out, _ = run(
        "diff", folder(tmp_path, rope_scaling=LLAMA3), write(tmp_path, tensors={"rope_freqs": divisors})
    )
    assert (status, "pairs 4 differ" in out) == (1, True)


def test_a_pairing_that_no_converter_explains_differs(tmp_path):
    status, out, _ = run("diff", folder(tmp_path, model_type="cohere", rope_theta=1e4), write(tmp_path, "qwen2"))
    assert (status, out.splitlines()[1:]) == (1, ["  pairing: adjacent against half"])


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("a", "b", "line"),
    [
        ({}, {"rope_theta": 10001}, "base: 10,000 against 10,001"),
        ({}, {"head_dim": 32}, "rotated: features 0-15 of 16 against features 0-31 of 32"),
        ({}, QWEN_VL, "axes: none against Sections(pairs=(2, 3, 3))"),
        ({}, SMOLLM3, "layer 3: RoPE against none"),
        ({"num_hidden_layers": 40}, SMOLLM3, "layer 3: RoPE against none"),
        ({}, {"rope_scaling": DYNAMIC}, "(at 4,097 tokens)"),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"attention_factor": 1}}, "factor: 1.138629 against 1"),
        (GEMMA, GEMMA | {"rope_scaling": None}, "layers 5, 11: scaling: Linear(factor=8.0) against none"),
        (GEMMA, GEMMA | {"num_hidden_layers": 18}, "layers: 12 against 18"),
    ],
)
def test_each_difference_is_named(tmp_path, a, b, line):
    status, out, _ = run("diff", folder(tmp_path, "a", **a), folder(tmp_path, "b", **b))
    assert status == 1
    assert any(printed.endswith(line) for printed in out.splitlines()), out


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({}, {"num_hidden_layers": 80, "max_position_embeddings": 128}),
        ({}, {"rope_scaling": {"rope_type": "linear", "factor": 1.0}}),
        ({"rope_scaling": DYNAMIC}, {"rope_scaling": DYNAMIC}),
        (SMOLLM3, SMOLLM3),
    ],
)
def test_what_does_not_change_the_rotation_is_alike(tmp_path, a, b):
    status, out, _ = run("diff", folder(tmp_path, "a", **a), folder(tmp_path, "b", **b))
    assert (status, out.endswith("rotate alike\n")) == (0, True)


def test_pairing_goes_only_to_the_source_that_needs_it(tmp_path):
    sources = folder(tmp_path, "a"), folder(tmp_path, "b", **UNKNOWN)
    assert "--pairing" in refusal("diff", *sources)
    assert [run("diff", *sources, "--pairing", pairing).status for pairing in ("half", "adjacent")] == [0, 1]


def test_each_override_goes_only_where_it_is_needed_and_an_unused_one_is_named(tmp_path):
    needs_both, needs_pairing = folder(tmp_path, "a", **UNKNOWN, head_dim=None), folder(tmp_path, "b", **UNKNOWN)
    status, out, _ = run("diff", needs_both, needs_pairing, "--pairing", "half", "--head-dim", 32, "--base", 5)
    assert (status, "features 0-31 of 32 against features 0-15 of 16" in out) == (1, True)
    assert "--base was not used" in out
