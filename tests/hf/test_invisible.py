"""Whatever a program does to a stock model has the same effect on a patched one."""

import copy
import pickle
import types

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.qwen3 import modeling_qwen3

from ropekit import hf
from ropekit.hf.find import TextModel
from tests.configs.small_towers import small_tower
from tests.hf.small import distance, outputs, small_model, tokens
from tests.hf.spy import fused_norms, kernel_calls

ROUNDING = 1e-5


def stock_and_patched(family="qwen3", **settings):
    stock = small_model(family, num_hidden_layers=2, **settings)
    model = copy.deepcopy(stock)
    hf.patch(model)
    return stock, model


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="eager")


def edits_the_input(self, x):
    normalised = self.q_norm(x)
    x.mul_(-1)
    return normalised


def asks_for_a_tensor(self, x):
    normalised = self.q_norm(x)
    return normalised if torch.is_tensor(normalised) else x


@pytest.mark.parametrize("normalise", [edits_the_input, asks_for_a_tensor])
def test_a_users_attention_class_is_neither_run_nor_changed_and_gets_exact_angles(normalise):
    seen, rotate = [], modeling_qwen3.apply_rotary_pos_emb

    class Mine(modeling_qwen3.Qwen3Attention):
        def forward(self, hidden_states, position_embeddings, **_):
            seen.append(hidden_states.shape)
            heads = (self.q_proj, self.k_proj, self.v_proj)
            q, k, v = (linear(hidden_states).unflatten(-1, (-1, 32)).transpose(1, 2) for linear in heads)
            q, k = rotate(normalise(self, q), self.k_norm(k), *position_embeddings)
            mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return self.o_proj(mixed.transpose(1, 2).flatten(2)), None

    model = small_model("qwen3", num_hidden_layers=2)
    model.model.layers[0].self_attn.__class__ = Mine
    stock, report = outputs(model), hf.patch(model)
    assert len(seen) == 1
    assert report.fused == ("model.layers.1.self_attn",)
    assert dict(report.left) == {
        "model.layers.0.self_attn": f"Mine.forward is code from {__name__}, which ropekit leaves as it is"
    }
    assert distance(outputs(model, 2**24), stock) < ROUNDING


def test_hooks_and_attention_functions_meet_the_real_module_and_its_real_norm():
    stock, model = stock_and_patched()
    seen = []

    def attend(module, *args, **kwargs):
        seen.append(module)
        return sdpa_attention_forward(module, *args, **kwargs)

    AttentionInterface.register("noting", attend)
    for each in (stock, model):
        layer = each.model.layers[0].self_attn
        layer.q_proj.register_forward_hook(lambda _, x, y, layer=layer: layer.k_norm(y.view(-1, 32)).view_as(y))
        each.set_attn_implementation("noting")
    with kernel_calls() as calls:
        assert distance(outputs(model), outputs(stock)) < ROUNDING
    assert len(fused_norms(calls)) == 4
    assert seen[:2] == [layer.self_attn for layer in model.model.layers]


def divide(rotary):
    rotary.inv_freq /= 4


ROTARY_EDITS = {
    "inv_freq /= 4": divide,
    "through .data": lambda rotary: rotary.inv_freq.data.div_(4),
    "one frequency": lambda rotary: rotary.inv_freq[:1].zero_(),
    "a new buffer": lambda rotary: rotary.register_buffer("inv_freq", rotary.inv_freq / 4),
    "a parameter": lambda rotary: setattr(rotary, "inv_freq", torch.nn.Parameter(rotary.inv_freq / 4)),
    "attention_scaling": lambda rotary: setattr(rotary, "attention_scaling", 1.3),
}


@pytest.mark.parametrize("edit", ROTARY_EDITS)
def test_an_edit_of_the_rotary_module_takes_effect(edit):
    stock, model = stock_and_patched()
    before = outputs(model)
    assert not TextModel(model).is_edited()
    for each in (stock, model):
        ROTARY_EDITS[edit](each.model.rotary_emb)
    assert TextModel(model).is_edited()
    assert distance(outputs(model), outputs(stock)) < ROUNDING < distance(before, outputs(stock)) / 100


@pytest.mark.parametrize("edit", ["inv_freq /= 4", "attention_scaling"])
def test_an_edit_reaches_a_model_that_has_run_compiled(edit):
    stock, model = stock_and_patched()
    run = compiled(model)
    assert distance(outputs(run, 2**24), outputs(stock)) < ROUNDING
    for each in (stock, model):
        ROTARY_EDITS[edit](each.model.rotary_emb)
    assert distance(outputs(run), outputs(stock)) < ROUNDING


def test_compiled_code_refuses_edited_frequencies_that_depend_on_the_length():
    stock, model = stock_and_patched(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    for each in (stock, model):
        divide(each.model.rotary_emb)
    assert distance(outputs(model), outputs(stock)) < ROUNDING
    with pytest.raises(RuntimeError, match="was edited"):
        outputs(compiled(model))


def test_the_angles_are_exact_again_once_an_edit_is_undone():
    stock, model = stock_and_patched()
    divide(model.model.rotary_emb)
    outputs(model)
    model.model.rotary_emb.inv_freq *= 4
    assert distance(outputs(model, 2**24), outputs(stock)) < ROUNDING


@torch.no_grad()
def test_an_edit_of_a_towers_frequencies_takes_effect():
    tower = small_tower("qwen2_vl_vision")
    ids, model = torch.tensor([[3, 5]]), copy.deepcopy(tower.model)
    hf.patch(model)
    for each in (tower.model, model):
        divide(each.rotary_emb)
    torch.testing.assert_close(model.rotary_emb(torch.ones(1), ids), tower.model.rotary_emb(torch.ones(1), ids))


TABLE_EDITS = {
    "all columns": lambda cos, sin: sin.neg_(),
    "through .data": lambda cos, sin: sin.data.neg_(),
    "one member of each pair": lambda cos, sin: cos[..., 16:].zero_(),
}


def edit_tables(model, edit, place):
    def on_rotary(module, args, tables):
        TABLE_EDITS[edit](*tables)

    def on_layer(module, args, kwargs):
        TABLE_EDITS[edit](*kwargs["position_embeddings"])

    if place == "rotary":
        model.model.rotary_emb.register_forward_hook(on_rotary)
    else:
        model.model.layers[1].register_forward_pre_hook(on_layer, with_kwargs=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("edit", "place"),
    [*((edit, "rotary") for edit in TABLE_EDITS), ("all columns", "layer"), ("one member of each pair", "layer")],
)
def test_a_hook_that_edits_the_tables_in_place_takes_effect(edit, place, dtype, mode):
    stock, model = (each.to(dtype) for each in stock_and_patched())
    before = outputs(stock)
    for each in (stock, model):
        edit_tables(each, edit, place)
    with mode():
        limit = ROUNDING if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
        assert distance(outputs(model), outputs(stock)) < limit < distance(before, outputs(stock)) / 3


def test_compiled_code_follows_an_edit_of_the_tables_or_refuses_one_that_is_no_rotation():
    stock, model = (each.bfloat16() for each in stock_and_patched())
    for each in (stock, model):
        edit_tables(each, "all columns", "layer")
    assert distance(outputs(compiled(model)), outputs(stock)) < 4 * torch.finfo(torch.bfloat16).eps
    edit_tables(model, "one member of each pair", "layer")
    with pytest.raises(RuntimeError, match="both features of a pair"):
        outputs(compiled(model))


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v2"])
def test_positions_that_require_a_gradient_get_the_stock_one(family):
    def gradient(model):
        positions = (1.5 * torch.arange(12.0)).repeat(2, 1).requires_grad_()
        logits = model(tokens(), position_ids=positions, attention_mask=torch.ones_like(tokens()), use_cache=False)[0]
        return torch.autograd.grad(logits.square().mean(), positions)[0]

    stock, model = stock_and_patched(family)
    assert distance(gradient(model), gradient(stock)) < 1e-4


def doubled(function):
    return lambda *args, **kwargs: torch.utils._pytree.tree_map(lambda x: 2 * x, function(*args, **kwargs))


CODE_EDITS = [
    (modeling_qwen3, "apply_rotary_pos_emb"),
    (modeling_qwen3, "rotate_half"),
    (modeling_qwen3.Qwen3RotaryEmbedding, "forward"),
]


@pytest.mark.parametrize(("owner", "name"), CODE_EDITS, ids=lambda value: getattr(value, "__name__", value))
def test_code_that_is_replaced_after_patching_takes_effect(owner, name, monkeypatch):
    stock, model = stock_and_patched()
    before = outputs(stock)
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    assert distance(outputs(model), outputs(stock)) < ROUNDING < distance(before, outputs(stock)) / 100


# With the `kernels` package, a stock model's pickle does not load either once `apply_rotary_pos_emb` is replaced.
@pytest.mark.parametrize(("owner", "name"), CODE_EDITS[1:], ids=lambda value: getattr(value, "__name__", value))
def test_a_pickle_is_compared_with_the_code_that_loads_it(owner, name, monkeypatch):
    stock, model = stock_and_patched()
    stored = pickle.dumps(model)
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    with pytest.warns(UserWarning, match="loaded without its ropekit patch"):
        twin = pickle.loads(stored)
    assert distance(outputs(twin), outputs(stock)) < ROUNDING


def test_a_norm_is_not_fused_if_the_whole_output_would_differ(monkeypatch):
    """The norm's result goes to the rotation untouched, but the module uses it again."""

    def forward(self, hidden_states, position_embeddings, **_):
        q = self.q_norm(self.q_proj(hidden_states).unflatten(-1, (-1, 32)))
        k = self.k_norm(self.k_proj(hidden_states).unflatten(-1, (-1, 32)))
        rotated_q, rotated_k = apply_rotary_pos_emb(q, k, *position_embeddings, unsqueeze_dim=2)  # noqa: F821
        return self.o_proj((rotated_q * rotated_k + q).flatten(2)), None

    as_if_shipped = types.FunctionType(forward.__code__, vars(modeling_qwen3))
    monkeypatch.setattr(modeling_qwen3.Qwen3Attention, "forward", as_if_shipped)
    model = small_model("qwen3", num_hidden_layers=2)
    stock, report = outputs(model), hf.patch(model)
    assert (len(report.fused), report.norms) == (2, ())
    assert distance(outputs(model), stock) < ROUNDING


@pytest.fixture
def liger(monkeypatch):
    """Replaces the rotation as Liger does. The result lists the calls."""
    scope = {"__name__": "liger_kernel.transformers.rope", "calls": [], "own": modeling_qwen3.apply_rotary_pos_emb}
    exec("def liger_rotary_pos_emb(*args):\n    calls.append(args)\n    return own(*args)", scope)
    return lambda: (
        monkeypatch.setattr(modeling_qwen3, "apply_rotary_pos_emb", scope["liger_rotary_pos_emb"]) or scope["calls"]
    )


def test_a_rotation_of_liger_is_kept_and_named_but_never_probed(liger):
    model = small_model("qwen3", num_hidden_layers=2)
    stock, calls = outputs(model), liger()
    report = hf.patch(model)
    assert not calls
    assert "liger_kernel.transformers.rope: to use ropekit's kernel, apply Liger with rope=False" in str(report)
    assert distance(outputs(model, 2**24), stock) < ROUNDING
    assert len(calls) == 2


def test_liger_between_two_patches_leaves_the_kernel_in_place(liger):
    model = small_model("qwen3", num_hidden_layers=2)
    report, of_liger = hf.patch(model), liger()
    assert hf.patch(model) == report
    with kernel_calls() as calls:
        outputs(model)
    assert (len(fused_norms(calls)), of_liger) == (4, [])


def test_dynamic_ntk_copies_nothing_from_the_host_after_its_first_call():
    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_indexed_by_list = function is torch.Tensor.__getitem__ and "[" in str(args[1]).split("tensor")[0]
            if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) or is_indexed_by_list:
                made.append(function)
            return function(*args, **kwargs or {})

    _, model = stock_and_patched(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    made, arguments = [], (torch.ones(1), tokens())
    model.model.rotary_emb(*arguments)
    with Copies():
        model.model.rotary_emb(*arguments)
    assert made == []
