"""The recipes of the manual's page on images and video, against each model's own code at its published head size."""

import pytest
import torch
import transformers
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers import transformer_flux, transformer_qwenimage, transformer_wan
from transformers.models.dinov3_vit import modeling_dinov3_vit as dinov3
from transformers.models.gemma4 import modeling_gemma4 as gemma4
from transformers.models.pixtral import modeling_pixtral as pixtral
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl
from transformers.vision_utils import get_vision_position_ids

from tests.processes import ROOT
from tests.test_docs import examples

ROWS_AND_COLUMNS = torch.cartesian_prod(torch.arange(4), torch.arange(6))


def flux(x):
    from diffusers import FluxPipeline

    ids = torch.cat((torch.zeros(7, 3), FluxPipeline._prepare_latent_image_ids(1, 4, 6, "cpu", torch.float32)))
    return apply_rotary_emb(x, transformer_flux.FluxPosEmbed(10000, [16, 56, 56])(ids), sequence_dim=1)


def wan(x):
    tables = transformer_wan.WanRotaryPosEmbed(128, (1, 1, 1), 8)(torch.empty(1, 1, 3, 4, 6))
    return apply_rotary_emb(x, [table[0, :, 0] for table in tables], sequence_dim=1)


def qwen_image(x):
    image, text = transformer_qwenimage.QwenEmbedRope(10000, [16, 56, 56], True)([(1, 4, 6)], max_txt_seq_len=7)
    return transformer_qwenimage.apply_rotary_emb_qwen(x, torch.cat((text, image)), use_real=False)


def qwen_vl(x):
    ids = get_vision_position_ids(torch.tensor([[1, 4, 6]]), 2)
    tables = qwen2_vl.Qwen2VLVisionRotaryEmbedding(transformers.Qwen2VLVisionConfig())(x, ids)
    return qwen2_vl.apply_rotary_pos_emb_vision(x, x, *tables)[0]


def pixtral_tower(x):
    tables = pixtral.PixtralVisionRotaryEmbedding(transformers.PixtralVisionConfig())(x, ROWS_AND_COLUMNS)
    return pixtral.apply_rotary_pos_emb(x, x, *tables, unsqueeze_dim=1)[0]


def dino(x):
    tables = dinov3.DINOv3ViTRotaryEmbedding(transformers.DINOv3ViTConfig()).eval()(torch.empty(1, 3, 64, 96))
    return dinov3.apply_rotary_pos_emb(x.transpose(1, 2), x.transpose(1, 2), *tables)[0].transpose(1, 2)


def gemma(x):
    ids = ROWS_AND_COLUMNS.flip(-1)[None]
    tables = gemma4.Gemma4VisionRotaryEmbedding(transformers.Gemma4VisionConfig())(x, ids)
    return gemma4.apply_multidimensional_rope(x, *tables, ids)


@pytest.fixture(scope="module")
def page():
    names = {}
    exec("\n".join(examples(ROOT / "docs/images-and-video.md")), names)
    return names | {"qwen_image": names["flux"]}


PEERS = {"pixtral": pixtral_tower} | {peer.__name__: peer for peer in (flux, wan, qwen_image, qwen_vl, dino, gemma)}


@pytest.mark.parametrize("name", PEERS)
def test_a_recipe_rotates_as_the_models_own_code_does(page, name):
    rope, coords = page[name], page[f"{name}_coords"]
    x = torch.randn(1, len(coords), 2, rope.head_dim, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(rope(x, layout="bshd", coords=coords), PEERS[name](x), rtol=0, atol=1e-5)
