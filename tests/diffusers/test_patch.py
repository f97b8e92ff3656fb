"""Patched diffusion transformers, small and random, against diffusers' own code."""

import copy
import functools
import pickle
from contextlib import ExitStack
from unittest import mock

import diffusers
import peft
import pytest
import torch
from accelerate import cpu_offload
from diffusers.models.transformers import transformer_flux, transformer_flux2
from torch.utils._pytree import tree_leaves, tree_map_only

import ropekit
from ropekit import Rope
from ropekit.diffusers import PatchError, patch, unpatch
from tests.configs.small_diffusers import CHANNELS, FEATURES, small_transformer
from tests.hf.small import distance, sharpen
from tests.hf.spy import fused_norms, kernel_calls
from tests.norm_changes import CHANGES, largest_difference, output_and_gradients

FLUX, FLUX2, QWEN = "FluxTransformer2DModel", "Flux2Transformer2DModel", "QwenImageTransformer2DModel"
WAN, HUNYUAN, Z_IMAGE = "WanTransformer3DModel", "HunyuanVideoTransformer3DModel", "ZImageTransformer2DModel"
MAIN = [FLUX, FLUX2, QWEN, WAN, HUNYUAN, Z_IMAGE]
RELATIVES = """BriaFiboTransformer2DModel BriaTransformer2DModel ChromaTransformer2DModel FluxControlNetModel
HunyuanImageTransformer2DModel HunyuanVideo15Transformer3DModel LongCatImageTransformer2DModel
OvisImageTransformer2DModel QwenImageControlNetModel SkyReelsV2Transformer3DModel WanVACETransformer3DModel"""
ALL = MAIN + RELATIVES.split()
ROUNDING = 2e-5


@functools.cache
def shared(name):
    small = small_transformer(name)
    torch.manual_seed(0)
    sharpen(small.model)
    if "timestep" in small.inputs:
        small.inputs["timestep"] = small.inputs["timestep"].float()
    return small


def fresh(name=FLUX):
    return copy.deepcopy(shared(name).model)


def run(model, name=FLUX, dtype=torch.float32, **more):
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, shared(name).inputs)
    leaves = tree_leaves(model(**inputs | more, return_dict=False))
    return torch.cat([leaf.flatten() for leaf in leaves if isinstance(leaf, torch.Tensor)])


def results(model, name=FLUX):
    return output_and_gradients(model, lambda model: run(model, name))


@functools.cache
@torch.enable_grad()
def stock_results(name=FLUX):
    return results(fresh(name), name)


def processors(model):
    return [module.processor for module in model.modules() if hasattr(module, "set_processor")]


@pytest.mark.parametrize("name", ALL)
def test_a_transformer_fuses_its_norms_and_keeps_its_outputs_and_gradients(name):
    model, stock = fresh(name), stock_results(name)
    before = processors(model)
    report = patch(model)
    assert (report.ropes, report.left) == ((Rope.from_config(model),), ())
    with kernel_calls() as calls:
        assert largest_difference(results(model, name), stock) < ROUNDING
    assert len(calls) == len(report.norms) > 0
    assert {id(norm.weight) for norm in fused_norms(calls)} == {id(model.get_submodule(n).weight) for n in report.norms}
    with torch.inference_mode():
        assert distance(run(model, name), stock["output"]) < ROUNDING
    assert patch(model) == report
    unpatch(model)
    assert processors(model) == before


def test_flux_2_caches_the_same_keys_for_its_reference_images():
    def steps(model):
        first, cache = model(**shared(FLUX2).inputs, kv_cache_mode="extract", num_ref_tokens=4, return_dict=False)
        return torch.cat((first.flatten(), run(model, FLUX2, kv_cache_mode="cached", kv_cache=cache)))

    model = fresh(FLUX2)
    model.transformer_blocks[0].attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
    model.single_transformer_blocks[0].attn.set_processor(transformer_flux2.Flux2KVParallelSelfAttnProcessor())
    with torch.no_grad(), kernel_calls() as calls:
        stock = steps(model)
        assert len(patch(model).fused) == 2
        calls.clear()
        assert distance(steps(model), stock) < ROUNDING
    assert len(calls) == 12


def test_the_report_names_what_changed():
    report = ropekit.diffusers.patch(fresh(WAN))
    assert type(report) is ropekit.hf.Report
    assert (report.exact, report.fused) == ((), ("blocks.0.attn1",))
    assert report.norms == ("blocks.0.attn1.norm_q", "blocks.0.attn1.norm_k")
    assert str(report).startswith("The model's own angles; fused kernel in 1 modules; 2 QK norms fused.\n  Rope(")


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_near_to_float32_as_in_the_stock_model(name, autocast):
    model, dtype = (fresh(name), torch.float32) if autocast else (fresh(name).bfloat16(), torch.bfloat16)
    truth = stock_results(name)["output"]
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        stock = run(model, name, dtype)  # Flux's ids are bfloat16 too, as its pipeline makes them
        patch(model)
        patched = run(model, name, dtype)
    assert patched.dtype == stock.dtype
    assert (patched - truth).norm() < 1.5 * (stock - truth).norm()


def test_z_image_takes_a_batch_of_different_sizes_and_needs_no_qk_norm():
    model = sharpen(small_transformer(Z_IMAGE, qk_norm=False).model)
    images = [torch.randn(CHANNELS, 1, 8, columns) for columns in (12, 20)]
    inputs = {"x": images, "t": torch.ones(2), "cap_feats": [torch.randn(n, FEATURES) for n in (3, 40)]}
    stock = run(model, Z_IMAGE, **inputs)
    report = patch(model)
    assert (len(report.fused), report.norms) == (3, ())
    assert distance(run(model, Z_IMAGE, **inputs), stock) < ROUNDING


def test_other_models_are_unchanged_even_if_they_share_a_processor():
    model, other, processor = fresh(), fresh(), transformer_flux.FluxAttnProcessor()
    for each in (model, other):
        each.set_attn_processor(processor)
    patch(model)
    with kernel_calls() as calls:
        assert torch.equal(run(other), stock_results()["output"])
    assert not calls
    assert list(model.state_dict()) == list(other.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(duplicate):
    model = fresh()
    patch(model)
    twin = duplicate(model)
    unpatch(model)
    run(twin)  # compares the processors of a pickle
    with kernel_calls() as calls:
        assert distance(run(twin), run(model)) < ROUNDING
    assert len(calls) == 6
    unpatch(twin)
    assert {type(processor) for processor in processors(twin)} == {transformer_flux.FluxAttnProcessor}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_a_change_to_a_norm_module_takes_effect_before_or_after_patching(change):
    def changed_results(*steps):
        model = fresh()
        with ExitStack() as stack:
            for step in steps:
                if step == "patch":
                    assert len(patch(model).fused) == 2
                else:
                    CHANGES[change](model.transformer_blocks[0].attn, "norm_q", stack)
            return results(model)

    expected = changed_results("change")
    assert largest_difference(changed_results("change", "patch"), expected) < ROUNDING
    assert largest_difference(changed_results("patch", "change"), expected) < ROUNDING


def lora(model):
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_k", "add_k_proj"], init_lora_weights=False))


def group_offloading(model):
    cpu = torch.device("cpu")
    model.enable_group_offload(cpu, cpu, offload_type="leaf_level")


FEATURES_OF_DIFFUSERS = {
    "LoRA": lora,
    "fused projections": lambda model: model.fuse_qkv_projections(),
    "sequential offloading": lambda model: cpu_offload(model, torch.device("cpu")),
    "group offloading": group_offloading,
    "float8 storage": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
}


@pytest.mark.parametrize("order", ["enable, patch", "patch, enable"])
@pytest.mark.parametrize("feature", FEATURES_OF_DIFFUSERS)
def test_a_feature_of_diffusers_works_as_before(feature, order):
    stock, model, steps = fresh(), fresh(), {"enable": FEATURES_OF_DIFFUSERS[feature], "patch": patch}
    steps["enable"](stock)
    for step in order.split(", "):
        steps[step](model)
    with torch.no_grad(), kernel_calls() as calls:
        assert distance(run(model), run(stock)) < ROUNDING
    assert len(calls) == 6


def test_a_patched_attention_can_be_skipped_as_guiders_do():
    stock, model = fresh(Z_IMAGE), fresh(Z_IMAGE)
    patch(model)
    for each in (stock, model):
        diffusers.apply_layer_skip(each, diffusers.LayerSkipConfig([0], fqn="layers", skip_ff=False))
    assert distance(run(model, Z_IMAGE), run(stock, Z_IMAGE)) < ROUNDING


def test_lora_trains_with_gradient_checkpointing():
    stock, model = fresh(), fresh()
    patch(model)
    for each in (stock, model):
        lora(each)
        each.enable_gradient_checkpointing()
    assert largest_difference(results(model), results(stock)) < ROUNDING


@pytest.mark.parametrize("order", ["choose, patch", "patch, choose", "patch, choose, unpatch"])
def test_the_chosen_attention_back_end_is_used(order):
    model = fresh()
    steps = {"choose": lambda model: model.set_attention_backend("_native_math"), "patch": patch, "unpatch": unpatch}
    with diffusers.attention_backend("native"):  # restores the process's default, which choosing changes too
        for step in order.split(", "):
            steps[step](model)
    with mock.patch.object(
        transformer_flux, "dispatch_attention_fn", wraps=transformer_flux.dispatch_attention_fn
    ) as f:
        assert distance(run(model), stock_results()["output"]) < ROUNDING
    assert [call.kwargs["backend"] for call in f.call_args_list] == ["_native_math"] * 2


@pytest.mark.parametrize("name", [QWEN, WAN, HUNYUAN, Z_IMAGE])
def test_compiled_blocks_run_ropekit_without_a_graph_break(name):
    model, graphs = fresh(name), []
    fused = patch(model).fused
    torch.compiler.reset()
    for block in {attn.rpartition(".")[0] for attn in fused}:
        model.get_submodule(block).compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        assert distance(run(model, name), stock_results(name)["output"]) < ROUNDING
    assert graphs
    assert all("ropekit.inlined" in str(graph.graph) for graph in graphs)


def test_patching_reaches_a_whole_model_that_has_run_compiled():
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(fresh(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    run(compiled)
    patch(compiled)
    assert distance(run(compiled), stock_results()["output"]) < ROUNDING
    assert ["ropekit.inlined" in str(graph.graph) for graph in graphs] == [False, True]


def test_tables_of_the_users_own_are_used():
    stock, model = fresh(WAN), fresh(WAN)
    patch(model)
    for each in (stock, model):
        each.rope.register_forward_hook(lambda module, x, tables: (tables[0], -tables[1]))
    assert distance(run(model, WAN), run(stock, WAN)) < ROUNDING < distance(run(stock, WAN), run(fresh(WAN), WAN)) / 100


def test_tables_that_give_a_pair_two_angles_go_to_the_stock_code():
    def edit(module, x, tables):
        tables[0][:, 1::2] = 0.5

    stock, model = fresh(), fresh()
    patch(model)
    for each in (stock, model):
        each.pos_embed.register_forward_hook(edit)
    assert torch.equal(run(model), run(stock))


@pytest.mark.parametrize("pickled", [False, True])
def test_a_rotation_that_is_replaced_after_patching_takes_effect(pickled, monkeypatch):
    model, own = fresh(), transformer_flux.apply_rotary_emb
    patch(model)
    stored = pickle.dumps(model)
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda *args, **kwargs: 2 * own(*args, **kwargs))
    with pytest.warns(UserWarning, match="loaded without its ropekit patch") if pickled else ExitStack():
        assert torch.equal(run(pickle.loads(stored) if pickled else model), run(fresh()))


def test_an_attention_function_that_is_replaced_after_patching_takes_effect_and_keeps_the_kernel(monkeypatch):
    model, own = fresh(), transformer_flux.dispatch_attention_fn
    patch(model)
    monkeypatch.setattr(transformer_flux, "dispatch_attention_fn", lambda *args, **kwargs: 2 * own(*args, **kwargs))
    with kernel_calls() as calls:
        assert distance(run(model), run(fresh())) < ROUNDING
    assert calls


def test_no_tables_and_tables_that_broadcast_go_to_the_stock_code():
    model, x = fresh(), torch.randn(1, 5, 64)
    attn = model.single_transformer_blocks[0].attn
    cases = [None, model.pos_embed(torch.ones(1, 3))]
    stock = [attn(x, image_rotary_emb=tables) for tables in cases]
    patch(model)
    assert all(torch.equal(attn(x, image_rotary_emb=tables), y) for tables, y in zip(cases, stock, strict=True))


class Doubled(transformer_flux.FluxAttnProcessor):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None):
        return 2 * super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


@pytest.mark.parametrize("make", [Doubled, lambda: transformer_flux.FluxIPAdapterAttnProcessor(64, 8)])
def test_an_unknown_processor_is_left_alone_and_reported(make):
    model, processor = fresh(), make()
    model.single_transformer_blocks[0].attn.set_processor(processor)
    stock, report = run(model), patch(model)
    assert report.fused == ("transformer_blocks.0.attn",)
    assert (
        f"{type(processor).__name__} is not a known processor" in dict(report.left)["single_transformer_blocks.0.attn"]
    )
    assert distance(run(model), stock) < ROUNDING
    unpatch(model)
    assert model.single_transformer_blocks[0].attn.processor is processor


def test_a_processor_that_the_kernel_does_not_reproduce_is_left(monkeypatch):
    own = transformer_flux.apply_rotary_emb
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda *args, **kwargs: 1.01 * own(*args, **kwargs))
    report = patch(fresh())
    assert report.fused == ()
    assert str(report).endswith("and 1 more, since the kernel does not reproduce FluxAttnProcessor.")


def test_code_put_on_the_stock_class_is_run_as_it_is(monkeypatch):
    model, own = fresh(), transformer_flux.FluxAttnProcessor.__call__
    patch(model)
    seen = []
    monkeypatch.setattr(transformer_flux.FluxAttnProcessor, "__call__", lambda *a: seen.append(a[-1]) or own(*a))
    assert torch.equal(run(model), stock_results()["output"])
    assert [len(tables) for tables in seen] == [2, 2]
    assert "runs code from outside diffusers" in str(patch(fresh()))


def test_a_model_without_rope_is_refused():
    with pytest.raises(PatchError, match="no RoPE"):
        patch(diffusers.DiTTransformer2DModel(num_attention_heads=1, attention_head_dim=8, num_layers=1))


def test_a_whole_pipeline_gives_the_stock_image():
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(latent_channels=1, block_out_channels=(4,), norm_num_groups=1, shift_factor=0.1)
    pipeline = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, *[None] * 4, fresh())
    pipeline.set_progress_bar_config(disable=True)
    prompt = torch.randn(2, 3, FEATURES)

    def image(dtype):
        embeds = {"prompt_embeds": prompt.to(dtype), "pooled_prompt_embeds": prompt[:, 0].to(dtype)}
        options = {"height": 8, "width": 12, "num_inference_steps": 3, "output_type": "pt"}
        return copy.deepcopy(pipeline).to(dtype)(**embeds, **options, latents=latents.to(dtype)).images

    latents = torch.randn(2, 24, CHANNELS)
    stock, stock_half = image(torch.float32), image(torch.bfloat16)
    with pytest.raises(TypeError, match=r"pipeline\.transformer.*got FluxPipeline"):
        patch(pipeline)
    patch(pipeline.transformer)
    with kernel_calls() as calls:
        assert distance(image(torch.float32), stock) < ROUNDING
        assert (image(torch.bfloat16) - stock).norm() < 1.5 * (stock_half - stock).norm()
    assert len(calls) == 2 * 3 * 6
