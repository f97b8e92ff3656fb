"""End-to-end speed of a language model, stock against patched: `python -m benchmarks.model`."""

import argparse
import copy
import platform
import statistics
from functools import partial
from time import perf_counter

import torch
import transformers

from ropekit import hf

from .harness import Table, model_dtypes, race

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3_0_6B = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000},
    "tie_word_embeddings": True,
}


def prefill(model, ids):
    with torch.no_grad():
        return model(ids[:, :256], logits_to_keep=1, use_cache=False).logits


def decode(model, ids):
    prompt = ids[:, :1]
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def train(model, ids):
    model(ids[:, :64], labels=ids[:, :64], use_cache=False).loss.backward()
    model.zero_grad()


CASES = {"read 256 tokens": prefill, "generate 8 tokens": decode, "forward and backward, 64 tokens": train}


def measure(case, models, ids, seconds):
    """Each model's times in ms, over at least three rounds. They take turns, and who goes first alternates."""
    times = {model: [] for model in models}
    for model in models:
        case(model, ids)
    end, rounds = perf_counter() + seconds, 0
    while rounds < 3 or perf_counter() < end:
        for model in models[:: -1 if rounds % 2 else 1]:
            start = perf_counter()
            case(model, ids)
            times[model].append(1000 * (perf_counter() - start))
        rounds += 1
    return list(times.values())


def spread(values, digits=0):
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def qwen3_prompt(device="cpu", lengths=(1, 512), sizes=QWEN3_0_6B, **timing):
    """A random model of Qwen3-0.6B's shape reads a prompt into a cache. Its QK norms are fused with the rotation."""
    dtypes = model_dtypes(device)
    table = Table("A model of Qwen3-0.6B's shape reads a prompt", ["stock", "patched"], [("stock", "patched")])
    for dtype in dtypes:
        models = _stock_and_patched(transformers.Qwen3Config(**sizes), dtype, device)
        for length in lengths:
            ids = torch.randint(sizes["vocab_size"], (1, length), device=device)
            calls = {name: partial(_read, model, ids) for name, model in models.items()}
            stock, patched = (call().double() for call in calls.values())
            error = (patched - stock).norm() / stock.norm()
            assert error < (1e-4 if dtype == torch.float32 else 0.05), f"the logits differ by {error:.1e}"
            label = f"{length:,}, {str(dtype).removeprefix('torch.')}"
            table.row(label, race(calls, **{"rounds": 101 if length == 1 else 15} | timing))


def _stock_and_patched(config, dtype, device):
    """Two models that share one set of weights, so that neither has better luck with its memory."""
    torch.manual_seed(0)
    with torch.device(device):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, weight in stock.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.8, 1.2)
    patched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    assert len(hf.patch(patched).norms) == 2 * config.num_hidden_layers
    return {"stock": stock, "patched": patched}


@torch.no_grad()
def _read(model, ids):
    return model(ids, logits_to_keep=1, use_cache=True).logits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hub id or a folder")
    parser.add_argument("--seconds", type=float, default=8, help="for each row")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"{arguments.model} on {platform.machine()}, {torch.get_num_threads()} threads, ", end="")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}. Medians, and quartiles.\n")
    print("| case | dtype | rounds | stock, ms | patched, ms | stock / patched, by round |\n" + "| --- " * 6 + "|")
    for dtype in ("float32", "bfloat16"):
        stock = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, dtype))
        patched = copy.deepcopy(stock)
        stock = copy.deepcopy(stock)  # so that neither reads its weights from a mapped file
        hf.patch(patched)
        ids = torch.randint(stock.config.vocab_size, (1, 256), generator=torch.Generator().manual_seed(0))
        if dtype == "float32":
            torch.testing.assert_close(prefill(patched, ids), prefill(stock, ids), rtol=1e-4, atol=1e-3)
        for name, case in CASES.items():
            before, after = measure(case, [stock, patched], ids, arguments.seconds)
            ratios = [a / b for a, b in zip(before, after, strict=True)]
            cells = (name, dtype, len(ratios), spread(before), spread(after), spread(ratios, 2))
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
