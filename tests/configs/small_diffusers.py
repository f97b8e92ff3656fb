"""Small random transformers of diffusers, each with inputs and the coordinates of its tokens."""

import functools
import importlib
import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from ropekit.configs.tables.vision import DIFFUSION
from ropekit.positions import grid
from tests.configs.vision_peer import COLUMNS, HEAD_DIM, ROWS, Small

FRAMES, TEXT, CHANNELS, FEATURES = 2, 3, 4, 16
_SMALL = {
    "num_layers|num_single_layers|n_layers|(num|n)_refiner_layers|approximator_layers|num_text_layers": 1,
    r"num_\w+_blocks|num_\w*hidden_layers|(dit_)?depth|(mmdit|perceiver_num)_layers|n_controlnet_blocks": 1,
    "(text_)?num_(attention|key_value|kv|cross_attention|key_value_attention)_heads|(n|n_kv|num|dit)_heads": 2,
    "(attention_|cross_attention_)?head_dim": HEAD_DIM,
    "((model|target|source|dit|embed|cross_attention)_)?dim|hidden_size|text_hidden_dim|model_channels": 2 * HEAD_DIM,
    "global_states_input_dim": 2 * HEAD_DIM,
    "(vace_)?in_channels|(out|io)_channels|(in|out)_visual_dim": CHANNELS,
    r"(ff|ff_inner|time|freq|in_text|in_audio|adaln|adaln_lora|context_in|llm_features|condition|dit_text|text_emb"
    r"|time_embed_hidden|cond_token|global_cond|cross_attention_input|fsq|image|timbre_hidden)_dim2?"
    "|(target_)?vocab_size|caption_channels|cross_attention_dim_t5": FEATURES,
    r"(joint_attention|pooled_projection|text|text_embed(_2)?|text_encoder|image_embed|cap_feat|ffn|time_embed)_dim"
    "|(text_)?intermediate_size|approximator_hidden_dim|prior_vq_quantizer_codebook_size": FEATURES,
}
"""Patterns of constructor arguments, and their values in a small model."""
_AXES_KEYS = ("axes_dims_rope", "axes_dim_rope", "axes_dims", "rope_axes_dim", "rope_dim", "rope_dim_list")
_AXES = {2: (12, 20), 3: (8, 10, 14), 4: (4, 8, 14, 6)}
_COGVIDEOX = {"use_rotary_positional_embeddings": True, "sample_height": 12, "sample_width": 18}
_HUNYUAN_DIT = {"patch_size": 2, "text_len": TEXT, "text_len_t5": TEXT, "use_style_cond_and_image_meta_size": False}
_MORE_KEYS = {
    "AllegroTransformer3DModel": {"attention_head_dim": 48, "sample_height": 2 * ROWS, "sample_width": 2 * COLUMNS},
    "BriaFibo2Transformer2DModel": {"injection_layer_ids": (), "min_num_gist_tokens": 4, "max_num_gist_tokens": 4},
    "CogVideoXTransformer3DModel": _COGVIDEOX,
    "CogView4Transformer2DModel": {"rope_axes_dim": (9, 10)},
    "ConsisIDTransformer3DModel": _COGVIDEOX,
    "Cosmos3OmniTransformer": {"rope_scaling": {"mrope_section": [7, 5, 4]}, "dtype": "float32"},
    "CosmosControlNetModel": {"rope_scale": (2.0, 1.0, 3.0), "in_channels": 6, "latent_channels": 6},
    "CosmosTransformer3DModel": {"rope_scale": (2.0, 1.0, 3.0), "concat_padding_mask": False},
    "EasyAnimateTransformer3DModel": {"patch_size": 2},
    "HiDreamImageTransformer2DModel": {
        "patch_size": 2,
        "axes_dims_rope": _AXES[3],
        "caption_channels": [FEATURES] * 2,
        "llama_layers": [0, 0],
        "num_routed_experts": 0,
        "max_resolution": (2 * ROWS, 2 * COLUMNS),
    },
    "HunyuanDiT2DControlNetModel": _HUNYUAN_DIT | {"transformer_num_layers": 4},
    "HunyuanDiT2DModel": _HUNYUAN_DIT,
    "Ideogram4Transformer2DModel": {"mrope_section": (7, 3, 2)},
    "Kandinsky6SRTransformer3DModel": {"patch_size": (1, 2, 2), "scale_factor": (1.0, 2.0, 3.0)},
    "Kandinsky6Transformer3DModel": {"visual_cond": False, "scale_factor": (1.0, 2.0, 3.0)},
    "KandinskyS2VTransformer3DModel": {"enable_framepack": False},
    "MiniMaxH3ImageTransformer2DModel": {"rope_freq_dim": 4},
    "MiniMaxH3Transformer3DModel": {"rope_freq_dim": 4},
    "MiniMaxMusic3Transformer1DModel": {"rotary_dim": 12},
    "NucleusMoEImageTransformer2DModel": {"moe_enabled": False, "patch_size": 1},
    "OmniGenTransformer2DModel": {
        "pad_token_id": 0,
        "pos_embed_max_size": 8,
        "rope_scaling": {"type": "su", "short_factor": [1 + i / 8 for i in range(16)], "long_factor": [9.0] * 16},
    },
    "PRXTransformer2DModel": {"axes_dim": list(_AXES[2])},
    "QwenImageControlNetModel": {"patch_size": 1},
    "QwenImageTransformer2DModel": {"patch_size": 1},
    "StableAudio3DiTModel": {"embed_dim": 128, "num_memory_tokens": 2},
    "WanAnimate2Transformer3DModel": {"in_dim": 2 * CHANNELS, "text_len": TEXT, "use_img_emb": False},
    "WanAnimateTransformer3DModel": {
        "in_channels": 2 * CHANNELS + 4,
        "latent_channels": CHANNELS,
        "image_dim": None,
        "motion_encoder_size": 4,
        "motion_encoder_channel_sizes": {"4": 8},
        **dict.fromkeys(("motion_style_dim", "motion_encoder_dim", "face_encoder_hidden_dim"), FEATURES),
        "motion_dim": 4,
        "inject_face_latents_blocks": 1,
    },
    "WanVACETransformer3DModel": {"vace_layers": [0]},
}


def model_class(name: str):
    diffusers = pytest.importorskip("diffusers", reason="diffusers is not installed")
    if hasattr(diffusers, name):
        return getattr(diffusers, name)
    return getattr(importlib.import_module(rotary_models()[name]), name)


@functools.cache
def rotary_models() -> dict[str, str]:
    """The module of each model in the installed diffusers whose file speaks of RoPE."""
    root = Path(pytest.importorskip("diffusers", reason="diffusers is not installed").__file__).parent
    found = {}
    for file in root.rglob("*.py"):
        code = file.read_text(encoding="utf-8")
        if "ModelMixin" in code and re.search("rotary|(?<!p)rope", code, re.I):
            module = ".".join(file.relative_to(root.parent).with_suffix("").parts)
            found |= dict.fromkeys(re.findall(r"^class (\w+)\([^)]*ModelMixin", code, re.M), module)
    return found


def small_transformer(name: str, **keys) -> Small:
    """A model with one block of each kind, and two heads of `HEAD_DIM` features. `keys` change it further."""
    cls = model_class(name)
    parameters = inspect.signature(cls.__init__).parameters
    sizes = {key: value for pattern, value in _SMALL.items() for key in parameters if re.fullmatch(pattern, key)}
    sizes |= {key: _AXES[len(parameters[key].default)] for key in _AXES_KEYS if _default(parameters, key)}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = cls(**sizes | _MORE_KEYS.get(name, {}) | keys).eval()
        inputs, coords = _inputs_and_coords(name, model.config)
    accepted = inspect.signature(model.forward).parameters
    return Small(model, {key: value for key, value in inputs.items() if key in accepted}, coords, _stand_ins(cls))


def _stand_ins(cls):
    def attend(q, k, v, **options):
        return torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    def linear_attention(left, rotated):
        attend(*[(rotated if rotated.shape[-1] == HEAD_DIM else rotated.mT).transpose(1, 2)] * 3)
        return left @ rotated

    torchvision = mock.Mock(**{"functional.resize": lambda mask, *args, **options: mask})
    sparse = {"dispatch_attention_fn": attend, "nabla_block_mask": mock.Mock(), "FRACTAL_BLOCK_SIZE": 1}
    return {
        "CosmosControlNetModel": {f"{cls.__module__}.transforms": torchvision},
        "Kandinsky5Transformer3DModel": {"torch.bfloat16": torch.float32},  # to which it rounds what it rotates
        "Kandinsky6SRTransformer3DModel": {f"{cls.__module__}.{name}": value for name, value in sparse.items()},
        "SanaVideoTransformer3DModel": {"torch.matmul": linear_attention, "torch.nn.functional.relu": torch.clone},
    }.get(cls.__name__, {})


def _default(parameters, key):
    return key in parameters and parameters[key].default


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

    if DIFFUSION[name].layout is None:
        return _sequence(name, inputs, latents)
    if name == "QwenImage21Transformer2DModel":
        slots = torch.arange(TEXT + ROWS * COLUMNS // 4)[None] >= TEXT
        after = np.add(grid(1, ROWS, COLUMNS, center=True), (TEXT, 0, 0))
        inputs |= {"img_shapes": [[(1, ROWS, COLUMNS)]], "img_mask": slots}
        return inputs, np.concatenate((np.repeat(grid(TEXT), 3, axis=1), after))
    if name == "HiDreamImageTransformer2DModel":
        inputs |= {"timesteps": torch.ones(1), "pooled_embeds": text[:, 0]}
        inputs |= {"encoder_hidden_states_t5": text, "encoder_hidden_states_llama3": [text]}
        return inputs | latents(), _then_text(image, 3 * TEXT)
    if name.startswith(("Cosmos3", "Ideogram", "MiniMaxH3")):
        return _packed(name, inputs, latents)
    if name.startswith("Kandinsky"):
        return _kandinsky(name, inputs | {"hidden_states": latents(FRAMES)["hidden_states"].movedim(1, -1)})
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
        case "CogVideoXTransformer3DModel" | "ConsisIDTransformer3DModel":
            inputs["hidden_states"] = latents(FRAMES)["hidden_states"].transpose(1, 2)
            inputs["image_rotary_emb"] = _pipeline_tables(name.replace("Transformer3DModel", "Pipeline"), config)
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
        case "AllegroTransformer3DModel":
            return inputs | latents(FRAMES) | {
                "image_rotary_emb": _pipeline_tables("AllegroPipeline", config, 1)
            }, video
        case "AnyFlowTransformer3DModel":
            inputs |= dict.fromkeys(("timestep", "r_timestep"), torch.ones(1, FRAMES))
            return inputs | {"hidden_states": latents(FRAMES)["hidden_states"].transpose(1, 2)}, video
        case "BriaFibo2Transformer2DModel":
            coords = np.concatenate((np.add(grid(4, 1, 1), (1, 0, 0)), np.add(image, (5, 0, 0))))
            return inputs | latents() | {"encoder_hidden_states": text[:, None]}, coords
        case "CosmosControlNetModel":
            (x,) = latents(FRAMES).values()
            return inputs | {
                "controls_latents": x,
                "latents": x,
                "condition_mask": x[:, :1],
                "padding_mask": x[:, 0, :1],
            }, video
        case "EasyAnimateTransformer3DModel":
            return inputs | latents(FRAMES), grid(FRAMES, ROWS, COLUMNS, prefix=TEXT, reference=(30, 45))
        case "HunyuanDiT2DControlNetModel" | "HunyuanDiT2DModel":
            # As its pipeline makes them, where the image has the trained size.
            tables = _embeddings().get_2d_rotary_pos_embed(
                HEAD_DIM, ((0, 0), (ROWS, COLUMNS)), (ROWS, COLUMNS), output_type="pt"
            )
            inputs |= {"encoder_hidden_states": torch.randn(1, TEXT, 2 * HEAD_DIM), "encoder_hidden_states_t5": text}
            inputs |= {"text_embedding_mask": mask, "text_embedding_mask_t5": mask, "image_rotary_emb": tables}
            inputs |= {"timestep": torch.ones(1), "controlnet_cond": latents()["hidden_states"]}
            return inputs | latents(), grid(ROWS, COLUMNS)[:, [1, 0]]
        case "JoyImageEditPlusTransformer3DModel":
            inputs |= {"hidden_states": torch.randn(1, len(video), CHANNELS, 1, 2, 2)}
            return inputs | {"shape_list": [[(FRAMES, ROWS, COLUMNS)]]}, _then_text(video, TEXT)
        case "JoyImageEditTransformer3DModel":
            return inputs | latents(FRAMES), _then_text(video, TEXT)
        case "LuminaNextDiT2DModel":
            inputs |= {
                "image_rotary_emb": _embeddings().get_2d_rotary_pos_embed_lumina(HEAD_DIM, 9, 9),
                "encoder_mask": mask,
            }
            inputs |= {"encoder_hidden_states": torch.randn(1, TEXT, 2 * HEAD_DIM), "cross_attention_kwargs": {}}
            return inputs | latents(), grid(ROWS, COLUMNS)
        case "PRXTransformer2DModel":
            return inputs | latents(), grid(ROWS, COLUMNS, prefix=TEXT)
        case "ChronoEditTransformer3DModel":
            return inputs | latents(FRAMES), video * (config.rope_temporal_skip_len - 1, 1, 1)
        case "WanAnimateTransformer3DModel":
            inputs |= {"hidden_states": torch.randn(1, config.in_channels, FRAMES, 2 * ROWS, 2 * COLUMNS)}
            inputs |= {"pose_hidden_states": latents(FRAMES - 1)["hidden_states"]}
            return inputs | {"face_pixel_values": torch.randn(1, 3, 4, 4, 4)}, video
        case "WanAnimate2Transformer3DModel":  # its reference video, which lies one frame on and beside the new one
            (x,) = latents(FRAMES).values()
            cache = sys.modules[model_class(name).__module__].WanAnimate2KVCache(1)
            inputs |= {"hidden_states": x, "condition_latents": x, "kv_cache": cache, "kv_cache_mode": "extract"}
            inputs |= {"seq_len": len(video), "offset_grid_sizes": torch.tensor([[FRAMES, ROWS, COLUMNS]])}
            return inputs, np.add(video, (1, 0, COLUMNS))
        case "HunyuanVideoTransformer3DModel" | "MotifVideoTransformer3DModel" | "PAN2Transformer3DModel":
            return inputs | latents(FRAMES), _then_text(video, TEXT)
    return inputs | latents(FRAMES) | {"control_hidden_states": latents(FRAMES)["hidden_states"]}, video


def _sequence(name, inputs, latents):
    """The models that count their tokens in one sequence."""
    tokens = ROWS * COLUMNS
    x, text, mask = inputs["hidden_states"], inputs["encoder_hidden_states"], torch.ones(1, tokens, dtype=torch.long)
    inputs |= {"timestep": torch.ones(1), "timestep_r": torch.ones(1), "inputs_embeds": x, "attention_mask": mask}
    inputs |= {"source_hidden_states": text, "target_input_ids": mask, "refer_audio_order_mask": torch.zeros(1).long()}
    inputs |= dict.fromkeys(
        ("text_hidden_states", "lyric_hidden_states", "refer_audio_acoustic_hidden_states_packed"), x
    )
    inputs |= dict.fromkeys(("text_attention_mask", "lyric_attention_mask"), mask)
    match name:
        case "AceStepTransformer1DModel":
            return inputs | {"hidden_states": x[..., :2], "context_latents": x[..., 2:]}, grid(tokens // 2)
        case "AceStepAudioTokenDetokenizer":
            return inputs, grid(5)
        case "AceStepAudioTokenizer":
            return inputs | {"hidden_states": x[None, :, :5]}, grid(6)
        case "MiniMaxMusic3Transformer1DModel":
            return inputs | {"hidden_states": x.mT, "encoder_hidden_states": torch.randn(1, tokens, FEATURES)}, grid(
                tokens + 1
            )
        case "OmniGenTransformer2DModel":
            inputs |= {"input_ids": None, "input_img_latents": [], "input_image_sizes": {}, "attention_mask": None}
            return inputs | latents() | {"position_ids": torch.arange(tokens + 1)}, grid(tokens + 1)
        case "StableAudio3DiTModel":
            inputs |= {"hidden_states": x.mT, "global_hidden_states": text[:, 0], "encoder_attention_mask": None}
            return inputs, grid(tokens + 2)
        case "StableAudioDiTModel":  # with its pipeline's tables
            tables = _embeddings().get_1d_rotary_pos_embed(
                HEAD_DIM // 2, tokens + 1, use_real=True, repeat_interleave_real=False
            )
            return inputs | {
                "hidden_states": x.mT,
                "global_hidden_states": text[:, :1],
                "rotary_embedding": tables,
            }, grid(tokens + 1)
    return inputs, grid(tokens)


def _packed(name, inputs, latents):
    """The models that get text and patches as one sequence, with its coordinates."""
    tokens = TEXT + ROWS * COLUMNS
    ids, zeros = torch.randint(20, (tokens, 3)), torch.zeros(tokens, dtype=torch.long)
    text, image = torch.arange(tokens).split((TEXT, ROWS * COLUMNS))
    inputs |= {"timestep": torch.ones(1), "position_ids": ids, "timestep_indices": zeros, "token_tags": zeros}
    inputs |= {"text_indices": text, "image_indices": image, "video_indices": image, "pdd_step_index": 0}
    inputs |= {"audio_indices": image[:0], "audio_hidden_states": inputs["hidden_states"][:, :0]}
    if name.startswith("Ideogram"):
        inputs |= {
            "hidden_states": torch.randn(1, tokens, CHANNELS),
            "encoder_hidden_states": torch.randn(1, tokens, FEATURES),
        }
        inputs |= {"position_ids": ids[None], "segment_ids": zeros[None], "indicator": zeros[None]}
    if name.startswith("Cosmos3"):
        inputs |= {"input_ids": zeros[:TEXT], "text_indexes": text, "position_ids": ids.T, "und_len": TEXT}
        inputs |= {"sequence_length": tokens, "vision_tokens": [torch.randn(1, 48, 1, 2 * ROWS, 2 * COLUMNS)]}
        inputs |= {"vision_token_shapes": [(1, ROWS, COLUMNS)], "vision_timesteps": torch.ones(len(image))}
        inputs |= {"vision_sequence_indexes": image, "vision_mse_loss_indexes": image}
        inputs |= {"vision_noisy_frame_indexes": [zeros[:1]]}
    return inputs, ids.numpy()


def _kandinsky(name, inputs):
    counts = [torch.arange(size) for size in (FRAMES, ROWS, COLUMNS)]
    inputs |= {"timestep": torch.ones(1), "visual_rope_pos": counts, "text_rope_pos": torch.arange(TEXT)}
    video = grid(FRAMES, ROWS, COLUMNS)
    if name == "KandinskyS2VTransformer3DModel":  # a memory and a reference come first, here at the video's own place
        x = inputs["hidden_states"]
        inputs |= {"audio_hidden_states": inputs["encoder_hidden_states"], "audio_rope_pos": torch.arange(TEXT)}
        inputs |= {"reference_hidden_states": x, "memory_hidden_states": (x,) * 3}
        return inputs | {"reference_rope_pos": counts, "memory_rope_pos": (counts,) * 3}, np.tile(video, (3, 1))
    return inputs, video


def _then_text(coords, tokens):
    return np.pad(coords, ((0, tokens), (0, 0)))


def _embeddings():
    return importlib.import_module("diffusers.models.embeddings")


def _pipeline_tables(pipeline, config, *batch):
    """The tables of a model whose pipeline makes them."""
    stand_in = SimpleNamespace(transformer=SimpleNamespace(config=config), vae_scale_factor_spatial=1)
    if pipeline == "ConsisIDPipeline":  # diffusers exports it only if OpenCV is installed
        cls = importlib.import_module("diffusers.pipelines.consisid.pipeline_consisid").ConsisIDPipeline
    else:
        cls = model_class(pipeline)
    return cls._prepare_rotary_positional_embeddings(stand_in, *batch, 2 * ROWS, 2 * COLUMNS, FRAMES, "cpu")
