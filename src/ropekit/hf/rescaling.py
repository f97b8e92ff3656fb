"""`set_scaling`: changes a loaded model's RoPE scaling, in its config and its modules together."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..configs import describe
from ..configs.description import Description, RopeFields
from ..patching.probing import on_cpu
from ..scaling import Proportional, Scaling, Yarn
from . import classes, rope_parameters
from .errors import AngleMismatch, PatchError
from .text_model import TextModel

# What transformers' dynamic NTK and LongRoPE leave on a rotary module once it has run.
_LEFT_BY_CALLS = ("long_inv_freq", "max_seq_len_cached")


def set_scaling(model: nn.Module, scaling: Scaling | None) -> None:
    """Gives a loaded model, stock or patched, this RoPE scaling in place of its own. None removes the scaling.

    The model then equals one that is loaded afresh from what `save_pretrained` writes. If its config or its code
    cannot express the scaling, this raises `PatchError` and changes nothing. Caches read before do not fit it any more.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> from ropekit.scaling import Yarn
    >>> model = LlamaModel(LlamaConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=2))
    >>> set_scaling(model, Yarn(factor=4, trained_length=2048))
    >>> model.config.rope_parameters["rope_type"], model.config.max_position_embeddings
    ('yarn', 8192)
    """
    if not isinstance(scaling, Scaling | None):
        raise TypeError(f"scaling must be None or a ropekit.scaling value such as Yarn(4, 8192), got {scaling!r}")
    text = TextModel(model)
    text.verified_tables()  # If the modules and the config disagree, it is unclear which base to keep.
    old = text.description
    if all(layer.scaling == scaling for layer in old.layers if layer.rotary_dim != 0):
        return

    # Everything that can fail is first done to a copy of the config, and to a model without weights built from it.
    config = copy.deepcopy(text.whole_config)
    rope_parameters.write(config.get_text_config(), old, scaling)
    try:
        _check_reads_back(old, describe(config), scaling)
        fresh = _loaded_afresh(text, config)
        _check_reads_back(old, fresh.description, scaling)
        _check_rotary_classes(text, fresh)
        tables = fresh.verified_tables()
        _check_buffers(text, fresh)
        softmax_scales = _softmax_scales(text, fresh)
    except Exception as error:  # transformers' code may refuse a config in any way
        reason = "its code would not apply the scaling" if isinstance(error, AngleMismatch) else str(error)
        raise PatchError(f"this {old.family} model cannot take this scaling: {reason}") from error

    patched = {
        name: (module, classes.rotary_subclass(classes.stock_class(module), by_type))
        for (name, module), by_type in zip(text.rotary.items(), tables.values(), strict=True)
        if classes.is_patched(module)
    }
    classes.assign(patched)
    rope_parameters.write(text.config, old, scaling)
    for module, source in zip(text.rotary.values(), fresh.rotary.values(), strict=True):
        if source.config is fresh.config:
            source.config = text.config
        _take_state(module, source)
    for attention, scale in softmax_scales:
        attention.scaling = scale


def _loaded_afresh(text: TextModel, config: Any) -> TextModel:
    """The text layers as they would be after saving `config` and loading it. Only their rotary modules hold data."""
    loaded = type(config).from_dict(copy.deepcopy(config.to_diff_dict()))
    with torch.device("meta"):
        fresh = TextModel(classes.stock_class(text.decoder())(loaded.get_text_config()))
    with on_cpu():
        for module in fresh.rotary.values():  # as `from_pretrained` fills buffers that are not in the checkpoint
            fresh.decoder()._init_weights(module.to_empty(device="cpu"))
    return fresh


def _check_reads_back(old: Description, new: Description, scaling: Scaling | None) -> None:
    """Each layer must have the scaling or be as it was, and at least one must have it. Nothing else may change."""
    rotating = [(before, after) for before, after in zip(old.layers, new.layers, strict=True) if before.rotary_dim != 0]
    for before, after in rotating:
        if isinstance(own := before.scaling, Proportional) and not isinstance(scaling, Proportional):
            raise ValueError(f"its {own!r} also says which pairs rotate, so only another Proportional can replace it")
        if replace(after, scaling=None) != replace(before, scaling=None):
            raise ValueError("its config would then rotate other features")
    changed = [after for before, after in rotating if after != before or scaling is None or _has(after, scaling)]
    if not changed or not all(_has(layer, scaling) for layer in changed):
        raise ValueError("its config would read back as another scaling")


def _has(layer: RopeFields, scaling: Scaling | None) -> bool:
    own = layer.scaling
    # A config states YaRN's softmax factor through a logarithm, so its last digits may change.
    if isinstance(own, Yarn) and isinstance(scaling, Yarn) and math.isclose(own.softmax_factor, scaling.softmax_factor):
        return replace(own, softmax_factor=scaling.softmax_factor) == scaling
    return own == scaling


def _check_rotary_classes(text: TextModel, fresh: TextModel) -> None:
    own, built = ([classes.stock_class(module) for module in model.rotary.values()] for model in (text, fresh))
    if own != built:
        raise ValueError(f"its rotary modules were replaced after loading, and are now {[cls.__name__ for cls in own]}")


def _check_buffers(text: TextModel, fresh: TextModel) -> None:
    """Refuses a model that sizes a buffer by `max_position_embeddings`, as Nomic BERT does, if that would change."""
    own = dict(text.decoder().named_buffers())
    for name, buffer in fresh.decoder().named_buffers():
        if name in own and own[name].shape != buffer.shape:
            raise ValueError(f"its buffer {name} would have to change size")


def _softmax_scales(text: TextModel, fresh: TextModel) -> list[tuple[Any, float]]:
    """Each attention module with its new `scaling`, if YaRN's softmax factor changes, as it may in DeepSeek's."""

    def factors(model: TextModel) -> list[float]:
        return [layer.scaling.softmax_factor if layer.scaling else 1.0 for layer in model.description.layers]

    def attentions(model: TextModel) -> list[Any]:
        return [module for module in model.decoder().modules() if isinstance(vars(module).get("scaling"), float)]

    if factors(text) == factors(fresh):
        return []
    return [(module, blank.scaling) for module, blank in zip(attentions(text), attentions(fresh), strict=True)]


def _take_state(module: nn.Module, source: nn.Module) -> None:
    """Gives a rotary module the attributes and buffers of `source`. It keeps its device and its hooks."""
    for name in [name for name in vars(module) if name.endswith(_LEFT_BY_CALLS)]:
        delattr(module, name)
    of_every_module = vars(nn.Module())
    vars(module).update({name: value for name, value in vars(source).items() if name not in of_every_module})
    for name, buffer in source.named_buffers(remove_duplicate=False):
        setattr(module, name, buffer.to(module.get_buffer(name).device))
