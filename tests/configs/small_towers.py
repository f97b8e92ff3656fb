"""Small random vision towers of transformers, each with inputs and the coordinates of its tokens."""

import importlib
import inspect
import re
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES, model_type_to_module_name

from ropekit.positions import grid
from tests.configs import peer
from tests.configs.vision_peer import COLUMNS, HEAD_DIM, ROWS, Small

PATCH = 2
_WIDTH = 2 * HEAD_DIM
_SMALL = {
    r"(out_|text_|memory_attention_)?hidden_size|embed_dim|(projector_(in|out)put|adapter_(in|out))_dim": _WIDTH,
    r"(moe_)?intermediate_size|projection_(hidden_dim|intermediate_size)": _WIDTH,
    r"num_(attention_|key_value_(attention_)?)?heads|memory_attention_num_attention_heads": 2,
    "depth|num_hidden_layers|memory_attention_num_layers": 4,
    "temporal_patch_size|patch_temporal": 1,
    "head_dim": HEAD_DIM,
    "patch_size": PATCH,
    "image_size": COLUMNS * PATCH,
    "vocab_size": 8,
}
"""Patterns of config keys, and their values in a small tower."""
_MORE_KEYS = {
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"] * 4},
    "efficientloftr": {
        "partial_rotary_factor": 1.0,
        "num_attention_layers": 1,
        "stage_num_blocks": [1, 1, 1],
        "out_features": [8, 8, _WIDTH],
        "stage_stride": [2, 1, 2],
        "q_aggregation_kernel_size": 1,
        "q_aggregation_stride": 1,
        "kv_aggregation_kernel_size": 1,
        "kv_aggregation_stride": 1,
    },
    "eomt_dinov3": {"num_blocks": 1, "num_queries": 2},
    "llama4_vision_model": {"intermediate_size": 4 * _WIDTH, "vision_output_dim": _WIDTH},
    "sam3_vit_model": {"window_size": 4, "global_attn_indexes": [0], "pretrain_image_size": COLUMNS * PATCH},
}
_MEMORY_ATTENTION = {
    "edgetam_video": "EdgeTamVideoMemoryAttention",
    "sam2_video": "Sam2VideoMemoryAttention",
    "sam3_tracker_video": "Sam3TrackerVideoMemoryAttention",
}
# No field of these towers' configs speaks of RoPE.
_WITHOUT_A_ROPE_FIELD = {"lightglue", "vjepa2"}
_VISION = re.compile(r"vision(?!_text)|^(?!pe_audio).*video|_vit|pixtral|mlcd|sapiens|loftr|dinov3|ocr2_encoder")


@cache
def rotary_towers() -> list[str]:
    """Every `model_type` of the installed transformers that is a vision model with RoPE."""
    models = Path(transformers.__file__).parent / "models"
    found = set(_WITHOUT_A_ROPE_FIELD)
    for model_type, name in CONFIG_MAPPING_NAMES.items():
        files = (models / model_type_to_module_name(model_type)).glob("configuration_*.py")
        body = re.compile(rf"^class {name}\(.*?(?=^class |\Z)", re.M | re.S)
        text = "".join(match[0] for file in files if (match := body.search(file.read_text(encoding="utf-8"))))
        if '"axial"' in text or (
            _VISION.search(model_type) and re.search(r"^    rope_(parameters|theta)\b", text, re.M)
        ):
            found.add(model_type)
    return sorted(found - {"glm_image_vision"})  # its config says "axial", but its code rotates nothing


def small_config(model_type: str, **keys):
    """The config of a tower with four layers and two heads of `HEAD_DIM` features. `keys` change it further."""
    cls = CONFIG_MAPPING[model_type]
    fields = cls.__dataclass_fields__
    sizes = {key: value for pattern, value in _SMALL.items() for key in fields if re.fullmatch(pattern, key)}
    if model_type in _MEMORY_ATTENTION:
        sizes = {key: value for key, value in sizes.items() if key.startswith("memory_attention")}
        sizes |= {f"memory_attention_rope_{key}_sizes": [COLUMNS, ROWS] for key in ("feat", "k")}
    config = cls(**sizes | _MORE_KEYS.get(model_type, {}) | keys)
    if model_type == "sam3_tracker_video":  # its constructor derives this from the backbone's image size
        config.memory_attention_rope_feat_sizes = [COLUMNS, ROWS]
    return config


def small_tower(model_type: str, **keys) -> Small:
    config = small_config(model_type, **keys)
    config._attn_implementation = "sdpa"
    code = importlib.import_module(peer.module_of(model_type))
    if model_type in _MEMORY_ATTENTION:
        cls = getattr(code, _MEMORY_ATTENTION[model_type])
    else:
        classes = [
            value
            for name, value in vars(code).items()
            if inspect.isclass(value)
            and getattr(value, "config_class", None) is type(config)
            and "PreTrained" not in name
        ]
        cls = min(classes, key=lambda cls: not cls.__name__.endswith("Model"))
    # PE Video's embedder is a timm model. The encoder gets embedded frames in its place.
    without_timm = mock.patch.object(code, "PeVideoEncoderEmbedder", torch.nn.Identity, create=True)
    with torch.random.fork_rng(), without_timm:
        torch.manual_seed(0)
        model = cls(config).eval()
        model.config = config
        return Small(model, *_inputs_and_coords(model_type, model, config))


def _inputs_and_coords(model_type, model, config):
    tokens = ROWS * COLUMNS
    image = {"pixel_values": torch.randn(1, 3, ROWS * PATCH, COLUMNS * PATCH)}
    square = {"pixel_values": torch.randn(1, 3, COLUMNS * PATCH, COLUMNS * PATCH)}
    plain, merged = grid(ROWS, COLUMNS), grid(ROWS, COLUMNS, merge=2)
    match model_type:
        case "dinov3_vit" | "sapiens2":
            return image, grid(ROWS, COLUMNS, normalize=True, prefix=1 + config.num_register_tokens)
        case "eomt_dinov3":
            return square, grid(COLUMNS, COLUMNS, normalize=True, prefix=1 + config.num_register_tokens)
        case "mlcd" | "mlcd_vision_model":
            model.class_pos_emb.data.zero_()
            return image, grid(ROWS, COLUMNS, prefix=1)
        case "pixtral":
            return image, plain
        case "step3p5_vision":
            return image, _swapped(plain)
        case "llama4_vision_model":
            return square, np.concatenate((_swapped(grid(COLUMNS, COLUMNS)) + 1, [[0, 0]]))
        case "sam3_vit_model":
            return square, _swapped(grid(COLUMNS, COLUMNS, reference=(config.window_size,) * 2))
        case "gemma4_vision":
            ids = torch.tensor(_swapped(grid(COLUMNS, COLUMNS)))[None]
            return {"pixel_values": torch.rand(1, COLUMNS**2, 3 * PATCH**2), "pixel_position_ids": ids}, ids[0].numpy()
        case "efficientloftr":
            # Its cross-attention has no RoPE, and as many keys as its self-attention, so it is left out.
            model.local_feature_transformer.layers[0].cross_attention.forward = lambda x, *args, **kwargs: x
            return {"pixel_values": torch.randn(1, 2, 3, 4 * ROWS, 4 * COLUMNS)}, plain + 1
        case "deepseek_ocr2_encoder":
            return {"inputs_embeds": torch.randn(1, tokens, _WIDTH), "num_patches": tokens // 2}, grid(tokens)
        case "pe_video_encoder":
            model.embedder.forward = lambda videos, padding_mask=None: (videos, padding_mask)
            return {"pixel_values_videos": torch.randn(1, tokens, _WIDTH)}, grid(1 + tokens)
        case _ if model_type in _MEMORY_ATTENTION:
            memory = torch.randn(2 * tokens, 1, 64)
            inputs = {"current_vision_features": torch.randn(tokens, 1, _WIDTH), "memory": memory}
            inputs |= {"num_spatial_memory_tokens": 2} if model_type == "edgetam_video" else {}
            return inputs | {"memory_posision_embeddings": memory}, _swapped(plain)
    pixels, sizes = list(inspect.signature(model.forward).parameters)[:2]
    inputs = {pixels: torch.randn(tokens, 3 * PATCH**2), sizes: torch.tensor([[1, ROWS, COLUMNS]])}
    match model_type:
        case "kimi_k25_vision":
            return inputs | {pixels: inputs[pixels].view(tokens, 3, PATCH, PATCH)}, _swapped(plain)
        case "paddleocr_vl_vision":
            return inputs | {pixels: inputs[pixels].view(1, tokens, 3, PATCH, PATCH)}, plain
        case "muse_glimmer_vision" | "muse_spark_vision":
            return inputs, _swapped(plain) + 1
        case "inkling2_vision":
            windows = {
                pixels: torch.randn(tokens // 4, 2 * PATCH, 2 * PATCH, 3),
                sizes: torch.tensor([[1, ROWS // 2, COLUMNS // 2]]),
            }
            return windows, np.concatenate(([[0, 0]], _swapped(merged) + 1))
        case "llava_onevision1_5_vision":
            model.cls_embeddings.class_pos_emb.data.zero_()
            return inputs, grid(ROWS, COLUMNS, merge=2, prefix=1)
        case "video_llama_3_vision":
            return inputs | {"merge_sizes": torch.tensor([2])}, merged
        case "minimax_m3_vl_vision":
            video = {pixels: inputs[pixels].repeat(2, 1), sizes: torch.tensor([[2, ROWS, COLUMNS]])}
            return video, grid(2, ROWS, COLUMNS, merge=2)
    return inputs, merged


def _swapped(coords):
    """Column first, then row."""
    return coords[:, [1, 0]]
