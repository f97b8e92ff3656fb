"""The tables of vision towers, by `model_type`, and of diffusers' models, by `_class_name`.

The tests run each row against the model's own code.
"""

import math
from typing import Any

from ...axes import Interleaved
from ...scaling import NTK, Frequencies, Linear, PerAxis, Scaling
from ..description import Coordinates
from ..family import (
    FULL,
    NO_ROPE,
    FrequencyRule,
    Guard,
    Pairs,
    SplitRule,
    VisionFamily,
    by_name,
    interleaved_pairs,
    shares,
)
from ..keys import Keys
from .text import PARAMS_JSON

_IMAGE, _COLUMN_ROW = ("row", "column"), ("column", "row")
_PATCHES = "patches from 0"
_MERGED = "patches from 0; tokens in windows of `spatial_merge_size`"
_LEARNED_CLASS = "the class token comes first, with learned angles that no `Rope` holds"
_NO_ROTATION = "whose formula is not a rotation: the two features of a pair get different angles"
_NAMES = {
    "num_attention_heads": ("num_attention_heads", "num_heads", "n_head"),
    "num_hidden_layers": ("num_hidden_layers", "depth", "n_layer"),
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


_QWEN = _tower(_IMAGE, _MERGED)
_PIXTRAL = _tower(_IMAGE, _PATCHES, own_frequencies=_even_and_odd, sizes=(1024, 16))
_KIMI_NAMES = {key: (key, f"vt_{key}") for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")}
_STEP_NAMES = {
    "hidden_size": ("hidden_size", "width"),
    "num_attention_heads": ("num_attention_heads", "heads"),
    "num_hidden_layers": ("num_hidden_layers", "layers"),
}
_ALTERNATING: dict[str, Any] = {"layout": Interleaved, "own_frequencies": _each_twice}

_ONE_AXIS: dict[str, Any] = {"layout": None, "split": shares(2, 1)}

NOMIC_VISION = "nomic_bert+img_size"
"""Stands for the `model_type` of Nomic's vision model, which is that of its text model."""

_TOWERS: dict[str, VisionFamily] = {
    """cohere_compass_vision dots3_note_vision_encoder ernie4_5_vl_moe_vision glm5_next_vision glm_ocr_vision
        qwen3_5_moe_vision qwen3_5_vision qwen4_exp_vision qwen4_moe_vision qwen4_vision""": _QWEN,
    "glm4v_moe_vision glm4v_vision": _QWEN.but(sizes=(1536, 12)),
    "qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision qwen3_vl_vision": _QWEN.but(sizes=(1152, 16)),
    "qwen2_vl_vision": _tower(_IMAGE, _MERGED, names={"hidden_size": ("embed_dim",)}, sizes=(1280, 16)),
    "exaone4_5_vision ovis2_5_vision qwen2_5_omni_vision_encoder qwen2_5_vl_vision": _tower(
        _IMAGE, f"{_MERGED}, then sorted by attention window"
    ),
    "lfm3_vl_vision": _tower(_IMAGE, _MERGED, 1e6, kinds=(_mostly_convolutions,)),
    "video_llama_3_vision": _tower(_IMAGE, "patches from 0; tokens in windows of `merge_sizes`"),
    "minimax_m3_vl_vision": _tower(
        ("frame", *_IMAGE),
        _MERGED,
        split=_equal_thirds,
        guards=(Guard("rope_mode", lambda raw: raw in (None, "3d"), "but only '3d' is known. Build the Rope by hand"),),
    ),
    "paddleocr_vl_vision": _tower(_IMAGE, _PATCHES),
    "mlcd mlcd_vision_model": _tower(_IMAGE, f"{_PATCHES}; {_LEARNED_CLASS}"),
    "llava_onevision1_5_vision": _tower(_IMAGE, f"{_MERGED}; {_LEARNED_CLASS}"),
    "pixtral": _PIXTRAL,
    "step3p5_vision": _tower(_COLUMN_ROW, _PATCHES, permuted=True, names=_STEP_NAMES),
    "kimi_k25_vision": _tower(_COLUMN_ROW, _PATCHES, permuted=True, names=_KIMI_NAMES, **_ALTERNATING),
    NOMIC_VISION: _tower(
        _IMAGE,
        "scaled to `ref_feat_shape`; class and register tokens at 0",
        pairing="adjacent",
        fixed_base=True,
        other_keys=("rotary_emb_base", "rotary_emb_interleaved"),  # for its text model
        guards=(
            Guard(
                "use_rotary_pos_emb", bool, "so the model has no RoPE over rows and columns. Build any other by hand"
            ),
            Guard("rotary_emb_fraction", lambda raw: not raw, "so the model rotates twice. Build the Ropes by hand"),
        ),
    ),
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
        _IMAGE, "patch centres from -1 to 1; class and register tokens at 0", 100.0, own_frequencies=_full_circles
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
        _IMAGE,
        "aggregated cells from 1; self-attention only, before `hidden_size` is split into heads",
        pairing="adjacent",
        names={"head_dim": ("hidden_size",)},
        other_keys=("partial_rotary_factor",),  # it only restates how many frequencies `hidden_size` needs
        **_ALTERNATING,
    ),
    "deepseek_ocr2_encoder": _tower(("token",), "`positions` from 0", **_ONE_AXIS),
    "pe_video_encoder": _tower(
        ("frame",), "`positions` from 0, the class token first", 2e4, head=128, pairing="adjacent", **_ONE_AXIS
    ),
    # Refused.
    "vjepa2": VisionFamily(refusal=_NO_ROTATION),
    "lightglue": VisionFamily(refusal="whose angles are learned. Give its tables to ropekit.rotate"),
    """clip_vision_model dinov2 glm_image_vision mllama_vision_model molmo3_vision siglip2_vision_model
        siglip_vision_model vit""": VisionFamily(refusal=NO_ROPE),
}
TOWERS = by_name(_TOWERS)

TOWER_OF = {
    "glm46v": "glm4v_vision",
    "mistral3": "pixtral",
}
"""The tower inside a larger model, where its `model_type` is not the larger one's with a suffix such as `_vision`."""

TOWER_ALWAYS_OF = {
    "minimax_m3_vl": ("minimax_m3_vl_vision", TOWERS["minimax_m3_vl_vision"]),  # its files say clip_vision_model
    "mistral_large4": ("pixtral", _PIXTRAL.but(permuted=True)),
    "step3p7": ("step3p5_vision", TOWERS["step3p5_vision"]),
    PARAMS_JSON: ("pixtral", _PIXTRAL.but(pairing="adjacent", sizes=None)),
}
"""The name and row of a larger model's tower, whatever `model_type` the tower's own config states."""

_VIDEO = ("frame", *_IMAGE)
_TEXT_FIRST = ("text", *_IMAGE)
_UNROTATED = "patches from 0; text is not rotated"
_FITTED = "patches fitted into the trained size; text is not rotated"
_GIVEN = "as the pipeline's position ids"
_TABLES = "Give its tables to ropekit.rotate"


def _model(
    order: tuple[str, ...],
    scale: str,
    base: float = 1e4,
    base_key: str | None = None,
    *,
    head: int | None = 128,
    width: dict[str, int] | None = None,
    **fields: Any,
) -> VisionFamily:
    """A diffusers model. Most have adjacent pairs, and a base that is a constant in their code.

    `width` holds the keys and defaults of its width and its number of heads, if no key states the size of a head.
    """
    names = {"head_dim": ("attention_head_dim", "head_dim"), "rope_theta": (base_key or "rope_theta",)}
    defaults = {"rope_theta": base, "head_dim": None if width else head}
    for name, (key, default) in zip(("hidden_size", "num_attention_heads"), (width or {}).items(), strict=False):
        names[name], defaults[name] = (key,), default
    row = VisionFamily(pairing="adjacent", names=names, defaults=defaults, fixed_base=base_key is None)
    return row.but(coordinates=Coordinates(order, scale), **fields)


def _sequence(base: float = 1e4, base_key: str | None = None, **fields: Any) -> VisionFamily:
    """A model that counts its tokens in one sequence, as those for audio do."""
    return _model(("token",), "`positions` from 0", base, base_key, **{"pairing": "half", **_ONE_AXIS, **fields})


def _with_key(family: VisionFamily, key: str, default: Any, **fields: Any) -> VisionFamily:
    """`family` with one more key, which a rule among `fields` reads."""
    return family.given(**{key: default}).but(other_keys=(key, *family.other_keys), **fields)


def _listing(family: VisionFamily, key: str, *widths: int) -> VisionFamily:
    """A model whose `key` lists the features of each axis, by default `widths`."""

    def split(config: Keys, head_dim: int) -> Pairs:
        value = config.need(key)
        counts = [item.integer(zero=True, most=2**12) for item in value.items(1, 16)]
        if any(count % 2 for count in counts) or (sum(counts) != head_dim and not family.head_is_sum):
            raise value.error(f", but must hold even numbers that add up to the head's {head_dim} features")
        return tuple(count // 2 for count in counts)

    return _with_key(family, key, widths or None, split=split)


def _mrope(family: VisionFamily, *keys: str) -> VisionFamily:
    """A model with the interleaved M-RoPE of Qwen3-VL, whose sections `keys` state."""

    def split(config: Keys, head_dim: int) -> Pairs:
        return interleaved_pairs([item.integer(zero=True) for item in config.need(keys[0]).items(3, 3)], head_dim // 2)

    family = family.but(pairing="half", layout=Interleaved, names={**family.names, keys[0]: keys})
    return _with_key(family, keys[0], (24, 20, 20), split=split)


def _counted(key: str, axes: int, features: int) -> SplitRule:
    """`key` counts what each of the `axes` rotates, with `features` units to a pair."""
    return lambda config, head_dim: (
        (config.need(key).integer(most=head_dim * features // (2 * axes)) // features,) * axes
    )


def _thirds(config: Keys, head_dim: int) -> Pairs:
    """Wan: rows and columns get a third each, rounded down, and frames the rest."""
    side = head_dim // 6
    return shares(2, 1)(config, head_dim)[0] - 2 * side, side, side


def _by_axis(scaling: type[Linear | NTK], *keys: str) -> FrequencyRule:
    """Each axis has a factor of its own: one key lists the three, or three keys hold one each."""

    def rule(config: Keys, base: float, pairs: Pairs) -> Scaling | None:
        values = config.need(keys[0]).items(3, 3) if len(keys) == 1 else map(config.need, keys)
        scalings = tuple(None if value.number() == 1 else scaling(value.number()) for value in values)
        return PerAxis(scalings) if any(scalings) else None

    return rule


def _scaled_time(config: Keys, base: float, pairs: Pairs) -> Scaling | None:
    scale = config.need("rope_temporal_scale").number()
    return None if scale == 1 else PerAxis((Linear(1 / scale), *(None for _ in pairs[1:])))


def _flux(scale: str, base: float = 1e4, base_key: str | None = None, first: str = "image") -> VisionFamily:
    return _listing(_model((first, *_IMAGE), scale, base, base_key), "axes_dims_rope", 16, 56, 56)


def _flux2(scale: str, base: float) -> VisionFamily:
    return _listing(_model(("image", *_IMAGE, "text"), scale, base, "rope_theta"), "axes_dims_rope", 32, 32, 32, 32)


def _hunyuan(order: tuple[str, ...], *widths: int) -> VisionFamily:
    return _listing(_model(order, _UNROTATED, 256.0, "rope_theta"), "rope_axes_dim", *widths)


def _z_image(scale: str, **width: int) -> VisionFamily:
    return _listing(_model(_TEXT_FIRST, scale, 256.0, "rope_theta", width=width), "axes_dims", 32, 48, 48)


_TEXT_AT_0 = "patches from 0; text at 0"
_WAN = _model(_VIDEO, _UNROTATED, split=_thirds)
_EIGHTHS = _model(_VIDEO, _FITTED, head=64, split=shares(16, 2, 3, 3))
_COSMOS = _model(_VIDEO, f"{_UNROTATED}; frames times `24 / fps` if `fps` is given", pairing="half", split=_thirds)
_KANDINSKY = _listing(_model(_VIDEO, "patches from 0; video blocks only", head_is_sum=True), "axes_dims", 16, 24, 24)
_KANDINSKY6 = _with_key(_KANDINSKY, "scale_factor", (1, 2, 2), own_frequencies=_by_axis(Linear, "scale_factor"))
_JOY = _model(_VIDEO, _UNROTATED, 256.0, "theta", width={"hidden_size": 3072, "num_attention_heads": 24})
_LUMINA = _model(
    _TEXT_FIRST,
    "text from 0; the image follows it; patches from 0",
    width={"hidden_size": 2304, "num_attention_heads": 24},
)
_ALLEGRO_SCALES = {"interpolation_scale_t": 2.2, "interpolation_scale_h": 2.0, "interpolation_scale_w": 2.0}

_DIFFUSION: dict[str, VisionFamily] = {
    # Images.
    "ChromaTransformer2DModel FluxControlNetModel FluxTransformer2DModel": _flux(_TEXT_AT_0),
    "BriaFiboTransformer2DModel BriaTransformer2DModel": _with_key(
        _flux(_TEXT_AT_0, 1e4, "rope_theta"), "time_theta", None
    ),
    "Krea2Transformer2DModel": _flux(_TEXT_AT_0, 1000.0, "rope_theta").given(axes_dims_rope=(32, 48, 48)),
    "HiDreamImageTransformer2DModel": _flux(_TEXT_AT_0).given(axes_dims_rope=None),
    "OvisImageTransformer2DModel": _flux("patches from 0; text counts up on rows and columns"),
    "LongCatImageTransformer2DModel": _flux("text counts up on rows and columns; patches follow it", first="modality"),
    "Flux2Transformer2DModel": _flux2("patches and text tokens from 0; reference images at 10, 20, ...", 2000.0),
    "Flux3Transformer2DModel": _flux2(_GIVEN, 1e4),
    "NucleusMoEImageTransformer2DModel QwenImageControlNetModel QwenImageTransformer2DModel": _flux(
        "images from 0; rows and columns centred on 0; text counts up on all axes, from half the longer side"
    ).but(other_keys=("axes_dims_rope", "use_layer3d_rope")),
    "QwenImage21Transformer2DModel": _flux("text counts up on all axes; each image follows it, centred on 0"),
    "ZImageTransformer2DModel": _z_image(
        "text from 1, padded to a multiple of 32; the image follows it; patches from 0", dim=3840, n_heads=30
    ),
    "BriaFibo2Transformer2DModel": _z_image("text from 1; the image follows it; patches from 0", dim=3584, n_heads=28),
    "Lumina2Transformer2DModel": _listing(_LUMINA, "axes_dim_rope", 32, 32, 32),
    "LuminaNextDiT2DModel": _model(
        _IMAGE,
        f"{_UNROTATED}; the pipeline's `scaling_factor` must be 1",
        width={"hidden_size": 2304, "num_attention_heads": 32},
        **_ALTERNATING,
    ),
    "HunyuanImageTransformer2DModel": _hunyuan(_IMAGE, 64, 64),
    "HunyuanDiT2DControlNetModel HunyuanDiT2DModel": _model(_COLUMN_ROW, _FITTED, head=88),
    "PRXTransformer2DModel": _listing(
        _model(_IMAGE, _UNROTATED, 1e4, "theta", width={"hidden_size": 1792, "num_heads": 28}), "axes_dim", 32, 32
    ),
    "CogView4Transformer2DModel": _model(
        _IMAGE,
        "scaled to `rope_axes_dim` and rounded down; text is not rotated",
        head=40,
        pairing="half",
        other_keys=("rope_axes_dim",),
    ),
    "GlmImageTransformer2DModel": _model(_IMAGE, _UNROTATED, head=40, pairing="half"),
    "Ideogram4Transformer2DModel": _mrope(_model(_VIDEO, _GIVEN, 5e6, "rope_theta", head=256), "mrope_section"),
    # Video.
    """AnyFlowTransformer3DModel SkyReelsV2Transformer3DModel WanAnimateTransformer3DModel WanTransformer3DModel
        WanVACETransformer3DModel""": _WAN,
    # WanModel is the class in Wan's own code.
    "WanAnimate2Transformer3DModel WanModel": _model(
        _VIDEO, _UNROTATED, split=_thirds, width={"dim": 5120, "num_heads": 40}
    ),
    "SanaVideoTransformer3DModel": _WAN.given(head_dim=112),
    "ChronoEditTransformer3DModel": _model(
        _VIDEO,
        f"{_UNROTATED}; the second of two frames at `rope_temporal_skip_len - 1`",
        split=_thirds,
        other_keys=("rope_temporal_skip_len",),
    ),
    "HeliosTransformer3DModel": _listing(_model(_VIDEO, _UNROTATED, 1e4, "rope_theta"), "rope_dim", 44, 42, 42),
    "HunyuanVideo15Transformer3DModel HunyuanVideoTransformer3DModel MotifVideoTransformer3DModel": _hunyuan(
        _VIDEO, 16, 56, 56
    ),
    "PAN2Transformer3DModel": _with_key(
        _hunyuan(_VIDEO, 16, 56, 56), "rope_temporal_scale", 2 / 3, own_frequencies=_scaled_time
    ),
    "JoyImageEditPlusTransformer3DModel JoyImageEditTransformer3DModel": _listing(_JOY, "rope_dim_list", 16, 56, 56),
    "CogVideoXTransformer3DModel ConsisIDTransformer3DModel": _EIGHTHS.but(
        coordinates=Coordinates(_VIDEO, f"{_FITTED}; with `patch_size_t`, patches from 0"),
        guards=(Guard("use_rotary_positional_embeddings", bool, "so the model has no RoPE"),),
    ),
    "EasyAnimateTransformer3DModel": _EIGHTHS,
    "AllegroTransformer3DModel": _model(
        _VIDEO,
        _UNROTATED,
        head=96,
        pairing="half_per_axis",
        split=shares(6, 1, 1, 1),
        own_frequencies=_by_axis(Linear, *_ALLEGRO_SCALES),
    ).given(**_ALLEGRO_SCALES),
    "CosmosControlNetModel CosmosTransformer3DModel": _with_key(
        _COSMOS, "rope_scale", (2.0, 1.0, 1.0), own_frequencies=_by_axis(NTK, "rope_scale")
    ),
    "Cosmos3OmniTransformer": _mrope(
        _model(
            _VIDEO,
            _GIVEN,
            5e6,
            "rope_theta",
            other_keys=("unified_3d_mrope_reset_spatial_ids", "unified_3d_mrope_temporal_modality_margin"),
        ),
        "rope_axes_dim",
        "rope_scaling.mrope_section",
    ),
    "Kandinsky5Transformer3DModel KandinskyS2VTransformer3DModel": _KANDINSKY.but(
        coordinates=Coordinates(_VIDEO, "patches from 0, divided by the call's `scale_factor`; video blocks only")
    ),
    "Kandinsky6SRTransformer3DModel": _KANDINSKY6,
    "Kandinsky6Transformer3DModel": _KANDINSKY6.given(axes_dims=(32, 48, 48)).but(other_keys=("ca_rope",)),
    "MiniMaxH3ImageTransformer2DModel MiniMaxH3Transformer3DModel": _with_key(
        _model(_VIDEO, _GIVEN, 1e4, "rope_theta", pairing="half"),
        "rope_freq_dim",
        16,
        split=_counted("rope_freq_dim", 3, 1),
    ),
    # One sequence.
    """AceStepAudioTokenDetokenizer AceStepAudioTokenizer AceStepConditionEncoder AceStepLyricEncoder
        AceStepTimbreEncoder AceStepTransformer1DModel""": _sequence(1e6, "rope_theta"),
    "AnimaTextConditioner": _sequence(width={"model_dim": 1024, "num_attention_heads": 16}),
    "LongCatAudioDiTTransformer": _sequence(1e5, width={"dit_dim": 1536, "dit_heads": 24}),
    "MiniMaxMusic3Transformer1DModel": _with_key(
        _sequence(head=64), "rotary_dim", 32, split=_counted("rotary_dim", 1, 2)
    ),
    "OmniGenTransformer2DModel": _sequence(
        1e4, "rope_base", width={"hidden_size": 3072, "num_attention_heads": 32}
    ).given(max_position_embeddings=131072, original_max_position_embeddings=4096),
    "StableAudioDiTModel": _sequence(head=64, split=shares(4, 1)),
    "StableAudio3DiTModel": _sequence(width={"embed_dim": 1536, "num_heads": 24}, split=shares(4, 1)),
    # Refused.
    """LTX2TextConnectors LTX2VideoTransformer3DModel LTXVideoTransformer3DModel
        SanaWMLTX2RefinerTransformer3DModel""": VisionFamily(
        refusal=f"whose heads each have other frequencies. {_TABLES}"
    ),
    "MochiTransformer3DModel": VisionFamily(refusal=f"whose frequencies are learned. {_TABLES}"),
    "AnyFlowFARTransformer3DModel HunyuanVideoFramepackTransformer3DModel": VisionFamily(
        refusal=f"which averages cos and sin over the patches of earlier frames. {_TABLES}"
    ),
    "ErnieImageTransformer2DModel": VisionFamily(refusal=_NO_ROTATION),
    "SanaWMTransformer3DModel": VisionFamily(refusal="which also transforms queries and keys by the camera's pose"),
    """FluxMultiControlNetModel HunyuanDiT2DMultiControlNetModel QwenImageMultiControlNetModel
        ZImageControlNetModel""": VisionFamily(refusal="which has its transformer's RoPE. Pass that model's config"),
    """AutoencoderKLMiniMaxH3 AutoencoderKLMiniMaxH3Image AutoencoderKLPH3Image AutoencoderSAME
        LTX2VideoDiffusionDecoderModel""": VisionFamily(
        refusal="an autoencoder, whose RoPE is not read. Build it by hand"
    ),
    """AuraFlowTransformer2DModel DiTTransformer2DModel PixArtTransformer2DModel SD3Transformer2DModel
        UNet2DConditionModel""": VisionFamily(refusal=NO_ROPE),
}
DIFFUSION = by_name(_DIFFUSION)
