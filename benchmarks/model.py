"""End-to-end speed of a language model, stock against patched: `python -m benchmarks.model`."""

import argparse
import copy
import platform
import statistics
from time import perf_counter

import torch
import transformers

from ropekit import hf

from .context import CACHE
from .harness import model_dtypes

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


def _start_table(title):
    print(f"\n### {title}\n\nMedians, and quartiles.\n")
    print("| case | dtype | rounds | stock, ms | patched, ms | stock / patched, by round |\n" + "| --- " * 6 + "|")


def _print_row(name, dtype, before, after):
    ratios = [a / b for a, b in zip(before, after, strict=True)]
    cells = (name, str(dtype).removeprefix("torch."), len(ratios), spread(before), spread(after), spread(ratios, 3))
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def qwen3_prompt(seconds=20):
    """A random model of Qwen3-0.6B's shape reads a prompt, and decodes. Its QK norms are fused with the rotation."""
    dtypes = model_dtypes()
    _start_table("A model of Qwen3-0.6B's shape")
    for dtype in dtypes:
        models = _stock_and_patched(transformers.Qwen3Config(**QWEN3_0_6B), dtype)
        ids = torch.randint(QWEN3_0_6B["vocab_size"], (1, 512))
        stock, patched = (_read(model, ids).logits.double() for model in models)
        error = (patched - stock).norm() / stock.norm()
        assert error < (1e-4 if dtype == torch.float32 else 0.05), f"the logits differ by {error:.1e}"
        _print_row("read 512 tokens", dtype, *measure(_read, models, ids, seconds))
        caches = {model: _read(model, ids[:, :16])[CACHE] for model in models}

        def step(model, ids, caches=caches):
            return _read(model, ids, **{CACHE: caches[model]})

        _print_row("decode a token", dtype, *measure(step, models, ids[:, :1], seconds))


def qwen3_activations(tokens=2048):
    """The bytes that one layer of Qwen3-0.6B's shape saves for its backward pass, apart from its weights."""
    print(f"\n### Activations of one layer, {tokens:,} tokens, in MB\n")
    print("| dtype | stock | patched | saved |\n" + "| --- " * 4 + "|")
    for dtype in model_dtypes():
        config = transformers.Qwen3Config(**QWEN3_0_6B | {"num_hidden_layers": 1, "vocab_size": 16})
        stock, patched = (_saved_bytes(model.train(), tokens) / 1e6 for model in _stock_and_patched(config, dtype))
        print(f"| {str(dtype).removeprefix('torch.')} | {stock:.0f} | {patched:.0f} | {1 - patched / stock:.0%} |")


def _saved_bytes(model, tokens):
    storages, layer = {}, model.model.layers[0]

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    layer.forward = _within(torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), layer.forward)
    model(torch.zeros(1, tokens, dtype=torch.int64), use_cache=False)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def _within(context, function):
    def call(*args, **kwargs):
        with context:
            return function(*args, **kwargs)

    return call


def _stock_and_patched(config, dtype):
    """Two models that share one set of weights, so that neither has better luck with its memory."""
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, weight in stock.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.8, 1.2)
    patched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    assert len(hf.patch(patched).norms) == 2 * config.num_hidden_layers
    return [stock, patched]


@torch.no_grad()
def _read(model, ids, **options):
    return model(ids, logits_to_keep=1, use_cache=True, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hub id or a folder")
    parser.add_argument("--seconds", type=float, default=8, help="for each row")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, ", end="")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}.")
    _start_table(arguments.model)
    for dtype in ("float32", "bfloat16"):
        stock = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, dtype))
        patched = copy.deepcopy(stock)
        stock = copy.deepcopy(stock)  # so that neither reads its weights from a mapped file
        hf.patch(patched)
        ids = torch.randint(stock.config.vocab_size, (1, 256), generator=torch.Generator().manual_seed(0))
        if dtype == "float32":
            torch.testing.assert_close(prefill(patched, ids), prefill(stock, ids), rtol=1e-4, atol=1e-3)
        for name, case in CASES.items():
            _print_row(name, dtype, *measure(case, [stock, patched], ids, arguments.seconds))


if __name__ == "__main__":
    main()
