"""The table of transformers' vision towers, by `model_type`. The tests run each row against the tower's own code."""

import math
from typing import Any

from ..axes import Interleaved
from ..scaling import Frequencies, Linear, PerAxis, Scaling
from .description import Coordinates
from .family import Guard, rows
from .keys import Keys
from .patterns import FULL
from .vision_family import Pairs, VisionFamily, whole_pairs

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


def _thirds(config: Keys, head_dim: int) -> Pairs:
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

TOWERS: dict[str, VisionFamily] = rows(
    (
        """cohere_compass_vision dots3_note_vision_encoder ernie4_5_vl_moe_vision glm5_next_vision glm_ocr_vision
        qwen3_5_moe_vision qwen3_5_vision qwen4_exp_vision qwen4_moe_vision qwen4_vision""",
        _QWEN,
    ),
    ("glm4v_moe_vision glm4v_vision", _QWEN.but(sizes=(1536, 12))),
    ("qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision qwen3_vl_vision", _QWEN.but(sizes=(1152, 16))),
    ("qwen2_vl_vision", _tower(_ROW_COLUMN, _MERGED, names={"hidden_size": ("embed_dim",)}, sizes=(1280, 16))),
    (
        "exaone4_5_vision ovis2_5_vision qwen2_5_omni_vision_encoder qwen2_5_vl_vision",
        _tower(_ROW_COLUMN, f"{_MERGED}, then sorted by attention window"),
    ),
    ("lfm3_vl_vision", _tower(_ROW_COLUMN, _MERGED, 1e6, kinds=(_mostly_convolutions,))),
    ("video_llama_3_vision", _tower(_ROW_COLUMN, "patches from 0; tokens in windows of `merge_sizes`")),
    ("minimax_m3_vl_vision", _tower(("frame", *_ROW_COLUMN), _MERGED, split=_thirds)),
    ("paddleocr_vl_vision", _tower(_ROW_COLUMN, _PATCHES)),
    ("mlcd mlcd_vision_model", _tower(_ROW_COLUMN, f"{_PATCHES}; {_LEARNED_CLASS}")),
    ("llava_onevision1_5_vision", _tower(_ROW_COLUMN, f"{_MERGED}; {_LEARNED_CLASS}")),
    ("pixtral", _PIXTRAL),
    ("step3p5_vision", _tower(_COLUMN_ROW, _PATCHES)),
    ("kimi_k25_vision", _tower(_COLUMN_ROW, _PATCHES, **_ALTERNATING)),
    ("gemma4_vision", _tower(_COLUMN_ROW, _PATCHES, 100.0, head=64, pairing="half_per_axis")),
    ("muse_glimmer_vision muse_spark_vision", _tower(_COLUMN_ROW, "patches from 1; tokens sorted by attention window")),
    (
        "inkling2_vision",
        _tower(
            _COLUMN_ROW,
            "patches from 1, in windows of `spatial_merge_size`; the class token comes first, at 0",
            pairing="adjacent",
        ),
    ),
    (
        "llama4_vision_model",
        _tower(_COLUMN_ROW, "patches from 1; the class token comes last, at 0", pairing="adjacent", sizes=(768, 16)),
    ),
    (
        "dinov3_vit eomt_dinov3 sapiens2",
        _tower(
            _ROW_COLUMN, "patch centres from -1 to 1; class and register tokens at 0", 100.0, axis_scaling=_full_circles
        ),
    ),
    (
        "sam3_vit_model",
        _tower(
            _COLUMN_ROW,
            "patches from 0 in each window; in global layers, the image is scaled to `window_size`",
            pairing="adjacent",
        ),
    ),
    (
        "edgetam_video sam2_video sam3_tracker_video",
        _tower(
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
    ),
    (
        "efficientloftr",
        _tower(
            _ROW_COLUMN,
            "aggregated cells from 1; self-attention only, before `hidden_size` is split into heads",
            pairing="adjacent",
            names={"head_dim": ("hidden_size",)},
            other_keys=("partial_rotary_factor",),  # it only restates how many frequencies `hidden_size` needs
            **_ALTERNATING,
        ),
    ),
    ("deepseek_ocr2_encoder", _tower(("token",), "`positions` from 0", split=_one_axis, layout=None)),
    (
        "pe_video_encoder",
        _tower(
            ("frame",),
            "`positions` from 0, the class token first",
            2e4,
            head=128,
            pairing="adjacent",
            split=_one_axis,
            layout=None,
        ),
    ),
    # Refused.
    (
        "vjepa2",
        VisionFamily(refusal="whose formula is not a rotation: the two features of a pair get different angles"),
    ),
    ("lightglue", VisionFamily(refusal="whose angles are learned. Give its tables to ropekit.rotate")),
    (
        """clip_vision_model dinov2 glm_image_vision mllama_vision_model molmo3_vision siglip2_vision_model
        siglip_vision_model vit""",
        VisionFamily(refusal="whose attention has no RoPE, whatever keys its config holds"),
    ),
)

TOWER_OF = {
    "glm46v": "glm4v_vision",
    "mistral3": "pixtral",
    "step3p7": "step3p5_vision",
}
"""The tower inside a larger model, where its `model_type` is not the larger one's with a suffix such as `_vision`."""
