"""The tables of vision towers, by `model_type`, and of diffusers' models, by `_class_name`.

The tests run each row against the model's own code.
"""

import math
from typing import Any

from ...axes import Interleaved
from ...scaling import NTK, Frequencies, Linear, PerAxis, Scaling
from ..description import Coordinates
from ..family import FULL, Guard, Pairs, VisionFamily, by_name, whole_pairs
from ..keys import Keys

_ROW_COLUMN, _COLUMN_ROW = ("row", "column"), ("column", "row")
_PATCHES = "patches from 0"
_MERGED = "patches from 0; tokens in windows of `spatial_merge_size`"
_LEARNED_CLASS = "the class token comes first, with learned angles that no `Rope` holds"
_NAMES = {
    "num_attention_heads": ("num_attention_heads", "num_heads"),
    "num_hidden_layers": ("num_hidden_layers", "depth"),
}


def _tower(
    order: tuple[str, ...], scale: str, base: float = 1e4, *, head: int | None = None, **fields: Any
) -> VisionFamily:
    fields["names"] = {**_NAMES, **fields.get("names", {})}
    return VisionFamily(
        coordinates=Coordinates(order, scale), defaults={"rope_theta": base, "head_dim": head}, **fields
    )


def _mostly_convolutions(config: Keys, count: int) -> list[str]:
    return ["conv" if i < 2 or i % 2 else FULL for i in range(count)]


def _one_axis(config: Keys, head_dim: int) -> Pairs:
    return (whole_pairs(config, head_dim, 2),)


def _equal_thirds(config: Keys, head_dim: int) -> Pairs:
    """MiniMax: what does not divide among three axes is left unrotated."""
    return (head_dim // 6,) * 3


def _full_circles(config: Keys, base: float, pairs: Pairs) -> Scaling:
    """DINOv3 multiplies its angles by 2 pi."""
    return Linear(1 / math.tau)


def _even_and_odd(config: Keys, base: float, pairs: Pairs) -> Scaling:
    """Pixtral gives the whole head's even-numbered frequencies to rows, and the odd-numbered ones to columns."""
    return PerAxis((None, Linear(base ** (1 / sum(pairs)))))


def _each_twice(config: Keys, base: float, pairs: Pairs) -> Scaling:
    """The two axes alternate from pair to pair, and have the same frequencies."""
    return Frequencies(tuple(base ** (-(i // 2) / pairs[0]) for i in range(sum(pairs))))


_QWEN = _tower(_ROW_COLUMN, _MERGED)
_PIXTRAL = _tower(_ROW_COLUMN, _PATCHES, axis_scaling=_even_and_odd, sizes=(1024, 16))
_ALTERNATING: dict[str, Any] = {"layout": Interleaved, "axis_scaling": _each_twice}

MISTRAL_ENCODER = _PIXTRAL.but(pairing="adjacent", sizes=None)
"""The `vision_encoder` of Mistral's `params.json`, whose weights transformers' converter has not reordered."""

_TOWERS: dict[str, VisionFamily] = {
    """cohere_compass_vision dots3_note_vision_encoder ernie4_5_vl_moe_vision glm5_next_vision glm_ocr_vision
        qwen3_5_moe_vision qwen3_5_vision qwen4_exp_vision qwen4_moe_vision qwen4_vision""": _QWEN,
    "glm4v_moe_vision glm4v_vision": _QWEN.but(sizes=(1536, 12)),
    "qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision qwen3_vl_vision": _QWEN.but(sizes=(1152, 16)),
    "qwen2_vl_vision": _tower(_ROW_COLUMN, _MERGED, names={"hidden_size": ("embed_dim",)}, sizes=(1280, 16)),
    "exaone4_5_vision ovis2_5_vision qwen2_5_omni_vision_encoder qwen2_5_vl_vision": _tower(
        _ROW_COLUMN, f"{_MERGED}, then sorted by attention window"
    ),
    "lfm3_vl_vision": _tower(_ROW_COLUMN, _MERGED, 1e6, kinds=(_mostly_convolutions,)),
    "video_llama_3_vision": _tower(_ROW_COLUMN, "patches from 0; tokens in windows of `merge_sizes`"),
    "minimax_m3_vl_vision": _tower(("frame", *_ROW_COLUMN), _MERGED, split=_equal_thirds),
    "paddleocr_vl_vision": _tower(_ROW_COLUMN, _PATCHES),
    "mlcd mlcd_vision_model": _tower(_ROW_COLUMN, f"{_PATCHES}; {_LEARNED_CLASS}"),
    "llava_onevision1_5_vision": _tower(_ROW_COLUMN, f"{_MERGED}; {_LEARNED_CLASS}"),
    "pixtral": _PIXTRAL,
    "step3p5_vision": _tower(_COLUMN_ROW, _PATCHES),
    "kimi_k25_vision": _tower(_COLUMN_ROW, _PATCHES, **_ALTERNATING),
    "gemma4_vision": _tower(_COLUMN_ROW, _PATCHES, 100.0, head=64, pairing="half_per_axis"),
    "muse_glimmer_vision muse_spark_vision": _tower(_COLUMN_ROW, "patches from 1; tokens sorted by attention window"),
    "inkling2_vision": _tower(
        _COLUMN_ROW,
        "patches from 1, in windows of `spatial_merge_size`; the class token comes first, at 0",
        pairing="adjacent",
    ),
    "llama4_vision_model": _tower(
        _COLUMN_ROW, "patches from 1; the class token comes last, at 0", pairing="adjacent", sizes=(768, 16)
    ),
    "dinov3_vit eomt_dinov3 sapiens2": _tower(
        _ROW_COLUMN, "patch centres from -1 to 1; class and register tokens at 0", 100.0, axis_scaling=_full_circles
    ),
    "sam3_vit_model": _tower(
        _COLUMN_ROW,
        "patches from 0 in each window; in global layers, the image is scaled to `window_size`",
        pairing="adjacent",
    ),
    "edgetam_video sam2_video sam3_tracker_video": _tower(
        _COLUMN_ROW,
        "cells of the memory attention's feature map, from 0",
        pairing="adjacent",
        names={
            "hidden_size": ("memory_attention_hidden_size",),
            "num_attention_heads": ("memory_attention_num_attention_heads",),
            "num_hidden_layers": ("memory_attention_num_layers",),
        },
        other_keys=tuple(f"memory_attention_rope_{key}" for key in ("dropout", "feat_sizes", "k_sizes")),
        guards=(
            Guard(
                "memory_attention_downsample_rate",
                lambda raw: raw in (None, 1),
                "which changes the size of a head. Build the Rope by hand",
            ),
        ),
    ),
    "efficientloftr": _tower(
        _ROW_COLUMN,
        "aggregated cells from 1; self-attention only, before `hidden_size` is split into heads",
        pairing="adjacent",
        names={"head_dim": ("hidden_size",)},
        other_keys=("partial_rotary_factor",),  # it only restates how many frequencies `hidden_size` needs
        **_ALTERNATING,
    ),
    "deepseek_ocr2_encoder": _tower(("token",), "`positions` from 0", split=_one_axis, layout=None),
    "pe_video_encoder": _tower(
        ("frame",),
        "`positions` from 0, the class token first",
        2e4,
        head=128,
        pairing="adjacent",
        split=_one_axis,
        layout=None,
    ),
    # Refused.
    "vjepa2": VisionFamily(refusal="whose formula is not a rotation: the two features of a pair get different angles"),
    "lightglue": VisionFamily(refusal="whose angles are learned. Give its tables to ropekit.rotate"),
    """clip_vision_model dinov2 glm_image_vision mllama_vision_model molmo3_vision siglip2_vision_model
        siglip_vision_model vit""": VisionFamily(refusal="whose attention has no RoPE, whatever keys its config holds"),
}
TOWERS = by_name(_TOWERS)

TOWER_OF = {
    "glm46v": "glm4v_vision",
    "mistral3": "pixtral",
    "step3p7": "step3p5_vision",
}
"""The tower inside a larger model, where its `model_type` is not the larger one's with a suffix such as `_vision`."""


_IMAGE = ("row", "column")
_VIDEO = ("frame", *_IMAGE)
_TEXT_UNROTATED = "patches from 0; text is not rotated"
_CENTRED = "images from 0; rows and columns centred on 0; text counts up on all axes, from half the longer side"


def _model(
    order: tuple[str, ...], scale: str, base: float = 1e4, *, head: int | None = 128, **fields: Any
) -> VisionFamily:
    """Most models have adjacent pairs, and a base of 10,000 in their code."""
    fields = {"pairing": "adjacent", "fixed_base": True, **fields}
    fields["names"] = {"head_dim": ("attention_head_dim",), **fields.get("names", {})}
    return VisionFamily(
        coordinates=Coordinates(order, scale), defaults={"rope_theta": base, "head_dim": head}, **fields
    )


def _listing(key: str, widths: tuple[int, ...], family: VisionFamily) -> VisionFamily:
    """A model whose `key` lists the features of each axis, by default `widths`."""

    def split(config: Keys, head_dim: int) -> Pairs:
        value = config.need(key)
        counts = [item.integer(zero=True) for item in value.items(1, 16)]
        if sum(counts) != head_dim or any(count % 2 for count in counts):
            raise value.error(f", but must hold even numbers that add up to the head's {head_dim} features")
        return tuple(count // 2 for count in counts)

    return family.given(**{key: widths}).but(split=split, other_keys=(key, *family.other_keys))


def _with_base_key(family: VisionFamily, base: float, key: str = "rope_theta") -> VisionFamily:
    return family.given(rope_theta=base).but(fixed_base=False, names={**family.names, "rope_theta": (key,)})


def _with_width(family: VisionFamily, width: tuple[str, int], heads: tuple[str, int]) -> VisionFamily:
    """A model that states its width and its number of heads, not the size of a head. Each is a key and its default."""
    names = {**family.names, "hidden_size": width[:1], "num_attention_heads": heads[:1]}
    return family.given(head_dim=None, hidden_size=width[1], num_attention_heads=heads[1]).but(names=names)


def _thirds(config: Keys, head_dim: int) -> Pairs:
    """Wan: rows and columns get a third each, rounded down, and frames the rest."""
    side = head_dim // 6
    return whole_pairs(config, head_dim, 2) - 2 * side, side, side


def _eighths(config: Keys, head_dim: int) -> Pairs:
    """CogVideoX: two eighths for frames, and three each for rows and columns."""
    eighth = whole_pairs(config, head_dim, 16)
    return 2 * eighth, 3 * eighth, 3 * eighth


def _ntk_by_axis(config: Keys, base: float, pairs: Pairs) -> Scaling | None:
    factors = [item.number() for item in config.need("rope_scale").items(3, 3)]
    return _per_axis([None if factor == 1 else NTK(factor) for factor in factors])


def _scaled_time(config: Keys, base: float, pairs: Pairs) -> Scaling | None:
    scale = config.need("rope_temporal_scale").number()
    return _per_axis([None if scale == 1 else Linear(1 / scale), *(None for _ in pairs[1:])])


def _per_axis(scalings: list[Scaling | None]) -> Scaling | None:
    return PerAxis(tuple(scalings)) if any(scalings) else None


def _flux(scale: str, first: str = "image") -> VisionFamily:
    return _listing("axes_dims_rope", (16, 56, 56), _model((first, *_IMAGE), scale))


def _hunyuan(order: tuple[str, ...], *widths: int) -> VisionFamily:
    return _with_base_key(_listing("rope_axes_dim", widths, _model(order, _TEXT_UNROTATED)), 256.0)


_FLUX = _flux("patches from 0; text at 0")
_CAPTION_FIRST = ("text", *_IMAGE)

_DIFFUSION: dict[str, VisionFamily] = {
    "ChromaTransformer2DModel FluxControlNetModel FluxTransformer2DModel": _FLUX,
    "BriaFiboTransformer2DModel BriaTransformer2DModel": _with_base_key(_FLUX, 1e4).but(
        other_keys=(*_FLUX.other_keys, "time_theta")
    ),
    "Krea2Transformer2DModel": _with_base_key(_FLUX, 1000.0).given(axes_dims_rope=(32, 48, 48)),
    "OvisImageTransformer2DModel": _flux("patches from 0; text counts up on rows and columns"),
    "LongCatImageTransformer2DModel": _flux("text counts up on rows and columns, and patches follow it", "modality"),
    "Flux2Transformer2DModel": _with_base_key(
        _listing(
            "axes_dims_rope",
            (32, 32, 32, 32),
            _model(("image", *_IMAGE, "text"), "patches and text tokens from 0; reference images at 10, 20, ..."),
        ),
        2000.0,
    ),
    "NucleusMoEImageTransformer2DModel QwenImageControlNetModel QwenImageTransformer2DModel": _flux(_CENTRED).but(
        other_keys=("axes_dims_rope", "use_layer3d_rope")
    ),
    "SkyReelsV2Transformer3DModel WanTransformer3DModel WanVACETransformer3DModel": _model(
        _VIDEO, _TEXT_UNROTATED, split=_thirds
    ),
    "HeliosTransformer3DModel": _with_base_key(
        _listing("rope_dim", (44, 42, 42), _model(_VIDEO, _TEXT_UNROTATED)), 1e4
    ),
    "HunyuanVideo15Transformer3DModel HunyuanVideoTransformer3DModel MotifVideoTransformer3DModel": _hunyuan(
        _VIDEO, 16, 56, 56
    ),
    "HunyuanImageTransformer2DModel": _hunyuan(_IMAGE, 64, 64),
    "PAN2Transformer3DModel": _hunyuan(_VIDEO, 16, 56, 56)
    .given(rope_temporal_scale=2 / 3)
    .but(axis_scaling=_scaled_time, other_keys=("rope_axes_dim", "rope_temporal_scale")),
    "ZImageTransformer2DModel": _with_width(
        _with_base_key(
            _listing(
                "axes_dims",
                (32, 48, 48),
                _model(_CAPTION_FIRST, "text from 1, padded to a multiple of 32; the image follows it; patches from 0"),
            ),
            256.0,
        ),
        ("dim", 3840),
        ("n_heads", 30),
    ),
    "Lumina2Transformer2DModel": _with_width(
        _listing(
            "axes_dim_rope",
            (32, 32, 32),
            _model(_CAPTION_FIRST, "text from 0; the image follows it; patches from 0"),
        ),
        ("hidden_size", 2304),
        ("num_attention_heads", 24),
    ),
    "CogVideoXTransformer3DModel": _model(
        _VIDEO,
        f"{_TEXT_UNROTATED}; without `patch_size_t`, rows and columns are scaled to fit the trained size",
        head=64,
        split=_eighths,
        guards=(Guard("use_rotary_positional_embeddings", bool, "so the model has no RoPE"),),
    ),
    "CogView4Transformer2DModel": _model(
        _IMAGE,
        "scaled to `rope_axes_dim` and rounded down; text is not rotated",
        head=40,
        pairing="half",
        other_keys=("rope_axes_dim",),
    ),
    "GlmImageTransformer2DModel": _model(_IMAGE, _TEXT_UNROTATED, head=40, pairing="half"),
    "CosmosTransformer3DModel": _model(
        _VIDEO,
        f"{_TEXT_UNROTATED}; frames times `24 / fps` if `fps` is given",
        pairing="half",
        split=_thirds,
        axis_scaling=_ntk_by_axis,
        other_keys=("rope_scale",),
    ).given(rope_scale=(2.0, 1.0, 1.0)),
    # Refused.
    "LTX2VideoTransformer3DModel LTXVideoTransformer3DModel": VisionFamily(
        refusal="whose heads each have other frequencies. Give its tables to ropekit.rotate"
    ),
    "MochiTransformer3DModel": VisionFamily(refusal="whose frequencies are learned. Give its tables to ropekit.rotate"),
    """AuraFlowTransformer2DModel DiTTransformer2DModel PixArtTransformer2DModel SD3Transformer2DModel
        UNet2DConditionModel""": VisionFamily(refusal="which has no RoPE"),
}
DIFFUSION = by_name(_DIFFUSION)
