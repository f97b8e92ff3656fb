"""What the benchmarks share: the shapes, the usual formulas, the check of each contender, timing and the table."""

import itertools
import statistics
import time
from dataclasses import dataclass

import torch

HEADS = (32, 8)
BASE = 500_000.0
SIZES = {"1 token": (1, 1), "32 x 1": (32, 1), "512": (1, 512), "4,096": (1, 4096)}


@dataclass(frozen=True)
class Setting:
    size: str
    dtype: torch.dtype
    order: str = "token"
    """Whether memory is ordered by token or by head. The arrays are `(b, h, s, d)` either way."""
    mode: str = "forward"
    """Or "in place", or "with backward"."""
    head_dim: int = 128
    device: str = "cpu"

    @property
    def label(self):
        return f"{self.size}, {str(self.dtype).removeprefix('torch.')}, by {self.order}"

    @property
    def tokens(self):
        return SIZES.get(self.size) or (1, int(self.size.replace(",", "")))

    def inputs(self):
        batch, length = self.tokens
        xs = [
            torch.randn(batch, length, h, self.head_dim, device=self.device).to(self.dtype).transpose(1, 2)
            for h in HEADS
        ]
        xs = [x.contiguous() for x in xs] if self.order == "head" else xs
        return [x.requires_grad_(self.mode == "with backward") for x in xs]

    def angles(self):
        """`(s, pairs)` in float64."""
        pairs = self.head_dim // 2
        frequencies = BASE ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        return (torch.arange(self.tokens[1])[:, None] * frequencies).to(self.device)

    def tables(self):
        """cos and sin `(s, d)`, as transformers holds them."""
        angles = self.angles().repeat(1, 2)
        return angles.cos().to(self.dtype), angles.sin().to(self.dtype)


def eager(q, k, cos, sin):
    def rotate_half(x):
        first, second = x.chunk(2, -1)
        return torch.cat((-second, first), -1)

    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


class Copy(torch.autograd.Function):
    """The limit: one copy in each direction."""

    @staticmethod
    def forward(ctx, q, k):
        return q.clone(), k.clone()

    backward = forward


def in_place(fn):
    """For a contender without an in-place form: its result, copied back."""
    return lambda q, k, *more: [x.copy_(y) for x, y in zip((q, k), fn(q, k, *more), strict=True)]


def compiled(fn):
    torch.compiler.reset()
    return torch.compile(fn, fullgraph=True, dynamic=False)


def expected(xs, angles, pairing):
    if pairing == "adjacent":
        turn = torch.polar(torch.ones_like(angles), angles)
        return [
            torch.view_as_real(torch.view_as_complex(x.double().contiguous().unflatten(-1, (-1, 2))) * turn).flatten(-2)
            for x in xs
        ]
    angles = torch.cat((angles, angles), -1)
    return eager(*(x.double() for x in xs), angles.cos(), angles.sin())


def checked(name, fn, setting, pairing="half", angles=None):
    """Checks a contender's output and gradient against float64, and returns the call to time.

    The tolerance lets the peers' float32 angles and repeated bfloat16 roundings pass. A wrong rotation is off by 1.
    """
    xs, angles = setting.inputs(), setting.angles() if angles is None else angles
    grads = [torch.randn_like(x) for x in xs]
    with torch.no_grad():
        truth = expected(xs, angles, pairing) if pairing else [x.clone() for x in xs]
        if setting.mode == "with backward":
            truth = [*truth, *(expected(grads, -angles, pairing) if pairing else grads)]
    out = list(fn(*xs))
    if setting.mode == "with backward":
        out += torch.autograd.grad(out, xs, grads)
    atol = 0.01 if setting.dtype == torch.float32 else 0.1
    for got, wanted in zip(out, truth, strict=True):
        torch.testing.assert_close(
            torch.as_tensor(got).double(), wanted.double(), rtol=0, atol=atol, msg=lambda text: f"{name}: {text}"
        )
    q, k = xs
    if setting.mode == "with backward":
        return lambda: torch.autograd.grad(fn(q, k), xs, grads)
    return lambda: fn(q, k)


def changing_offsets():
    """A function that gives 0, for the check, and then a new offset at every call."""
    return itertools.count().__next__


def wall_clock(call, repeats):
    call()  # each contender starts with its own data in the caches
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def model_dtypes(device="cpu"):
    """The dtypes to time whole models in. Where bfloat16 products are emulated, one row takes many minutes."""
    if device != "cpu" or any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")):
        return torch.bfloat16, torch.float32
    print("\nThis processor has no bfloat16 instructions, so the next table has float32 only.")
    return (torch.float32,)


def race(calls, rounds=15, clock=wall_clock, seconds=0.004):
    """Each contender's median time and half its interquartile range. In each round every contender takes a turn."""
    repeats = {name: max(int(seconds / clock(call, 2)), 1) for name, call in calls.items()}
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(clock(call, repeats[name]))
    return summary(samples)


def summary(samples):
    quartiles = {name: statistics.quantiles(times) for name, times in samples.items()}
    return {name: (median, (high - low) / 2) for name, (low, median, high) in quartiles.items()}


class Table:
    """Prints Markdown, a row at a time. Each ratio is `(numerator, denominator)`."""

    def __init__(self, title, names, ratios):
        self.names, self.ratios = names, ratios
        columns = ["case", *names, *(f"{a} / {b}" for a, b in ratios)]
        print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")

    def row(self, label, results):
        def cell(median, spread):
            return f"{median * 1e6:,.{1 if median < 1e-4 else 0}f} ±{spread / median:.0%}"

        cells = [cell(*results[name]) if name in results else "" for name in self.names]
        cells += [f"{results[a][0] / results[b][0]:.2f}" for a, b in self.ratios]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
