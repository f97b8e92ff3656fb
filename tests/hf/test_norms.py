"""The QK norm that `patch` fuses with the rotation."""

import copy
import functools
import pickle
from contextlib import ExitStack

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers.models.qwen3 import modeling_qwen3

from ropekit import hf
from tests.hf.small import distance, outputs, small_model, tokens
from tests.hf.spy import fused_norms, kernel_calls
from tests.norm_changes import CHANGES, largest_difference, output_and_gradients

SETTINGS = {
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "glm4_moe": {"use_qk_norm": True},
    "olmo2": {"num_attention_heads": 4},  # more heads of queries than of keys
    "olmo3": {"num_key_value_heads": 1},
}
ROUNDING = 1e-5


@functools.cache
def stock_model(family="qwen3"):
    model = small_model(family, num_hidden_layers=2, **SETTINGS.get(family, {}))
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model


@pytest.fixture
def model():
    return copy.deepcopy(stock_model())


def results(model):
    return output_and_gradients(model, lambda model: model(tokens(), use_cache=False)[0])


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3_moe", "qwen3_vl_text", "gemma3_text", "olmo2", "olmo3", "glm4_moe", "minimax_m2"]
)
def test_a_familys_norms_are_fused_and_keep_their_outputs_and_gradients(family):
    model = copy.deepcopy(stock_model(family))
    stock = results(model)
    report = hf.patch(model)
    assert report.norms == tuple(f"{name}.{norm}" for name in report.fused for norm in ("q_norm", "k_norm"))
    assert "fused kernel in 2 modules; 4 QK norms fused." in str(report)
    with kernel_calls() as calls:
        assert largest_difference(results(model), stock) < ROUNDING
    assert [id(norm.weight) for norm in fused_norms(calls)] == [id(model.get_submodule(n).weight) for n in report.norms]
    hf.unpatch(model)
    assert largest_difference(results(model), stock) == 0


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("hunyuan_v1_dense", id="the norm follows the rotation"),
        pytest.param("persimmon", id="it is a LayerNorm"),
        pytest.param("deepseek_v3", id="a projection follows the norm"),
        pytest.param("muse_glimmer_text", id="the queries are scaled after it"),
    ],
)
def test_other_norms_are_not_fused(family):
    model = copy.deepcopy(stock_model(family))
    report = hf.patch(model)
    with kernel_calls() as calls:
        outputs(model)
    assert calls
    assert (report.norms, fused_norms(calls)) == ((), [])


def test_a_call_without_tables_gets_the_norm_alone():
    stock, model = (copy.deepcopy(stock_model("ergo")) for _ in range(2))
    attention = hf.patch(model).norms[0].rpartition(".")[0]
    arguments = {"hidden_states": torch.randn(1, 3, 64), "position_embeddings": None, "attention_mask": None}
    assert torch.equal(*(each.get_submodule(attention)(**arguments)[0] for each in (stock, model)))


def test_a_layer_without_rope_keeps_its_norm_even_if_it_becomes_one_after_patching():
    stock = small_model("exaone4")
    model = copy.deepcopy(stock)
    assert {name.split(".")[2] for name in hf.patch(model).norms} == {"0", "1", "2"}
    for each in (stock, model):
        each.model.layers[0].self_attn.is_sliding = False
    with kernel_calls() as calls:
        assert distance(model(tokens()).logits, stock(tokens()).logits) < ROUNDING
    assert len(fused_norms(calls)) == 4


@pytest.mark.parametrize("order", ["clip, patch", "patch, clip"])
@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_a_norm_whose_result_is_clipped_is_not_fused_even_if_nothing_reaches_the_limit(order, limit):
    stock, model = (copy.deepcopy(stock_model("olmoe")) for _ in range(2))
    stock.config.clip_qkv = limit
    for step in order.split(", "):
        hf.patch(model) if step == "patch" else setattr(model.config, "clip_qkv", limit)
    with kernel_calls() as calls:
        assert distance(outputs(model), outputs(stock)) < ROUNDING
    assert (len(calls), fused_norms(calls)) == (2, [])


@pytest.mark.parametrize("order", ["change, patch", "patch, change"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_a_change_to_a_norm_module_takes_effect(change, order):
    def changed_results(steps):
        model = copy.deepcopy(stock_model())
        with ExitStack() as stack:
            for step in steps:
                if step == "patch":
                    hf.patch(model)
                    outputs(model)
                else:
                    CHANGES[change](model.model.layers[1].self_attn, "q_norm", stack)
            return results(model)

    expected, unchanged = changed_results(["change"]), results(copy.deepcopy(stock_model()))
    assert max(distance(expected[name], unchanged[name]) for name in expected.keys() & unchanged.keys()) > 1e-2
    assert largest_difference(changed_results(order.split(", ")), expected) < ROUNDING


def test_a_hooked_norm_is_not_reported_and_is_fused_once_the_hook_is_gone(model):
    seen = []
    hook = model.model.layers[0].self_attn.k_norm.register_forward_hook(lambda *_: seen.append(1))
    assert len(hf.patch(model).norms) == 3
    with kernel_calls() as calls:
        outputs(model)
        hook.remove()
        outputs(model)
    assert (len(seen), len(fused_norms(calls))) == (1, 3 + 4)


def test_a_norm_called_from_outside_returns_a_tensor(model):
    hf.patch(model)
    norm, x = model.model.layers[0].self_attn.q_norm, torch.randn(2, 32)
    assert type(norm) is modeling_qwen3.Qwen3RMSNorm
    assert torch.equal(norm(x), stock_model().model.layers[0].self_attn.q_norm(x))


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    dist.init_process_group("gloo", f"file://{tmp_path_factory.mktemp('ranks')}/store", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("order", ["shard, patch", "patch, shard"])
def test_sharded_norms_get_their_gradients(model, mesh, order):
    def shard():
        for module in (model.model.layers[0].self_attn.q_norm, *model.model.layers, model):
            fully_shard(module, mesh=mesh)

    stock = results(model)
    for step in order.split(", "):
        shard() if step == "shard" else hf.patch(model)
    with kernel_calls() as calls:
        sharded = {name: x if name == "output" else x.full_tensor() for name, x in results(model).items()}
    assert largest_difference(sharded, stock) < ROUNDING
    assert len(fused_norms(calls)) == 3  # a layer gathers its weights before it runs; the lone norm does so when called


@pytest.mark.parametrize("order", ["adapt, patch", "patch, adapt"])
def test_lora_trains_as_before_beside_a_norm_that_peft_wraps(model, order):
    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["q_proj", "k_proj"], modules_to_save=["k_norm"], init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    stock = results(adapt(copy.deepcopy(model)))
    assert any("k_norm" in name for name in stock)
    if order == "patch, adapt":
        hf.patch(model)
    model = adapt(model)
    if order == "adapt, patch":
        assert len(hf.patch(model).norms) == 2
    with kernel_calls() as calls:
        assert largest_difference(results(model), stock) < ROUNDING
    assert len(fused_norms(calls)) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_stock_gradients(model, reentrant):
    stock = results(model)
    hf.patch(model)
    model.train().gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert largest_difference(results(model), stock) < ROUNDING


def test_a_state_dict_has_the_stock_keys_and_loading_one_reaches_the_kernel(model):
    other = small_model("qwen3", num_hidden_layers=2)
    hf.patch(model)
    outputs(model)
    assert list(model.state_dict()) == list(other.state_dict())
    model.load_state_dict(other.state_dict(), assign=True)
    assert distance(outputs(model), outputs(other)) < ROUNDING


def test_a_pickle_keeps_the_norms_fused(model):
    hf.patch(model)
    outputs(model)
    twin = pickle.loads(pickle.dumps(model))
    with kernel_calls() as calls:
        assert distance(outputs(twin), outputs(stock_model())) < ROUNDING
    assert len(fused_norms(calls)) == 4


def test_a_model_patched_on_the_meta_device_fuses_its_norms(model):
    assert len(hf.patch(model.to("meta")).norms) == 4
    model.load_state_dict(stock_model().state_dict(), assign=True)
    assert distance(outputs(model), outputs(stock_model())) < ROUNDING


def test_a_compiled_model_has_one_graph_and_runs_a_norms_hook(model):
    stock = copy.deepcopy(model)
    hf.patch(model)
    for each in (stock, model):
        each.model.layers[0].self_attn.q_norm.register_forward_hook(lambda module, x, y: 2 * y)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert distance(outputs(compiled), outputs(stock)) < ROUNDING


def test_in_bfloat16_the_fused_norm_is_nearer_to_float32_than_the_stock_one(model):
    truth = outputs(copy.deepcopy(model).bfloat16().float())
    stock = outputs(model.bfloat16())
    hf.patch(model)
    with torch.inference_mode(), kernel_calls() as calls:
        assert (outputs(model) - truth).norm() < (stock - truth).norm()
    assert len(fused_norms(calls)) == 4
