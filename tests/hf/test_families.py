"""Every family, small and random, against its own stock code."""

import copy

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ropekit import hf
from tests.hf.small import distance, outputs, shared_model, small_model, tokens
from tests.hf.spy import fused_norms, kernel_calls
from tests.sweeps import sampled

DRIFTING = """
afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba beam bitnet cohere cohere2 cohere2_moe cwm
dbrx deepseek_v2 deepseek_v3 deepseek_v32 diffllama doge dory dots1 ernie4_5 ernie4_5_moe exaone4 exaone_moe falcon
falcon_h1 flex_olmo flint gemma gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm glm4 glm4_moe
glm4_moe_lite glm_moe_dsa gpt_neox gpt_neox_japanese gpt_oss granite granite_swa granitemoe granitemoe_swa
granitemoehybrid granitemoeshared helium hrm_text hy_v3 hy_v4 hyperclovax jais2 jetmoe
kolibri1 kolibri1_1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4_text longcat_flash mellum mimo_v2_flash minicpm3
minicpm5_moe minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral modernbert-decoder moshi
nanochat nemotron olmo olmo2 olmo3 olmo_hybrid olmoe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5_moe_text
qwen3_5_text qwen3_moe qwen3_next qwen4_moe_text qwen4_text recurrent_gemma seed_oss smollm3 solar_open stablelm
starcoder2 vaultgemma youtu zamba2 zaya

embedding_gemma2_text esmc eurobert gte jina_embeddings_v3 modernbert molmo2_text molmo3_text muse_glimmer_text
muse_spark_text nomic_bert openai_privacy_filter qwen2_vl_text qwen3_vl_text ultrabert
"""
STEADY = ["codegen", "ergo", "gptj"]
"""Stock code has no drift to lose: it works in float64, or has a table that ends long before."""
ABSOLUTE = ["deepseek_v4", "hunyuan_v1_dense", "hunyuan_v1_moe", "mistral4"]
"""The start matters by design: compressed keys count from the cache's start, a norm with learned weights follows the
rotation, or queries grow with the position."""
FAMILIES = DRIFTING.split() + STEADY + ABSOLUTE
CAUSAL = [family for family in FAMILIES if family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]

# Rounding in float32 gives about 1e-6, and a wrong rotation more than 1e-2.
ROUNDING = 1e-5


@pytest.mark.parametrize("family", sampled(FAMILIES, 3, always=["llama", "qwen3", "deepseek_v3", "ergo", "gptj"]))
def test_a_family_keeps_its_logits_and_loses_its_drift(family):
    model = copy.deepcopy(shared_model(family))
    stock = outputs(model)
    if family not in STEADY:
        assert distance(outputs(model, 2**24), stock) > 100 * ROUNDING

    report = hf.patch(model)
    with kernel_calls() as calls:
        patched = outputs(model)
    assert distance(patched, stock) < ROUNDING
    if family not in ABSOLUTE:
        assert distance(outputs(model, 2**24), patched) < ROUNDING
    assert calls, report.note
    assert len(fused_norms(calls)) >= len(report.norms)
    assert (report.custom, report.left) == ((), ())

    hf.unpatch(model)
    assert torch.equal(outputs(model), stock)

    dtype = outputs(model.bfloat16()).dtype
    hf.patch(model)
    half = outputs(model)
    assert half.dtype == dtype
    assert half.isfinite().all()


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "gemma3_text", "phi3", "gpt_neox", "cohere", "gpt_oss", "deepseek_v3", "gptj"]
)
def test_generation_with_left_padding_gives_the_stock_logits(family):
    model = copy.deepcopy(shared_model(family))
    mask = torch.ones_like(tokens())
    mask[0, :5] = 0

    def generate():
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        return torch.stack(model.generate(tokens(), attention_mask=mask, max_new_tokens=6, **options).logits)

    stock = generate()
    hf.patch(model)
    assert distance(generate(), stock) < ROUNDING


@pytest.mark.parametrize("family", ["qwen2_vl_text", "qwen3_vl_text", "qwen3_5_text"])
def test_each_image_axis_rotates_its_own_pairs(family):
    model = small_model(family, **({"head_dim": 256} if family == "qwen3_5_text" else {}))
    coords = torch.randint(0, 30, (3, 2, 12), generator=torch.Generator().manual_seed(0))
    stock = model(tokens(), position_ids=coords)[0]
    assert distance(model(tokens(), position_ids=coords.flip(0))[0], stock) > 100 * ROUNDING
    hf.patch(model)
    assert distance(model(tokens(), position_ids=coords)[0], stock) < ROUNDING
    assert distance(model(tokens(), position_ids=coords + 2**24)[0], stock) < ROUNDING
