"""Prints the greedy tokens of one vLLM engine. The argument is JSON, with options for `LLM`."""

import json
import os
import sys

PROMPTS = [list(range(100, 400)), [504, 3575, 282, 4649, 314], [1000 + i * i % 97 for i in range(40)], [2705, 28, 827]]
NEW_TOKENS = 32


def spoil_tables(model):
    """So that only ropekit's kernel can still give the right tokens."""
    for name, table in model.named_buffers():
        if name.endswith("cos_sin_cache"):
            table.data.zero_()


if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": 512, "kv_cache_memory_bytes": 200 << 20, "gpu_memory_utilization": 0.15}
    llm = LLM(dtype="float32", skip_tokenizer_init=True, max_num_batched_tokens=512, **sizes, **json.loads(sys.argv[1]))
    if os.environ.get("ROPEKIT_VLLM") == "kernel":
        llm.apply_model(spoil_tables)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=0)
    outputs = [r.outputs[0] for r in llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], sampling)]
    print("\nRESULT", json.dumps([[list(o.token_ids) for o in outputs], [o.cumulative_logprob for o in outputs]]))
