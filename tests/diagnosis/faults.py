"""Ports with one known fault each, and the words that name it."""

import numpy as np
import pytest
import torch

from ropekit import Rope
from ropekit.axes import Axial
from ropekit.scaling import DynamicNTK, Linear, Llama3, LongRope, Proportional, Yarn
from tests.diagnosis.ports import LLAMA3, YARN, apply, inv_freq, peer_frequencies, port, torch_port

PLAIN = Rope(64)
GPT_OSS = Rope(64, 1.5e5, scaling=Yarn(32, 4096, truncate=False))
BF16, FP16 = torch.bfloat16, torch.float16
right = port()


def tables(positions):
    angles = positions[..., None] * inv_freq()
    return np.cos(angles), np.sin(angles)


def positions_along_heads(x, positions):
    return right(x.swapaxes(1, 2), positions).swapaxes(1, 2)


def counts_heads(x, positions):
    return right(x.swapaxes(1, 2), np.arange(x.shape[1])).swapaxes(1, 2)


def cache_by_length():
    cache = {}
    return lambda x, positions: apply(x, *cache.setdefault(len(positions), tables(positions)))


def first_row_positions(x, positions):
    return apply(x, *tables(positions[0, :]))


def decodes_first_row(x, positions):
    rows = 1 if x.shape[2] == 1 else len(x)
    x[:rows] = right(x[:rows], positions)


def first_head_only(x, positions):
    x[:, 0] = right(x[:, 0], positions)


def first_row_only(x, positions):
    x[0] = right(x[0], positions)


def overwrites(x, positions):
    cos, sin = tables(positions)
    x[..., :32] = x[..., :32] * cos - x[..., 32:] * sin
    x[..., 32:] = x[..., :32] * sin + x[..., 32:] * cos


def rotate_half(x, positions, sign=-1, widen=lambda table: np.tile(table, 2)):
    cos, sin = map(widen, tables(positions))
    return x * cos + np.concatenate([sign * x[..., 32:], x[..., :32]], -1) * sin


def dynamic(keeps_longest=False):
    longest = 0

    def fn(x, positions):
        nonlocal longest
        longest = max(positions.max() + 1, 2048, longest * keeps_longest)
        return port(inv_freq(base=1e4 * (2 * longest / 2048 - 1) ** (64 / 62)))(x, positions)

    return fn


def yarn(magnitude=None, **changes):
    frequencies, factor = peer_frequencies(**YARN | {"truncate": False} | changes)
    return port(frequencies, magnitude=magnitude or factor)


def case(name, fn, words, expected=PLAIN, **facts):
    return pytest.param(fn, expected, words, facts, id=name)


FAULTS = [
    case("wrong pairing", port(pairing="adjacent"), "It pairs neighbours", pairing="adjacent", base=1e4),
    case("other pairing", right, "should pair neighbours", Rope(64, pairing="adjacent"), pairing="half"),
    case("backward", port(-inv_freq()), "the other way", direction=-1, base=1e4),
    case("default base", right, "base is 10000, not 500000", Rope(64, 5e5), base=1e4),
    case("default base under scaling", yarn(rope_theta=1e4), "base is 10000, not 150000", GPT_OSS),
    case("exponent halved", port(inv_freq() ** 0.5), "-i / rotary_dim", base=100),
    case("exponent over the whole head", port(inv_freq()[:8]), "-2i / head_dim", Rope(64, rotary_dim=16)),
    case("exponent without minus", port(1 / inv_freq()), "lacks the minus"),
    case("negated", lambda x, p: -right(x, p), "at position 0", offset=None),
    case("frequencies reversed", port(inv_freq()[::-1]), "from slow to fast"),
    case("no restart for the second axis", right, "again for each axis", Rope(64, axes=Axial((16, 16)))),
    case("llama3 dropped", port(inv_freq(base=5e5)), "leaves out the scaling", Rope(64, 5e5, scaling=Llama3(8, 8192))),
    case("linear dropped", right, "apply Linear(factor=8.0)", Rope(64, scaling=Linear(8))),
    case("linear on a sliding layer", port(inv_freq() / 8), "8 times too slowly", base=1e4),
    case("one divisor wrong", port(inv_freq() / np.where(np.arange(32) == 20, 2, 1)), "pairs 20 differ"),
    case("yarn truncated", yarn(truncate=True), "truncate=True: do not round", GPT_OSS),
    case("yarn magnitude dropped", yarn(magnitude=1.0), "magnitude is 1, not 1.346574", GPT_OSS, magnitude=1),
    case("partial for proportional", port(inv_freq(32)), "frequencies of zero", Rope(64, scaling=Proportional(0.5))),
    case("whole head for partial", right, "rotary_dim=32", Rope(64, rotary_dim=32), rotary_dim=64),
    case("wrong end", port(inv_freq(32)), "rotary_start=32", Rope(64, rotary_start=32), rotary_start=0),
    case("power of two assumed", right, "should lie in 0-79", Rope(80), rotary_dim=64),
    case("layer without RoPE", right, "none should rotate", Rope(64, rotary_dim=0)),
    case("counts from one", port(place=lambda p: p + 1), "adds 1 to every position", offset=1),
    case("offset added twice", port(place=lambda p: p + 777), "adds 777 to every position", offset=777),
    case("frequencies in bfloat16", torch_port(stored=BF16), "rounded to bfloat16", base=1e4),
    case("frequencies in float16", torch_port(stored=FP16), "rounded to float16", base=1e4),
    case("whole model in bfloat16", torch_port(stored=BF16, x=BF16), "rounded to bfloat16", base=1e4),
    case("positions in bfloat16", torch_port(places=BF16), "Positions are rounded to bfloat16", fails_from=257),
    case("positions and x in bfloat16", torch_port(places=BF16, x=BF16), "rounded to bfloat16", fails_from=257),
    case("positions in float16", torch_port(places=FP16), "rounded to float16", fails_from=2049),
    case("table clamped", port(place=lambda p: p.clip(max=999)), "table ends there", fails_from=1000),
    case("table wraps", port(place=lambda p: p % 4096), "starts again", fails_from=4096),
    case("NaN past the table", port(place=lambda p: np.where(p < 3000, p, np.nan)), "NaN", fails_from=3000),
    case("positions along heads", positions_along_heads, "written for layout 'bshd'", base=1e4),
    case("cache omits the offset", cache_by_length(), "ignores positions", base=1e4),
    case("rows share positions", first_row_positions, "their own positions"),
    case("decoding writes one row", decodes_first_row, "A single token"),
    case("one head", first_head_only, "Heads do not all rotate alike"),
    case("one row", first_row_only, "Batch rows do not all rotate alike"),
    case("frequencies left at zero", port(np.zeros(32)), "No feature rotates", rotary_dim=0),
    case("frequencies uninitialised", port(np.full(32, np.nan)), "initialised", pairing=None),
    case("no minus", lambda x, p: rotate_half(x, p, sign=1), "same sign"),
    case("table of other pairing", lambda x, p: rotate_half(x, p, widen=lambda t: t.repeat(2, -1)), "its own angle"),
    case("overwrites its input", overwrites, "Read both before writing"),
    case("rest dropped", lambda x, p: port(inv_freq(32))(x, p) * (np.arange(64) < 32), "32-63 never reach"),
    case("rest scaled", lambda x, p: port(inv_freq(32))(x, p) * np.repeat([1, 2], 32), "by 2", Rope(64, rotary_dim=32)),
    case("dynamic unasked", dynamic(), "all its frequencies change", fails_from=2048),
    case("dynamic dropped", right, "does not rescale", Rope(64, scaling=DynamicNTK(2, 2048)), fails_from=2048),
    case(
        "long factors always",
        port(inv_freq() / 4),
        "long factors",
        Rope(64, scaling=LongRope([1] * 32, [4] * 32, 4096)),
    ),
    case("twice", lambda x, p: right(right(x, p), p), "rotates twice"),
    case("twice with yarn", lambda x, p: yarn()(yarn()(x, p), p), "rotates twice", GPT_OSS),
    case("linear 2 dropped", right, "leaves out the scaling", Rope(64, scaling=Linear(2))),
    case("llama3 unasked", port(peer_frequencies(**LLAMA3)[0]), "this layer has no scaling", Rope(64, 5e5)),
    case("yarn unasked", yarn(magnitude=1.0), "this layer has no scaling", Rope(64, 1.5e5)),
    case("long factors dropped", right, "does not rescale", Rope(64, scaling=LongRope([1] * 32, [4] * 32, 4096))),
]
