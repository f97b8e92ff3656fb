"""Vision towers, alone and inside a larger model, against their own stock code."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

from ropekit import Rope, hf
from tests import oracle
from tests.configs.small_towers import rotary_towers, small_config, small_tower
from tests.hf.small import distance, sharpen, small_vision_model
from tests.hf.spy import fused_norms, kernel_calls
from tests.norm_changes import largest_difference, output_and_gradients

MEMORY_ATTENTION = ["edgetam_video", "sam2_video", "sam3_tracker_video"]
NO_ROPE_OF_OURS = ["lightglue", "vjepa2"]
OWN_TABLES = ["dinov3_vit", "efficientloftr", "eomt_dinov3", "llama4_vision_model", "sapiens2"]
LEARNED_ANGLES = ["llava_onevision1_5_vision", "mlcd", "mlcd_vision_model"]
"""In training their tables need a gradient for each of a pair's two columns, which only their own code gives."""
WITH_QK_NORM = """dots3_note_vision_encoder gemma4_vision glm5_next_vision glm_ocr_vision lfm3_vl_vision
pe_video_encoder sapiens2"""
ROUNDING = 2e-5


def tower(model_type):
    small = small_tower(model_type)
    torch.manual_seed(0)
    return sharpen(small.model), small.inputs  # which also gives class tokens learned angles other than 0


def output(model, inputs):
    inputs = {
        name: x.to(model.dtype) if torch.is_floating_point(torch.as_tensor(x)) else x for name, x in inputs.items()
    }
    return tree_leaves(model(**inputs))[0]


def classes(model):
    return [type(module) for module in model.modules()]


@pytest.mark.parametrize("model_type", sorted(set(rotary_towers()) - {*MEMORY_ATTENTION, *NO_ROPE_OF_OURS}))
def test_a_tower_runs_the_kernel_and_keeps_its_outputs_and_gradients(model_type):
    model, inputs = tower(model_type)
    before, stock = classes(model), output_and_gradients(model, lambda model: output(model, inputs))
    report, layer = hf.patch(model), 2 if model_type == "lfm3_vl_vision" else None  # its others are convolutions
    assert (report.ropes, report.left, report.custom) == ((Rope.from_config(model.config, layer=layer),), (), ())
    assert bool(report.exact) == (model_type not in OWN_TABLES)
    assert bool(report.norms) == (model_type in WITH_QK_NORM.split())
    with kernel_calls() as calls:
        assert largest_difference(output_and_gradients(model, lambda model: output(model, inputs)), stock) < ROUNDING
    assert bool(calls) == (model_type not in LEARNED_ANGLES)
    assert len(fused_norms(calls)) == len(report.norms)
    with torch.no_grad(), kernel_calls() as calls:
        assert distance(output(model, inputs), stock["output"]) < ROUNDING
    assert calls
    hf.unpatch(model)
    assert classes(model) == before


@pytest.mark.parametrize("model_type", MEMORY_ATTENTION)
def test_the_memory_attention_of_sam_gets_exact_angles_alone(model_type):
    small = small_tower(model_type)
    model = transformers.PreTrainedModel(small_config(model_type))
    model.memory_attention = sharpen(small.model)
    stock = small.model(**small.inputs)
    report = hf.patch(model)
    assert (report.exact, report.fused) == (("memory_attention.rotary_emb",), ())
    reason = "unusual inputs" if model_type == "edgetam_video" else "does not reproduce apply_rotary_pos_emb_2d"
    assert reason in report.note
    assert distance(small.model(**small.inputs), stock) < ROUNDING


@pytest.mark.parametrize("model_type", ["pixtral", "qwen2_vl_vision", "gemma4_vision", "sam3_vit_model", "dinov3_vit"])
def test_a_tower_in_bfloat16_is_as_near_to_float32_as_the_stock_one(model_type):
    model, inputs = tower(model_type)
    truth = output(model, inputs)
    stock = output(model.bfloat16(), inputs)
    hf.patch(model)
    with kernel_calls() as calls:
        patched = output(model, inputs)
    assert calls
    assert patched.dtype == stock.dtype
    assert (patched - truth).norm() < 1.5 * (stock - truth).norm()


def test_a_cast_does_not_round_a_towers_angles():
    model, _ = tower("qwen2_vl_vision")
    hf.patch(model.bfloat16())
    coords = [[0, 1], [500, 70_000]]
    cos, sin = model.rotary_emb(torch.zeros(1).bfloat16(), torch.tensor(coords))
    truth = oracle.cos_sin([[row] * 8 + [column] * 8 for row, column in coords], [*oracle.ladder(10000, 8)] * 2)
    assert np.abs(np.stack((cos[:, :16], sin[:, 16:])) - np.stack(truth)).max() < 1e-6


@pytest.mark.parametrize("model_type", ["pixtral", "gemma4_vision", "sapiens2", "llama4_vision_model"])
def test_a_pickled_tower_is_patched_and_compiles_to_one_graph(model_type):
    model, inputs = tower(model_type)
    attention = hf.patch(copy.deepcopy(model)).fused[0]
    stock = output(model, inputs)
    hf.patch(model)
    twin, graphs = pickle.loads(pickle.dumps(model)), []
    torch.compiler.reset()
    for name, module in twin.named_modules():
        if name == attention or name.endswith("rotary_emb"):
            module.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        assert distance(output(twin, inputs), stock) < ROUNDING
    assert "ropekit.inlined" in str(graphs[-1].graph)


def test_dinov3_still_jitters_its_coordinates_in_training():
    model, inputs = tower("dinov3_vit")
    steady, twin = output(model, inputs), copy.deepcopy(model)
    hf.patch(twin)
    jittered = []
    for each in (model, twin):
        torch.manual_seed(1)
        jittered.append(output(each.train(), inputs))
    assert distance(*jittered) < ROUNDING < distance(jittered[0], steady) / 100


def with_an_image(model):
    ids = torch.tensor([[5, 0, 2, 2, 2, 2, 2, 2, 7, 8]])
    pixels = torch.randn(24, 24, generator=torch.Generator().manual_seed(0))
    grid = torch.tensor([[1, 4, 6]])
    return model(ids, mm_token_type_ids=(ids == 2).int(), pixel_values=pixels, image_grid_thw=grid).logits


def test_the_tower_of_a_larger_model_is_patched_and_reported_after_the_text_layers():
    model = small_vision_model()
    stock = with_an_image(model)
    report = hf.patch(model)
    assert report.exact == ("model.language_model.rotary_emb", "model.visual.rotary_emb")
    assert report.ropes == (Rope.from_config(model.config), Rope.from_config(model.config, part="vision"))
    assert (report.fused[-1], report.left) == ("model.visual.blocks.0.attn", ())
    with kernel_calls() as calls:
        assert distance(with_an_image(model), stock) < ROUNDING
    assert len(calls) == 5
    assert hf.patch(model) == report


def own_rotary_class(visual):
    visual.rotary_emb.__class__ = type("MyRotaryEmbedding", (type(visual.rotary_emb),), {})


def forward_on_instance(visual):
    own = visual.blocks[0].attn.forward
    visual.blocks[0].attn.forward = lambda *args, **kwargs: own(*args, **kwargs)


def learned(visual):
    visual.rotary_emb.inv_freq = torch.nn.Parameter(visual.rotary_emb.inv_freq)


DOUBTS = {
    "gives other angles": lambda visual: visual.rotary_emb.inv_freq[-1:].mul_(1.001),
    "cannot be read from its config": lambda visual: visual.config.rope_parameters.update(rope_type="unheard of"),
    "runs code from outside transformers": own_rotary_class,
    "has a forward set on the instance": forward_on_instance,
    "has learned weights": learned,
}


@pytest.mark.parametrize("reason", DOUBTS)
def test_a_tower_that_cannot_be_verified_is_left_and_reported_or_if_alone_refused(reason):
    model = small_vision_model()
    DOUBTS[reason](model.model.visual)
    stock, before = with_an_image(model), classes(model.model.visual)
    report = hf.patch(model)
    assert (report.exact, len(report.fused)) == (("model.language_model.rotary_emb",), 4)
    assert reason in dict(report.left)["model.visual"]
    assert "\n  Not fused: model.visual, since " in str(report)
    assert classes(model.model.visual) == before
    assert distance(with_an_image(model), stock) < ROUNDING
    with pytest.raises(hf.PatchError, match=reason):
        hf.patch(model.model.visual)


def test_a_backbone_is_patched_inside_a_model_that_has_no_text_layers():
    config = transformers.DPTConfig(
        backbone_config=small_config("dinov3_vit", out_indices=[1, 2, 3, 4], reshape_hidden_states=False),
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
    )
    report = hf.patch(transformers.DPTForDepthEstimation(config))
    assert len(report.fused) == 4
    assert all(name.startswith("backbone.") for name in report.fused)


def test_a_formula_that_is_no_rotation_is_refused():
    sizes = {"hidden_size": 48, "pred_hidden_size": 48, "num_hidden_layers": 1, "pred_num_hidden_layers": 1}
    with pytest.raises(hf.PatchError, match="not a rotation"):
        hf.patch(transformers.VJEPA2Model(transformers.VJEPA2Config(**sizes)))
