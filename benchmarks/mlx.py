"""ropekit beside `mx.fast.rope`, for error and time: `python -m benchmarks.mlx [errors] [times]`."""

import sys
from functools import partial

import mlx.core as mx
import numpy as np

from benchmarks.harness import BASE, HEADS, SIZES, Table, race
from ropekit import Rope
from tests import oracle

HEAD_DIM, SAMPLES = 128, 256
ROPE = Rope(HEAD_DIM, BASE)


def ours(q, k, offset):
    return ROPE(q, k, layout="bhsd", offset=offset)


def fast(q, k, offset):
    return [mx.fast.rope(x, HEAD_DIM, traditional=False, base=BASE, scale=1.0, offset=offset) for x in (q, k)]


CONTENDERS = {"mx.fast.rope": fast, "ropekit": ours, "ropekit, compiled": mx.compile(ours)}


def errors():
    """The worst in float32, relative to the pair's length."""
    print(f"\n| positions just below | {' | '.join(CONTENDERS)} |\n|{' --- |' * (1 + len(CONTENDERS))}")
    x = mx.random.normal((1, 1, SAMPLES, HEAD_DIM), key=mx.random.key(0))
    for power in (12, 17, 20, 30):
        first = 2**power - SAMPLES
        tables = oracle.cos_sin([[first + i] for i in range(SAMPLES)], oracle.ladder(BASE, HEAD_DIM // 2))
        truth, lengths = oracle.turn(np.array(x), *tables)
        worst = [(abs(np.array(fn(x, x, mx.array(first))[0]) - truth) / lengths).max() for fn in CONTENDERS.values()]
        print(f"| 2^{power} | {' | '.join(f'{error:.1e}' for error in worst)} |", flush=True)


def evaluated(fn, *arguments):
    mx.eval(fn(*arguments))


def times():
    table = Table("MLX, µs for q and k", list(CONTENDERS), [(name, "mx.fast.rope") for name in list(CONTENDERS)[1:]])
    for dtype in ("float32", "bfloat16"):
        for size, (batch, length) in SIZES.items():
            q, k = [mx.random.normal((batch, heads, length, HEAD_DIM), getattr(mx, dtype)) for heads in HEADS]
            arguments = q, k, mx.array(7)
            for name, fn in CONTENDERS.items():  # a wrong rotation is off by 1
                assert mx.allclose(fn(*arguments)[1], fast(*arguments)[1], rtol=0, atol=0.1), name
            calls = {name: partial(evaluated, fn, *arguments) for name, fn in CONTENDERS.items()}
            table.row(f"{size}, {dtype}", race(calls, rounds=7))


if __name__ == "__main__":
    print(f"MLX {mx.__version__} on {mx.default_device()}.")
    for part in sys.argv[1:] or ("errors", "times"):
        {"errors": errors, "times": times}[part]()
