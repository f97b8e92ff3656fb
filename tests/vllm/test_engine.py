"""Whole engines, each in a process of its own, which find the plugin through its entry point."""

import copy
import json
import os
import re

import pytest
import tomllib
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.hf.hub import SMOL, pretrained
from tests.processes import ROOT, python


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    """The metadata that an installation would write stands in for one. All engines share one cache of compiled code."""
    folder = tmp_path_factory.mktemp("vllm")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (metadata := folder / f"ropekit-{project['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: ropekit\nVersion: {project['version']}\n")
    target = project["entry-points"]["vllm.general_plugins"]["ropekit"]
    (metadata / "entry_points.txt").write_text(f"[vllm.general_plugins]\nropekit = {target}\n")

    def generate(mode, **options):
        printed = python(
            "-m",
            "tests.vllm.generate",
            json.dumps(options),
            ROPEKIT_VLLM=mode,
            PYTHONPATH=os.pathsep.join([str(folder), str(ROOT / "src")]),
            VLLM_CACHE_ROOT=folder / "cache",
            VLLM_ENABLE_V1_MULTIPROCESSING=0,
            VLLM_CPU_OMP_THREADS_BIND="nobind",
            TRITON_INTERPRET=None,
        )
        workers = options.get("tensor_parallel_size", 1)
        assert re.findall(r"ropekit \((\w+)\)", printed) == ([mode] * workers if mode else [])
        return json.loads(re.search("^RESULT (.*)", printed, re.MULTILINE)[1])

    return generate


def assert_as_stock(generate, modes, **options):
    tokens, logprobs = generate(None, **options)
    for mode in modes:
        assert generate(mode, **options) == [tokens, pytest.approx(logprobs, abs=2e-3)], mode


def test_smollm2_gives_stock_vllms_tokens(generate):
    pretrained()  # skips without the hub
    assert_as_stock(generate, ["tables", "kernel"], model=SMOL, enforce_eager=True)


def test_two_layers_of_smollm2_give_stock_vllms_tokens_when_compiled(generate, tmp_path):
    model = copy.deepcopy(pretrained()[0])
    del model.model.layers[2:]
    model.config.num_hidden_layers = 2
    model.save_pretrained(tmp_path)
    assert_as_stock(generate, ["tables", "kernel"], model=str(tmp_path))


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
def test_a_small_model_gives_stock_vllms_tokens_over_two_processes(generate, tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 5000, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    assert_as_stock(generate, ["tables", "kernel"], model=str(tmp_path), enforce_eager=True, tensor_parallel_size=2)
