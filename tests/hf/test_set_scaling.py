"""`set_scaling`, against the model that transformers loads from the saved folder."""

import copy
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ropekit import Rope, hf
from ropekit.scaling import NTK, Divisors, DynamicNTK, Linear, Llama3, LongRope, Proportional, Yarn
from tests.hf.small import distance, outputs, shared_model, small_model, small_vision_model

LONGROPE = LongRope([1 + i / 16 for i in range(16)], [2.0 + i for i in range(16)], 16, factor=4)
DEEPSEEK_YARN = Yarn(40, 16, attention_factor=1.0, softmax_factor=(0.1 * math.log(40) + 1) ** 2)
CASES = [
    ("llama", Linear(4)),
    ("llama", DynamicNTK(2, 16)),
    ("llama", Yarn(4, 64)),
    ("llama", Yarn(4, 64, beta_fast=8, beta_slow=2, truncate=False, attention_factor=1.5)),
    ("llama", Llama3(8, 64, low_freq_factor=2, high_freq_factor=8)),
    ("llama", LONGROPE),
    ("llama", Proportional(0.5, factor=2)),
    ("phi3", LONGROPE),
    ("gpt_neox", Yarn(4, 64)),
    ("gpt_oss", None),
    ("deepseek_v2", DEEPSEEK_YARN),
    ("deepseek_v3", DEEPSEEK_YARN),
    ("gemma3_text", Linear(8)),
    ("granite_swa", Yarn(4, 64)),
    ("hunyuan_v1_dense", NTK(1000)),
    ("ministral3", None),
    ("qwen3_vl_text", Yarn(4, 64)),
]
STARTS = (1, 30)  # within a trained length of 16, and past it


def model_of(family="llama"):
    return copy.deepcopy(shared_model(family))


def reloaded(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def state(model):
    return model.config.to_dict(), [type(module) for module in model.modules()], outputs(model).tolist()


@pytest.mark.parametrize(("family", "scaling"), CASES, ids=lambda x: x if isinstance(x, str) else type(x).__name__)
def test_the_model_equals_one_loaded_afresh_and_the_config_reads_back(family, scaling, tmp_path):
    stock, patched = model_of(family), model_of(family)
    hf.patch(patched)
    for model in (stock, patched):
        hf.set_scaling(model, scaling)
    afresh = reloaded(stock, tmp_path)
    assert Rope.from_config(tmp_path, layer=3).scaling == scaling
    assert distance(outputs(afresh, 30), outputs(shared_model(family), 30)) > 1e-3
    for start in STARTS:
        assert torch.equal(outputs(stock, start), outputs(afresh, start))
        assert distance(outputs(patched, start), outputs(afresh, start)) < 1e-5
    if not isinstance(scaling, DynamicNTK) and family != "hunyuan_v1_dense":  # these depend on the start
        assert distance(outputs(patched, 2**24), outputs(afresh, 30)) < 1e-5
    hf.unpatch(patched)
    assert torch.equal(outputs(patched, 30), outputs(afresh, 30))


def test_a_scaling_replaces_all_that_an_earlier_one_left_behind(tmp_path):
    model = model_of()
    other_longrope = LongRope(LONGROPE.short, LONGROPE.long[::-1], 16)
    for scaling in (LONGROPE, other_longrope, DynamicNTK(2, 16), DynamicNTK(4, 16), Yarn(4, 16), None):
        hf.set_scaling(model, scaling)
        assert torch.equal(outputs(model, 30), outputs(reloaded(model, tmp_path), 30))
        outputs(model, 1000)
    assert torch.equal(outputs(model), outputs(shared_model()))


@pytest.mark.parametrize(("family", "scaling"), [("llama", Yarn(4, 2048)), ("deepseek_v3", DEEPSEEK_YARN)])
def test_none_undoes_a_scaling(family, scaling):
    model = model_of(family)
    hf.set_scaling(model, scaling)
    hf.set_scaling(model, None)
    assert state(model) == state(shared_model(family))


def test_the_config_has_the_keys_that_other_programs_read():
    model = model_of("deepseek_v3")
    hf.set_scaling(model, Yarn(40, 4096, attention_factor=1.0, softmax_factor=DEEPSEEK_YARN.softmax_factor))
    published = {"factor": 40, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 4096}
    assert model.config.rope_parameters.items() >= published.items()
    assert model.config.max_position_embeddings == 163840


def test_sliding_layers_with_their_own_parameters_stay_unscaled():
    model = model_of("gemma3_text")
    hf.set_scaling(model, Linear(8))
    assert [Rope.from_config(model.config, layer=i).scaling for i in range(4)] == [None, Linear(8)] * 2


def test_a_model_with_a_vision_tower_scales_its_text_layers(tmp_path):
    model = small_vision_model()
    before = Rope.from_config(model.config)
    hf.set_scaling(model, Yarn(4, 64))
    assert torch.equal(outputs(model, 30), outputs(reloaded(model, tmp_path), 30))
    assert Rope.from_config(tmp_path) == Rope(32, before.base, scaling=Yarn(4, 64), axes=before.axes)


def test_a_wrapped_model_keeps_its_hooks_its_mode_and_its_checkpoint_keys():
    expected, model, calls = model_of(), get_peft_model(model_of(), LoraConfig()).eval(), []
    keys = list(model.state_dict())
    model.get_base_model().model.rotary_emb.register_forward_hook(lambda *_: calls.append(1))
    for each in (expected, model):
        hf.set_scaling(each, Linear(4))
    assert torch.equal(outputs(model), outputs(expected))
    assert calls
    assert list(model.state_dict()) == keys
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("family", "scaling", "message"),
    [
        ("llama", Divisors([2.0] * 16), "cannot express Divisors"),
        ("llama", NTK(4), "code would not apply the scaling"),
        ("llama", DEEPSEEK_YARN, "would read back as another scaling"),
        ("llama", LongRope([1.0] * 3, [2.0] * 3, 16), "short_factor"),
        ("llama", LongRope(LONGROPE.short, LONGROPE.long, 16, long_attention_factor=2), "would not apply the scaling"),
        ("phi3", Linear(2), "must be one of"),
        ("gptj", Linear(2), "has no rope_parameters"),
        ("gpt_neox", Proportional(0.5), "would then rotate other features"),
        ("gemma4_text", Yarn(4, 64), "only another Proportional"),
        ("nomic_bert", DynamicNTK(2, 64), "position_ids would have to change size"),
    ],
)
def test_what_cannot_be_expressed_is_refused_with_the_model_unchanged(family, scaling, message):
    model = model_of(family)
    hf.patch(model)
    before = state(model)
    with pytest.raises(hf.PatchError, match=message):
        hf.set_scaling(model, scaling)
    assert state(model) == before


def test_a_users_own_rotary_class_is_refused():
    model = small_model(num_hidden_layers=1)
    model.model.rotary_emb.__class__ = type("Mine", (type(model.model.rotary_emb),), {})
    with pytest.raises(hf.PatchError, match=r"replaced after loading.*Mine"):
        hf.set_scaling(model, Linear(2))


@pytest.mark.parametrize("wrong", [{"rope_type": "yarn"}, "yarn", Yarn, 4.0], ids=str)
def test_what_is_no_scaling_is_a_type_error(wrong):
    with pytest.raises(TypeError, match="scaling must be None or a"):
        hf.set_scaling(shared_model(), wrong)
