"""Plots a model's perplexity by position in a text, with each of several RoPE scalings.

Past its trained length, 8,192 tokens for SmolLM2, a model gets worse. `hf.set_scaling` lets it read further without any
training. The plot shows what each scaling gains there, and what it costs on the earlier tokens.
"""

import argparse
import inspect
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaModel

from ropekit import hf
from ropekit.scaling import Linear, Llama3, Yarn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 256  # tokens in one call of the model
POINTS = 12  # on each curve
CHARACTERS_PER_TOKEN = 20  # far more than prose has, so that only the start of a large file is read
# transformers has renamed this argument, and older releases ignore the new name in silence.
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


def scalings(factor, trained_length):
    return {
        "none": None,
        f"linear x{factor:g}": Linear(factor),
        f"Llama 3 x{factor:g}": Llama3(factor, trained_length),
        f"YaRN x{factor:g}": Yarn(factor, trained_length),
    }


@torch.no_grad()
def token_losses(model, ids, progress):
    """The loss of each token of the 1-D `ids` but the first. Reading in chunks keeps the logits small."""
    cache, losses = DynamicCache(), []
    for inputs, targets in zip(ids[:-1].split(CHUNK), ids[1:].split(CHUNK), strict=True):
        logits = model(inputs[None], **{CACHE: cache}).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none").cpu())
        progress.update(len(inputs))
    return torch.cat(losses)


def perplexities(model, ids, named_scalings):
    """The `(start, stop)` of equal spans of positions, and each scaling's perplexity in each span."""
    spans = [(int(part[0]), int(part[-1]) + 1) for part in torch.arange(len(ids) - 1).tensor_split(POINTS)]
    curves = {}
    with tqdm(total=len(named_scalings) * (len(ids) - 1), unit="token") as progress:
        for name, scaling in named_scalings.items():
            progress.set_description(name)
            hf.set_scaling(model, scaling)
            losses = token_losses(model, ids, progress)
            curves[name] = [losses[start:stop].mean().exp().item() for start, stop in spans]
    return spans, curves


def plot(spans, curves, trained_length, title):
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for (name, curve), marker in zip(curves.items(), "os^D", strict=False):
        axes.plot([(start + stop) / 2 for start, stop in spans], curve, marker=marker, markersize=4, label=name)
    if trained_length <= spans[-1][1]:
        axes.axvline(trained_length, color="grey", linestyle=":", label="trained length")
    axes.set(xlabel="position (tokens)", ylabel="perplexity (lower is better)", yscale="log")
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5, 7)), minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure


def print_table(spans, curves):
    print(f"{'positions':>17}" + "".join(f"{name:>14}" for name in curves))
    for (start, stop), *values in zip(spans, *curves.values(), strict=True):
        print(f"{f'{start:,} to {stop:,}':>17}" + "".join(f"{value:>14.1f}" for value in values))


def read_text(path, tokens):
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(tokens * CHARACTERS_PER_TOKEN)
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text. Save it as plain text in UTF-8")
    return text


def run(options):
    if options.tokens <= POINTS:
        raise ValueError(f"--tokens must be more than {POINTS}, got {options.tokens}")
    if not 1 < options.factor < float("inf"):
        raise ValueError(f"--factor must be more than 1, got {options.factor}")
    if options.output.suffix.lower() not in (".png", ".svg", ".pdf") or not options.output.parent.is_dir():
        raise ValueError(f"--output must be a .png, .svg or .pdf file in a folder that exists, got {options.output}")
    text = read_text(options.file, options.tokens)
    tokenizer = AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
    ids = tokenizer(text, split_special_tokens=True, verbose=False).input_ids
    if len(ids) <= POINTS:
        raise ValueError(f"{options.file} has only {len(ids)} tokens. Use a longer text")

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, trust_remote_code=False)
    if any(rope.scaling for rope in hf.patch(model).ropes):
        raise ValueError(f"{options.model} already has a RoPE scaling. Use a model without one")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    ids, trained_length = torch.tensor(ids[: options.tokens], device=model.device), model.config.max_position_embeddings
    if len(ids) <= trained_length:
        print(f"These {len(ids):,} tokens are within the trained length, {trained_length:,}, so no scaling will help.")

    spans, curves = perplexities(model, ids, scalings(options.factor, trained_length))
    print_table(spans, curves)
    plot(spans, curves, trained_length, f"{options.model} on {options.file.name}").savefig(options.output, dpi=120)
    print(f"Wrote {options.output}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a long text in UTF-8, such as a book")
    parser.add_argument("--tokens", type=int, default=12_000, help="the most tokens to read (default: %(default)s)")
    parser.add_argument("--factor", type=float, default=2.0, help="each scaling's factor (default: %(default)s)")
    parser.add_argument("--model", default=MODEL, help="a Hub id or a folder (default: %(default)s)")
    parser.add_argument("-o", "--output", type=Path, default="perplexity.png", help="the plot (default: %(default)s)")
    try:
        run(parser.parse_args(arguments))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
