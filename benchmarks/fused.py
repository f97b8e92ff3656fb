"""The parts that the CPU and the GPU share: new lengths, compiled calls, and the fused norm and cache write."""

import time
from itertools import product

import torch

from ropekit import KVCache, RMSNorm, Rope

from .harness import BASE, HEADS, Copy, Setting, Table, compiled, eager, expected, race, summary

SIZES = ("1 token", "32", "512", "4,096")
DTYPES = (torch.bfloat16, torch.float32)
EPS = 1e-6
ROPE = Rope(128, BASE)


def rms_norm(x, weight):
    """As in transformers' Qwen3."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def plain(q, k, q_weight, k_weight, cos, sin):
    return eager(rms_norm(q, q_weight), rms_norm(k, k_weight), cos, sin)


def norm_then_ropekit(q, k, q_weight, k_weight):
    return ROPE(rms_norm(q, q_weight), rms_norm(k, k_weight), layout="bhsd")


def fused(q, k, q_weight, k_weight):
    return ROPE(q, k, layout="bhsd", norm=(RMSNorm(q_weight, EPS), RMSNorm(k_weight, EPS)))


def _weights(setting):
    weights = [(0.5 + torch.rand(setting.head_dim, device=setting.device)).to(setting.dtype) for _ in HEADS]
    return [weight.requires_grad_(setting.mode == "with backward") for weight in weights]


def _truth(setting, xs, weights):
    normed = [
        torch.nn.functional.rms_norm(x.double(), [128], w.double(), EPS) for x, w in zip(xs, weights, strict=True)
    ]
    return expected(normed, setting.angles(), "half")


def _assert_close(name, got, wanted):
    """Within the peers' repeated bfloat16 roundings, relative to the largest value."""
    for a, b in zip(got, wanted, strict=True):
        atol = (0.03 if a.itemsize == 2 else 1e-4) * b.abs().max().item()
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=atol, msg=lambda text: f"{name}: {text}")


def norm_calls(setting, functions):
    """Checks each function of q, k and their weights against float64, and returns the calls to time."""
    xs, weights, tables = setting.inputs(), _weights(setting), setting.tables()
    inputs, backward = (*xs, *weights), setting.mode == "with backward"
    grads = [torch.randn_like(x) for x in xs]
    truth = _truth(setting, xs, weights)
    truth = torch.autograd.grad(truth, inputs, [grad.double() for grad in grads]) if backward else truth
    calls = {}
    for name, (fn, takes_tables) in functions.items():
        arguments = (*inputs, *tables) if takes_tables else inputs
        calls[name] = lambda fn=fn, arguments=arguments: fn(*arguments)
        if backward:
            calls[name] = lambda forward=calls[name]: torch.autograd.grad(forward(), inputs, grads)
        _assert_close(name, calls[name](), truth)
    q, k = xs
    calls["clone"] = (
        (lambda: torch.autograd.grad(Copy.apply(q, k), xs, grads)) if backward else lambda: (q.clone(), k.clone())
    )
    return calls


def norms(device="cpu", sizes=SIZES, **timing):
    """Both the compiled calls and the fused kernel, against the same compiled plain code."""
    names = ["eager", "compiled", "compiled with ropekit", "clone", "fused"]
    ratios = [("compiled with ropekit", "compiled"), ("compiled", "fused"), ("fused", "clone")]
    for mode in ("forward", "with backward"):
        table = Table(f"QK norm and rotation, {mode}", names, ratios)
        for size, dtype in product(sizes, DTYPES):
            setting, with_tables = Setting(size, dtype, mode=mode, device=device), compiled(plain)
            functions = {
                "eager": (plain, True),
                "compiled": (with_tables, True),
                "compiled with ropekit": (torch.compile(norm_then_ropekit, fullgraph=True, dynamic=False), False),
                "fused": (fused, False),
            }
            table.row(setting.label, race(norm_calls(setting, functions), **timing))


def compiled_alone(device="cpu", sizes=SIZES, **timing):
    """A compiled rotation with no neighbour to fuse with."""
    table = Table("A compiled rotation by itself", ["with tables", "ropekit"], [("ropekit", "with tables")])
    for size, dtype in product(sizes, DTYPES):
        setting = Setting(size, dtype, device=device)
        (q, k), tables, theirs = setting.inputs(), setting.tables(), compiled(eager)
        ours = torch.compile(lambda q, k: ROPE(q, k, layout="bhsd"), fullgraph=True, dynamic=False)
        calls = {"with tables": lambda: theirs(q, k, *tables), "ropekit": lambda: ours(q, k)}  # noqa: B023
        _assert_close("ropekit", calls["ropekit"](), expected((q, k), setting.angles(), "half"))
        table.row(setting.label, race(calls, **timing))


def cache_writes(device="cpu", sizes=SIZES, **timing):
    names = ["eager", "copy of qkv", "fused", "fused, float8"]
    table = Table("QK norm, rotation and a paged cache write", names, [("eager", "fused"), ("fused", "copy of qkv")])
    for size, dtype in product(sizes, DTYPES):
        setting = Setting(size, dtype, device=device)
        table.row(setting.label, race(_cache_calls(setting), **timing))


def _cache_calls(setting):
    tokens, page_size, device = setting.tokens[1], 16, setting.device
    pages = 2 * -(-tokens // page_size)
    qkv = torch.randn(tokens, HEADS[0] + 2 * HEADS[1], 128, device=device).to(setting.dtype)
    q, k, v = qkv.split((*HEADS, HEADS[1]), 1)
    slots = (torch.randperm(pages)[:, None] * page_size + torch.arange(page_size)).flatten()[:tokens].to(device)
    weights, tables, ids = (
        _weights(setting),
        [t[:, None] for t in setting.tables()],
        torch.arange(tokens, device=device),
    )
    norm = tuple(RMSNorm(weight, EPS) for weight in weights)
    pools = torch.zeros(2, pages, page_size, HEADS[1], 128, dtype=setting.dtype, device=device)
    keys, values = pools.flatten(1, 2)

    def unfused():
        rotated, keys[slots] = plain(q, k, *weights, *tables)
        values[slots] = v
        return rotated

    def into(pools):
        cache = KVCache(*pools, layout="pshd")
        return lambda: ROPE.rotate_and_cache(q, k, v, layout="shd", positions=ids, norm=norm, cache=cache, slots=slots)

    calls = {"eager": unfused, "fused": into(pools)}
    truth = [y.transpose(0, 1) for y in _truth(setting, (q.transpose(0, 1), k.transpose(0, 1)), weights)]
    for name, call in calls.items():
        pools.zero_()
        _assert_close(name, (call(), keys[slots], values[slots]), (*truth, v))
    return calls | {"copy of qkv": qkv.clone, "fused, float8": into(pools.to(torch.float8_e4m3fn))}


def new_lengths(device="cpu"):
    """The host's time for the first call at each of 1 to 16 tokens, and for the second. Each round has a new `Rope`."""
    table = Table("A length not seen before", ["new", "repeated"], [("new", "repeated")])
    for dtype in DTYPES:
        q, k = Setting("17", dtype, device=device).inputs()
        samples = {"new": [], "repeated": []}
        for base in range(200):
            rope, totals = Rope(128, BASE + base + 1), dict.fromkeys(samples, 0.0)
            for _ in range(20):
                rope(q, k, layout="bhsd")
            for length in range(1, 17):
                xs = q[:, :, :length], k[:, :, :length]
                for name in totals:
                    start = time.perf_counter()
                    rope(*xs, layout="bhsd")
                    totals[name] += (time.perf_counter() - start) / 16
            for name, total in totals.items():
                samples[name].append(total)
        table.row(f"1 to 16 tokens, {str(dtype).removeprefix('torch.')}", summary(samples))
