"""Flux's and Wan's attention, stock against patched: `python -m benchmarks.diffusion`."""

import copy
import sys
from dataclasses import dataclass
from itertools import product
from unittest import mock

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch import nn

import ropekit.diffusers
from ropekit.positions import grid

from .harness import Table, compiled, model_dtypes, race

HEAD_DIM = 128
HEADS = {"Flux, double stream": 24, "Flux, single stream": 24, "Wan 1.3B": 12, "Wan 14B": 40}
BLOCKS = ("Flux, single stream", "Wan 1.3B")
"""The cases whose whole block is timed too. The others take long on a CPU."""
DTYPES = (torch.bfloat16, torch.float32)


@dataclass
class Case:
    """A model with one block, and the arguments of that block and of its attention."""

    model: nn.Module
    block: str
    block_arguments: dict
    attention: str
    attention_arguments: dict


def flux_and_wan(device="cpu", side=64, text=512, heads=HEADS, **timing):
    """An image of `side` by `side` tokens, or a video of as many. Flux also attends to `text` tokens of text."""
    names = ["diffusers", "compiled", "patched"]
    ratios = [("diffusers", "patched"), ("compiled", "patched")]
    table = Table(f"From projection to attention, {side**2:,} image tokens", names, ratios)
    with torch.no_grad():
        for name, dtype in product(heads, DTYPES):
            case = _case(name, heads[name], side, text, dtype, device)
            table.row(_label(name, dtype), _race_spans(case, timing))
        dtypes = model_dtypes(device)
        table = Table(f"A whole block, {side**2:,} image tokens", ["diffusers", "patched"], ratios[:1])
        for name, dtype in product(BLOCKS, dtypes):
            case = _case(name, heads[name], side, text, dtype, device)
            blocks = {key: model.get_submodule(case.block) for key, model in _stock_and_patched(case).items()}
            calls = {key: lambda b=block, c=case: [b(**c.block_arguments)] for key, block in blocks.items()}
            table.row(_label(name, dtype), race(_checked(calls), **{"rounds": 3} | timing))


def _label(name, dtype):
    return f"{name}, {str(dtype).removeprefix('torch.')}"


def _case(name, heads, side, text, dtype, device):
    torch.manual_seed(0)
    with torch.device(device):
        x, words = (torch.randn(1, tokens, heads * HEAD_DIM).to(dtype) for tokens in (side**2, text))
        case = _wan(heads, x, words, side) if name.startswith("Wan") else _flux(heads, x, words, side, "double" in name)
    for key, weight in case.model.named_parameters():
        if ".norm_" in key:
            nn.init.uniform_(weight, 0.8, 1.2)
    case.model.get_submodule(case.block).eval().to(dtype)
    return case


def _flux(heads, x, words, side, is_double):
    model = FluxTransformer2DModel(
        num_layers=int(is_double), num_single_layers=int(not is_double), num_attention_heads=heads
    )
    tables = model.pos_embed(torch.tensor(grid(1, side, side, prefix=words.shape[1])))
    streams = {"hidden_states": x, "encoder_hidden_states": words, "image_rotary_emb": tables}
    joined = {"hidden_states": torch.cat((words, x), 1), "image_rotary_emb": tables}
    block = "transformer_blocks.0" if is_double else "single_transformer_blocks.0"
    return Case(model, block, streams | {"temb": x[:, 0]}, f"{block}.attn", streams if is_double else joined)


def _wan(heads, x, words, side):
    ffn_dim = {12: 8960, 40: 13_824}.get(heads, 4 * heads * HEAD_DIM)
    model = WanTransformer3DModel(num_layers=1, num_attention_heads=heads, ffn_dim=ffn_dim)
    tables = model.rope(torch.empty(1, 1, 4, side, side))  # four frames of patches that are 2 by 2
    attention = {"hidden_states": x, "rotary_emb": tables}
    block = attention | {"encoder_hidden_states": words, "temb": torch.randn_like(x[:, :6]) / 10}
    return Case(model, "blocks.0", block, "blocks.0.attn1", attention)


def _stock_and_patched(case):
    """The two share their weights and buffers."""
    shared = {id(tensor): tensor for tensor in (*case.model.parameters(), *case.model.buffers())}
    patched = copy.deepcopy(case.model, shared)
    assert case.attention in ropekit.diffusers.patch(patched).fused
    return {"diffusers": case.model, "patched": patched}


class _Projected(nn.Module):
    """Stands in for a projection, whose result is already there."""

    def __init__(self, result):
        super().__init__()
        self.result = result

    def forward(self, x):
        return self.result


def _race_spans(case, timing):
    """Runs the real processors with the matrix products and the attention itself taken out."""
    stock, patched = (model.get_submodule(case.attention) for model in _stock_and_patched(case).values())
    for name, _ in list(stock.named_children()):
        if name in ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"):
            like = case.attention_arguments["hidden_states" if name.startswith("to") else "encoder_hidden_states"]
            new = _Projected(torch.randn_like(like))
        elif name in ("to_out", "to_add_out"):
            new = nn.ModuleList([nn.Identity(), nn.Identity()]) if name == "to_out" else nn.Identity()
        else:
            continue
        setattr(stock, name, new)
        setattr(patched, name, new)
    seen = []

    def attend(query, key, value, **options):
        seen.extend((query, key, value))
        return value

    def span(attention):
        def call():
            attention(**case.attention_arguments)
            return seen.pop(), seen.pop(), seen.pop()

        return call

    with mock.patch.object(sys.modules[type(stock).__module__], "dispatch_attention_fn", attend):
        calls = {"diffusers": span(stock), "compiled": span(compiled(stock)), "patched": span(patched)}
        return race(_checked(calls), **timing)


def _checked(calls):
    """Compares each result with diffusers' own, within its repeated roundings. A wrong rotation is off by about 1."""
    wanted = _tensors(calls["diffusers"]())
    for name, call in calls.items():
        for got, truth in zip(_tensors(call()), wanted, strict=True):
            error = (got.float() - truth.float()).norm() / truth.float().norm()
            assert error < (0.01 if truth.itemsize == 2 else 1e-5), f"{name} differs by {error:.1e}"
    return calls


def _tensors(results):
    return [tensor for result in results for tensor in (result if isinstance(result, tuple) else (result,))]


if __name__ == "__main__":
    flux_and_wan()
