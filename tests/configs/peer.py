"""Runs a family's own code in transformers and records the queries and keys that reach each layer's attention.

The model keeps its real sizes but has no weights: every projection returns fixed noise, whatever its input. So a
second pass with the rotation switched off shows what the first pass rotated.
"""

import copy
import functools
import importlib
import importlib.util
import inspect
import math
import re
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from ropekit import Rope

POSITIONS = np.array([0, 1, 7, 100, 900, 1500])
COORDS = np.stack([POSITIONS, POSITIONS[::-1], np.roll(POSITIONS, 2)], axis=-1)
# The peer's float32 angles are up to 2e-4 off at these positions. Scores are relative to the lengths of q and k.
TOLERANCE = 1e-4

_SKIPPED = re.compile(r"((?<!Router)MLP|Mlp|(?<!Parallel)Experts|Mixer|MambaLayer|DeltaNet|DeltaAttention|ShortConv)$")
# These take audio or another part's output beside tokens, so their attention layers are called one by one.
_PARTS = {
    *("blt_global_transformer", "blt_local_decoder", "blt_local_encoder", "dia_decoder", "dia_encoder", "csm"),
    *("csm_depth_decoder_model", "kyutai_speech_to_text", "moonshine", "moonshine_streaming", "voxtral_realtime_text"),
    *("cohere_asr_v2_decoder", "qwen3_omni_moe_talker_code_predictor", "pocket_tts", "gradium_phonon_tts"),
    *("idefics", "mimi"),
}
_CLASSES = {
    "mimi": "MimiTransformerModel",
    "moonshine": "MoonshineDecoder",
    "moonshine_streaming": "MoonshineStreamingDecoder",
    "t5_gemma_module": "T5GemmaEncoder",
}
_NOISE = torch.randn(2**22, generator=torch.Generator().manual_seed(0))


@dataclass
class Attention:
    """Queries and keys are `(s, d)`, of one head."""

    layer: int
    plain: tuple[np.ndarray, np.ndarray]
    rotated: tuple[np.ndarray, np.ndarray]
    scale: float | None
    inv_freqs: list[np.ndarray]
    """Every set of frequencies that the model holds."""


def config_of(written: dict):
    """The config that transformers makes of a file's contents."""
    return CONFIG_MAPPING[written["model_type"]].from_dict(copy.deepcopy(written))


def module_of(model_type: str) -> str:
    """The module of a family's code. A few families have a config of their own and another family's model."""
    module = CONFIG_MAPPING[model_type].__module__.replace(".configuration_", ".modeling_")
    if importlib.util.find_spec(module) or model_type not in MODEL_MAPPING_NAMES:
        return module
    return getattr(transformers, MODEL_MAPPING_NAMES[model_type]).__module__


def observe(config, where: np.ndarray = POSITIONS, indexers: bool = False) -> list[Attention]:
    """`where` is `(s,)`, or `(s, axes)` for a model with image axes.

    With `indexers`, the result holds two heads of each indexer's queries in place of the attention's queries and keys.
    """
    code = importlib.import_module(module_of(config.model_type))
    model = _build(code, config)
    ids = torch.tensor(where.T.copy()).unsqueeze(-2)
    run = _run_indexers if indexers else _run
    rotated = run(code, model, ids, {})
    switches = {name: _bypass(value) for name, value in vars(code).items() if name.startswith("apply_rotary")}
    plain = run(code, model, ids, switches)
    inv_freqs = [buffer.double().numpy() for name, buffer in model.named_buffers() if name.endswith("inv_freq")]
    return [
        Attention(layer, before, after, scale, inv_freqs)
        for (layer, before, _), (_, after, scale) in zip(plain, rotated, strict=True)
    ]


def score_error(rope, seen: Attention, where: np.ndarray = POSITIONS, latent: bool = False) -> float:
    """How far the scores after `rope` lie from the peer's. With `latent`, `rope` gets the head's last features."""
    ours = [x.copy() for x in seen.plain]
    place = {"positions": where} if where.ndim == 1 else {"coords": where}
    if rope.rotary_dim == 0:
        place = {}
    for x in ours:
        part = x[:, -rope.head_dim :] if latent else x
        part[:] = rope(part.copy(), layout="sd", **place)
    (q, k), (their_q, their_k) = ours, seen.rotated
    lengths = np.outer(np.linalg.norm(q, axis=1), np.linalg.norm(k, axis=1))
    return float(np.abs((q @ k.T - their_q @ their_k.T) / lengths).max())


def check(description, config, stretch: int = 1) -> None:
    """Asserts that each layer of `description` rotates as the model that transformers builds from `config`."""
    axes = next((layer.axes for layer in description.layers if layer.axes), None)
    where = stretch * (COORDS[:, : len(axes.pairs)] if axes else POSITIONS)
    latent = "qk_nope_head_dim" in config.to_dict()
    observed = observe(config, where)
    ropes = {layer: Rope(**vars(layer)).for_length(int(where.max()) + 1) for layer in set(description.layers)}
    for seen in observed:
        rope = ropes[description.layers[seen.layer]]
        assert score_error(rope, seen, where, latent) < TOLERANCE, f"layer {seen.layer} differs: {rope}"
        assert _holds(seen.inv_freqs, rope), f"layer {seen.layer} has other frequencies: {rope}"
        factor = seen.scale * math.sqrt(seen.plain[0].shape[-1]) if latent else 1.0
        assert math.isclose(rope.softmax_factor, factor), f"layer {seen.layer} scales its softmax by {factor}: {rope}"
    without_attention = set(range(len(description.layers))) - {seen.layer for seen in observed}
    assert all(description.layers[i].rotary_dim == 0 for i in without_attention), f"no RoPE in {without_attention}"


def _holds(inv_freqs: list[np.ndarray], rope) -> bool:
    """Scores barely feel the slowest pairs, so the frequencies are compared too, where the model stores any."""
    ours = np.sort(np.abs(rope.frequencies()))
    fitting = (np.sort(inv_freq) for inv_freq in inv_freqs if inv_freq.shape == ours.shape)
    return not inv_freqs or not len(ours) or any(np.allclose(inv_freq, ours, rtol=1e-5, atol=0) for inv_freq in fitting)


def _bypass(function):
    def unrotated(*args, **kwargs):
        inputs = (*args, *kwargs.values())
        return inputs[:2] if isinstance(function(*args, **kwargs), tuple) else inputs[0]

    return unrotated


def _noise(*shape: int) -> torch.Tensor:
    size = math.prod(shape)
    start = shape[-1] % 997
    return _NOISE[start : start + size].view(shape).clone()


def _hollow(fill: float):
    """Stands in for a maker of tensors, and takes no memory for the large ones."""

    def make(*size, dtype=None, **options):
        shape = torch.Size(size[0] if size and not isinstance(size[0], int) else size)
        tensor = torch.tensor(fill, dtype=dtype).expand(shape)
        return tensor if shape.numel() > 2**18 else tensor.clone()

    return make


def _model_class(code, config):
    if config.model_type in _CLASSES:
        return getattr(code, _CLASSES[config.model_type])
    classes = [
        value
        for name, value in vars(code).items()
        if inspect.isclass(value)
        and issubclass(value, transformers.PreTrainedModel)
        and value.__module__ == code.__name__
        and "PreTrained" not in name
    ]
    fitting = [cls for cls in classes if cls.config_class is type(config)] or classes
    return min(fitting, key=lambda cls: ("For" in cls.__name__, not cls.__name__.endswith("Model")))


def _build(code, config):
    config._attn_implementation = "eager" if hasattr(code, "eager_attention_forward") else None
    with (
        no_init_weights(),
        mock.patch.multiple(torch, empty=_hollow(1.0), zeros=_hollow(0.0), ones=_hollow(1.0), randn=_hollow(1.0)),
        mock.patch.object(transformers.PreTrainedModel, "post_init", lambda self: None),
        mock.patch.object(torch.nn.modules.conv._ConvNd, "reset_parameters", lambda self: None),
    ):
        model = _model_class(code, config)(config).eval()
    for module in model.modules():
        if hasattr(module, "temp"):  # Zaya's keys are multiplied by it, and it starts at 0
            module.temp.data.fill_(1)
        if type(module).__name__.endswith("GroupedLinear"):  # a projection that does not call `linear`
            module.forward = lambda x, weight=module.weight: _noise(*x.shape[:-1], len(weight) // x.shape[-2])
        if _SKIPPED.search(type(module).__name__) and not hasattr(module, "router"):
            module.forward = lambda *args, **kwargs: (*args, *kwargs.values())[0]
    return model


def _run(code, model, ids, switches):
    records = []
    current = [0, False]

    def enter(layer, cross, module, args):
        current[:] = layer, cross

    def record(q, k, v, scale=None):
        if not current[1]:
            records.append((current[0], tuple(x[0, 0, : ids.shape[-1]].double().numpy() for x in (q, k)), scale))
        return q.new_zeros(*q.shape[:-1], v.shape[-1])

    def eager(module, q, k, v, *args, scaling=None, **kwargs):
        return record(q, k, v, scaling).transpose(1, 2).contiguous(), None

    with ExitStack() as stack, torch.no_grad():
        for name, module in model.named_modules():
            if re.search("Attention|MLA", type(module).__name__) and (index := re.search(r"\.(\d+)", name)):
                layer = module.layer_idx if model.config.model_type == "longcat_flash" else int(index[1])
                stack.enter_context(module.register_forward_pre_hook(functools.partial(enter, layer, "cross" in name)))
                if hasattr(module, "_attn"):
                    module._attn = lambda q, k, v, *args, **kwargs: (record(q, k, v), None)
        stack.enter_context(mock.patch.multiple(code, create=True, eager_attention_forward=eager, **switches))
        stack.enter_context(
            mock.patch.multiple(
                torch.nn.functional,
                linear=lambda x, weight, bias=None: _noise(*x.shape[:-1], weight.shape[0]),
                embedding=lambda x, weight, *args: _noise(*x.shape, weight.shape[1]),
                scaled_dot_product_attention=lambda q, k, v, *args, **kwargs: record(q, k, v),
            )
        )
        _forward(model, ids)
    return records


def _run_indexers(code, model, ids, switches):
    """An indexer's first `matmul` scores its queries, which are `(b, s, h, d)`."""
    records, entered = [], []

    def matmul(q, k):
        if entered:
            records.append((entered.pop(), (q[0, :, 0].double().numpy(), q[0, :, 1].double().numpy()), None))
        return q @ k

    with ExitStack() as stack, mock.patch.object(torch, "matmul", matmul):
        for module in model.modules():
            if type(module).__name__.endswith("Indexer"):
                stack.enter_context(module.register_forward_pre_hook(lambda own, args: entered.append(own.layer_idx)))
        _run(code, model, ids, switches)
    return records


def _forward(model, ids):
    model_type = model.config.model_type
    tokens = torch.ones(1, ids.shape[-1], dtype=torch.long)
    hidden = _noise(*tokens.shape, model.config.hidden_size)
    if model_type in _PARTS:
        for layer in model.layers:
            attention = getattr(layer, "self_attn", None) or layer.self_attention
            tables = {"position_embeddings": model.rotary_emb(hidden, ids)} if hasattr(model, "rotary_emb") else {}
            attention(hidden, attention_mask=None, position_ids=ids, **tables)
    elif model_type == "muse_glimmer_assistant":
        model(noise_embeds=hidden, context_hidden_states=hidden[:, :0], position_ids=ids, use_cache=False)
    else:
        given = {"inputs_embeds": hidden} if "talker" in model_type else {"input_ids": tokens}
        given |= {"encoder_hidden_states": hidden} if model_type == "t5gemma2_decoder" else {}
        model(**given, position_ids=ids, attention_mask=torch.ones_like(tokens), use_cache=False)
