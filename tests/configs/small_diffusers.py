"""Small random transformers of diffusers, each with inputs and the coordinates of its tokens."""

import inspect
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ropekit.positions import grid
from tests.configs.vision_peer import COLUMNS, HEAD_DIM, ROWS, Small

FRAMES, TEXT, CHANNELS, FEATURES = 2, 3, 4, 16
_SMALL = {
    "num_layers|num_single_layers|n_layers|(num|n)_refiner_layers|approximator_layers|num_text_layers": 1,
    "num_(layerwise|refiner)_text_blocks": 1,
    "(text_)?num_(attention|key_value|kv)_heads|n_(kv_)?heads": 2,
    "attention_head_dim": HEAD_DIM,
    "dim|hidden_size|text_hidden_dim": 2 * HEAD_DIM,
    "(vace_)?in_channels|out_channels": CHANNELS,
    r"(joint_attention|pooled_projection|text|text_embed(_2)?|text_encoder|image_embed|cap_feat|ffn|time_embed)_dim"
    "|(text_)?intermediate_size|approximator_hidden_dim|prior_vq_quantizer_codebook_size": FEATURES,
}
"""Patterns of constructor arguments, and their values in a small model."""
_AXES_KEYS = ("axes_dims_rope", "axes_dim_rope", "axes_dims", "rope_axes_dim", "rope_dim")
_AXES = {2: (12, 20), 3: (8, 10, 14), 4: (4, 8, 14, 6)}
_MORE_KEYS = {
    "CogVideoXTransformer3DModel": {"use_rotary_positional_embeddings": True, "sample_height": 12, "sample_width": 18},
    "CogView4Transformer2DModel": {"rope_axes_dim": (9, 10)},
    "CosmosTransformer3DModel": {"rope_scale": (2.0, 1.0, 3.0), "concat_padding_mask": False},
    "NucleusMoEImageTransformer2DModel": {"moe_enabled": False, "patch_size": 1},
    "QwenImageControlNetModel": {"patch_size": 1},
    "QwenImageTransformer2DModel": {"patch_size": 1},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
}


def model_class(name: str):
    return getattr(pytest.importorskip("diffusers", reason="diffusers is not installed"), name)


def small_transformer(name: str, **keys) -> Small:
    """A model with one block of each kind, and two heads of `HEAD_DIM` features. `keys` change it further."""
    cls = model_class(name)
    parameters = inspect.signature(cls.__init__).parameters
    sizes = {key: value for pattern, value in _SMALL.items() for key in parameters if re.fullmatch(pattern, key)}
    sizes |= {key: _AXES[len(parameters[key].default)] for key in _AXES_KEYS if key in parameters}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = cls(**sizes | _MORE_KEYS.get(name, {}) | keys).eval()
        inputs, coords = _inputs_and_coords(name, model.config)
    accepted = inspect.signature(model.forward).parameters
    return Small(model, {key: value for key, value in inputs.items() if key in accepted}, coords)


def _inputs_and_coords(name, config):
    """Inputs for any family, of which each takes some."""
    text, mask = torch.randn(1, TEXT, FEATURES), torch.ones(1, TEXT, dtype=torch.bool)
    patches = torch.randn(1, ROWS * COLUMNS, CHANNELS)
    size = torch.tensor([[64.0, 64.0]])
    inputs = {
        "hidden_states": patches,
        "controlnet_cond": patches,
        "encoder_hidden_states": text,
        "encoder_attention_mask": mask,
        "pooled_projections": text[:, 0],
        "timestep": torch.tensor([1]),
        "guidance": torch.ones(1) if config.get("guidance_embeds") else None,
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), size),
    }
    image, video = grid(1, ROWS, COLUMNS), grid(FRAMES, ROWS, COLUMNS)

    def latents(*frames):
        patch = np.ravel(config.get("patch_size", 2))[-1]
        return {"hidden_states": torch.randn(1, CHANNELS, *frames, ROWS * patch, COLUMNS * patch)}

    if name.startswith(("QwenImage", "Nucleus")):
        centred = grid(1, ROWS, COLUMNS, center=True)
        after = np.repeat(max(ROWS, COLUMNS) // 2 + grid(TEXT), 3, axis=1)
        coords = np.concatenate((centred, after) if name.startswith("Nucleus") else (after, centred))
        return inputs | {"img_shapes": [[(1, ROWS, COLUMNS)]]}, coords
    if "axes_dims_rope" in config:  # Flux and its relatives, whose pipelines make the coordinates
        ids = torch.randint(20, (TEXT + ROWS * COLUMNS, len(config.axes_dims_rope))).float()
        inputs |= {"txt_ids": ids[:TEXT], "img_ids": ids[TEXT:], "position_ids": ids, "text_encoder_layers": [text] * 2}
        if name.startswith("Krea2"):
            inputs["encoder_hidden_states"] = torch.randn(1, TEXT, 1, 2 * HEAD_DIM)
        return inputs, ids.numpy()
    match name:
        case "ZImageTransformer2DModel":
            inputs = {"x": [latents(1)["hidden_states"][0]], "t": torch.ones(1), "cap_feats": [text[0]]}
            padding = np.zeros((32 - len(image), 3), int)
            return inputs, np.concatenate((np.add(image, (33, 0, 0)), padding, np.add(grid(32, 1, 1), (1, 0, 0))))
        case "Lumina2Transformer2DModel":
            return inputs | latents(), np.concatenate((grid(TEXT, 1, 1), np.add(image, (TEXT, 0, 0))))
        case "CogVideoXTransformer3DModel":
            inputs["hidden_states"] = latents(FRAMES)["hidden_states"].transpose(1, 2)
            inputs["image_rotary_emb"] = _cogvideox_tables(config)
            reference = (config.sample_height // 2, config.sample_width // 2)
            return inputs, grid(FRAMES, ROWS, COLUMNS, prefix=TEXT, reference=reference)
        case "CogView4Transformer2DModel":
            return inputs | latents(), np.floor(grid(ROWS, COLUMNS, prefix=TEXT, reference=config.rope_axes_dim))
        case "GlmImageTransformer2DModel":
            prior = torch.zeros(1, ROWS * COLUMNS, dtype=torch.long)
            inputs |= {"prior_token_id": prior, "prior_token_drop": prior.bool()}
            return inputs | latents(), grid(ROWS, COLUMNS, prefix=TEXT)
        case "HunyuanImageTransformer2DModel":
            return inputs | latents(), _then_text(grid(ROWS, COLUMNS), TEXT)
        case "HunyuanVideo15Transformer3DModel":
            inputs |= {"encoder_hidden_states_2": text, "encoder_attention_mask_2": mask, "image_embeds": text}
            return inputs | latents(FRAMES), _then_text(video, 3 * TEXT)
        case "HunyuanVideoTransformer3DModel" | "MotifVideoTransformer3DModel" | "PAN2Transformer3DModel":
            return inputs | latents(FRAMES), _then_text(video, TEXT)
    return inputs | latents(FRAMES) | {"control_hidden_states": latents(FRAMES)["hidden_states"]}, video


def _then_text(coords, tokens):
    return np.pad(coords, ((0, tokens), (0, 0)))


def _cogvideox_tables(config):
    """CogVideoX's pipeline makes them, not its transformer."""
    pipeline = model_class("CogVideoXPipeline")
    stand_in = SimpleNamespace(transformer=SimpleNamespace(config=config), vae_scale_factor_spatial=1)
    return pipeline._prepare_rotary_positional_embeddings(stand_in, 2 * ROWS, 2 * COLUMNS, FRAMES, "cpu")
