"""The families of the installed transformers, and the configs that the sweep writes for each."""

import copy
import json
import re
from dataclasses import fields
from pathlib import Path

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

from tests.configs import peer

LAYERS = 13  # two periods of the longest default pattern, and a last layer that is off the pattern

_ROPE_FIELD = re.compile(r"^    (rope_parameters|rope_theta|rotary_dim|rotary_value|use_rotary_embedding)\b", re.M)
_NOT_TEXT = re.compile(
    r"vision(?!_text)|audio(?!_v2)|video|codec|vit$|_vit_|^mimi.|_dit$|^(pixtral|mlcd|sapiens2|efficientloftr)$"
    r"|^(eomt_dinov3|timesfm2_5|nemotron3_5_transcribe_word_timestamp)$"
    r"|^(cohere_asr_v2|deepseek_ocr2|glmasr|lasr|voxtral_realtime)_encoder$"
)
# Second names of a family, and larger models whose own RoPE keys are for another part than their text model.
_NOT_A_FAMILY = {"EvollaModel", "blt", "molmo3", "musicflamingo"}

_GLM_VISION = {"partial_rotary_factor": 0.5}
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_MIXED = ["full_attention" if i % 3 == 2 else "sliding_attention" for i in range(LAYERS)]
NEEDS = {
    "bamba": {"attn_layer_indices": [2, 9]},
    "chameleon": {"vocabulary_map": {"<image>": 5}},
    "cohere_compass_text": {
        "layer_types": _MIXED,
        "rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 5e4}, "full_attention": None},
    },
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "d_model": 2048},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * LAYERS},
    "deepseek_v2": _EXPERTS,
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
    "dots1": _EXPERTS,
    "esm": {"position_embedding_type": "rotary", "vocab_size": 33, "pad_token_id": 0},
    "falcon": {"hidden_size": 256, "num_attention_heads": 4},
    "gemma3n_text": {"num_kv_shared_layers": 3},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": _GLM_VISION,
    "glm_image_text": _GLM_VISION,
    "granitemoehybrid": {"position_embedding_type": "rope", "layer_types": ["mamba"] * 10 + ["attention"] * 3},
    "hrm_text": {"num_layers_per_stack": LAYERS, "H_cycles": 1, "L_cycles": 1},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv"] * 10 + ["full_attention"] * 3},
    "minimax_m3_vl_text": {"partial_rotary_factor": 0.5},
    "ministral": {"head_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "nemotron": {"num_key_value_heads": 8},
    "olmo_hybrid": {"rope_theta": 10000.0},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 8},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 512, "layer_types": _MIXED},
    "t5_gemma_module": {"dropout_rate": 0.0},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "zamba2": {
        "use_mem_rope": True,
        "attention_head_dim": 160,
        "layers_block_type": ["mamba"] * 10 + ["hybrid"] * 3,
    },
}
"""Keys without which a family's default config builds no model, or one without RoPE."""

_SIZE_KEYS = re.compile(r"hidden_size|n_embd|d_model|n_heads?|(decoder_)?num_attention_heads|max_position_embeddings")
_COUNT_KEYS = re.compile(r"(decoder_)?num_hidden_layers|n_layers?|num_layers")


def families() -> list[str]:
    """Every `model_type` whose config has a RoPE setting and whose model reads text."""
    models = Path(transformers.__file__).parent / "models"
    found = []
    for model_type in CONFIG_MAPPING_NAMES:
        if _NOT_TEXT.search(model_type) or model_type in _NOT_A_FAMILY:
            continue
        files = (models / model_type_to_module_name(model_type)).glob("configuration_*.py")
        body = re.compile(rf"^class {CONFIG_MAPPING_NAMES[model_type]}\(.*?(?=^class |\Z)", re.M | re.S)
        classes = [match[0] for file in files if (match := body.search(file.read_text(encoding="utf-8")))]
        if any(_ROPE_FIELD.search(text) for text in classes):
            found.append(model_type)
    return sorted(found)


def saved(config) -> dict:
    return json.loads(json.dumps(config.to_dict()))


def minimal(model_type: str, layers: int = LAYERS) -> dict:
    """Sizes alone, so that all else comes from the family's defaults."""
    defaults = {field.name: field.default for field in fields(peer.CONFIG_MAPPING[model_type])}
    written = {key: value for key, value in defaults.items() if _SIZE_KEYS.fullmatch(key)}
    written |= {key: layers for key in defaults if _COUNT_KEYS.fullmatch(key)}
    return {"model_type": model_type, **written, **copy.deepcopy(NEEDS.get(model_type, {}))}


def wider(written: dict) -> dict:
    """Twice the hidden size, which tells a default `head_dim` from the quotient that happens to equal it."""
    if written["model_type"] in ("gradium_phonon_tts", "pocket_tts"):  # their hidden size is tied to another part's
        return written | {"num_attention_heads": written["num_attention_heads"] // 2, "num_key_value_heads": 1}
    doubled = ("hidden_size", "n_embd", "d_model", "attention_head_dim")
    return {key: value * 2 if key in doubled else value for key, value in written.items()}
