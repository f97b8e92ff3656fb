"""`ropekit check` passes right ports and names the cause in wrong ones, given what it knows of the model."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests import oracle
from tests.cli.running import DYNAMIC, GEMMA, LONGROPE, SMOLLM3, YARN, folder, refusal, run
from tests.configs.gguf_files import write
from tests.diagnosis.ports import inv_freq, llama_embedding, peer_frequencies, port
from tests.processes import ROOT

SHORT, LONG = (inv_freq(16) / LONGROPE[name] for name in ("short_factor", "long_factor"))
PLAIN = port(inv_freq(16))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(source, fn, *options, model=(), token_by_token=False):
    """Runs `fn(x, positions)` on each call of the vectors, with `x` as `(b, h, s, d)` and positions `(b, 1, s)`."""
    assert run("vectors", source, "-o", "v.npz", "--layout", "bhsd", *model).status == 0
    x, positions, calls = (np.load("v.npz")[name] for name in ("x", "positions", "calls"))
    tokens = [slice(i, i + 1) for i in range(x.shape[2])] if token_by_token else [slice(*call[:2]) for call in calls]
    np.save("y.npy", np.concatenate([fn(x[:, :, own], positions[:, None, own]) for own in tokens], 2).astype("f4"))
    status, out, err = run("check", source, "--before", "v.npz", "--after", "y.npy", "--json", *options, *model)
    found = json.loads(out or pytest.fail(err))
    assert status == {"right": 0, "wrong": 1, "cannot tell": 3}[found["verdict"]]
    return found


def transformers(rotate=apply_rotary_pos_emb, **parameters):
    module = llama_embedding(16, 4096, **parameters)

    def fn(x, positions):
        x = torch.tensor(x)
        return rotate(x, x, *module(x, torch.tensor(positions[:, 0])))[0].numpy()

    return fn


@pytest.mark.parametrize("token_by_token", [False, True])
@pytest.mark.parametrize("scaling", [LONGROPE, DYNAMIC], ids=["longrope", "dynamic"])
def test_transformers_passes_on_both_sides_of_the_trained_length(tmp_path, scaling, token_by_token):
    found = report(folder(tmp_path, rope_scaling=scaling), transformers(**scaling), token_by_token=token_by_token)
    assert (found["problems"], found["positions"]) == ([], [0, 4095 if scaling is LONGROPE else 8191])


@pytest.mark.parametrize(
    ("switch", "words"),
    [
        (0, "8 tokens, it uses the frequencies for longer sequences"),
        (1023, "1024 tokens, it uses the frequencies for longer sequences"),
        (1025, "1025 tokens, it does not rescale"),
        (10**6, "1025 tokens, it does not rescale"),
    ],
)
def test_longrope_that_switches_at_another_length_fails(tmp_path, switch, words):
    def fn(x, positions):
        return port(LONG if positions.max() + 1 > switch else SHORT, magnitude=1.25)(x, positions)

    source = folder(tmp_path, rope_scaling=LONGROPE)
    found = report(source, fn)
    assert (found["kinds"], words in found["problems"][0]) == (["length"], True), found
    assert report(source, fn, "--length", 4096)["verdict"] == ("wrong" if switch else "right")


def test_the_vectors_of_release_0_2_are_still_checked_and_replaced(tmp_path):
    stored, source = ROOT / "tests/stored/vectors-0.2.safetensors", folder(tmp_path, rope_theta=5e5)
    x, positions, _ = (load_file(stored)[name] for name in ("x", "positions", "expected"))
    np.save("y.npy", oracle.rotated(x, positions[..., None]))
    right = run("check", source, "--before", stored, "--after", f"{stored}:expected", "--exact")
    assert (right.status, "No problem found at positions 0 to 8191." in right.out) == (0, True)
    assert "base is 10000, not 500000" in run("check", source, "--before", stored, "--after", "y.npy").out
    (tmp_path / "old.safetensors").write_bytes(stored.read_bytes())
    assert run("vectors", source, "-o", "old.safetensors").status == 0


def test_even_features_first_pass_only_for_the_families_that_store_them_so(tmp_path):
    fn = transformers(apply_rotary_pos_emb_interleave)
    deepseek = folder(tmp_path, "d", model_type="deepseek_v3", qk_rope_head_dim=16, rope_theta=1e4)
    found = report(deepseek, fn)
    assert (found["problems"], "even features first" in found["notes"][0]) == ([], True)
    assert report(deepseek, port(inv_freq(16), "adjacent"))["verdict"] == "right"
    assert report(deepseek, fn, model=("--base", 5e4))["kinds"] == ["base"]
    assert report(folder(tmp_path, "c", model_type="cohere", rope_theta=1e4), fn)["kinds"] == ["order"]


def test_a_port_on_permuted_weights_is_sent_to_the_gguf_file_and_passes_there(tmp_path):
    fn = port(inv_freq(16), "adjacent")
    found = report(folder(tmp_path), fn)
    assert (found["kinds"], found["notes"], "against the GGUF file" in found["problems"][0]) == (["pairing"], [], True)
    assert report(write(tmp_path), fn)["verdict"] == "right"


@pytest.mark.parametrize(
    ("changes", "layer", "fn", "words"),
    [
        (GEMMA, 0, port(inv_freq(16, 1e6) / 8), "the RoPE of layers 5, 11, and not this layer's"),
        (GEMMA, 0, port(inv_freq(16) / 8), "the scaling of layers 5, 11, which this layer does not have"),
        (SMOLLM3, 3, PLAIN, "the RoPE of layers 0-2"),
        (SMOLLM3, 0, lambda x, positions: x, "no RoPE, as is right for layer 3"),
    ],
)
def test_what_belongs_to_another_layer_is_named(tmp_path, changes, layer, fn, words):
    problems = report(folder(tmp_path, **changes), fn, model=("--layer", layer))["problems"]
    assert [words in problem for problem in problems] == [True], problems


def test_inverse_expects_the_rotation_undone(tmp_path):
    source, (frequencies, factor) = folder(tmp_path, rope_scaling=YARN), peer_frequencies(16, **YARN)
    forward, inverse = port(frequencies, magnitude=factor), port(-frequencies, magnitude=1 / factor)
    assert report(source, inverse, "--inverse")["verdict"] == "right"
    assert report(source, forward, "--inverse")["kinds"] == ["direction"]
    assert report(source, port(-frequencies, magnitude=factor), "--inverse")["kinds"] == ["magnitude"]
    assert report(source, inverse)["kinds"] == ["direction", "magnitude"]


def test_nan_gives_valid_json(tmp_path):
    found = report(folder(tmp_path), lambda x, positions: x * np.nan)
    assert (found["kinds"], found["error"]) == (["not finite"], None)


def test_a_scale_on_the_queries_is_named(tmp_path):
    parameters = YARN | {"llama_4_scaling_beta": 0.1, "rope_theta": 1e4}
    source = folder(tmp_path, model_type="ministral3", rope_parameters=parameters)
    formula = "1 + 0.1 * ln(1 + floor(p / 1024))"
    assert formula in report(source, PLAIN)["notes"][-1]
    assert formula in run("show", source).out
    assert formula in json.loads(run("show", source, "--json").out)["query_scale"]
    assert formula in run("diff", source, folder(tmp_path, "other")).out


def test_an_indexer_is_shown_and_checked(tmp_path):
    source, part = folder(tmp_path, model_type="deepseek_v32", head_dim=None), ("--part", "indexer")
    shown = json.loads(run("show", source, "--json", *part).out)
    assert (shown["part"], shown["kinds"][0]["head_dim"], shown["kinds"][0]["rotary_dim"]) == ("indexer", 128, 64)
    assert report(source, port(inv_freq(64)), model=part)["verdict"] == "right"


def test_a_head_past_the_limit_is_refused(tmp_path):
    source = folder(tmp_path, head_dim=2**16)
    np.save("x.npy", np.random.default_rng(0).normal(size=(4, 2**16)))
    assert "limit of 2,048" in refusal("check", source, "--before", "x.npy", "--after", "x.npy", "--layout", "sd")
    assert "limit of 2,048" in refusal("vectors", source, "-o", "v.npz")
