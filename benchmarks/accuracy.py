"""The worst errors of cos and sin against mpmath: `python -m benchmarks.accuracy`."""

import numpy as np
import torch

from ropekit import Rope
from ropekit.backends.torch.tensors import run_formula
from ropekit.core.call import Call, Sources
from tests import oracle

BASE, PAIRS, SAMPLES = 500_000.0, 64, 1000
ROPE = Rope(2 * PAIRS, BASE)


def usual(positions):
    angles = positions.float()[:, None] * (1 / BASE ** (torch.arange(PAIRS) / PAIRS))
    return angles.cos(), angles.sin()


def portable(positions):
    unit = (torch.arange(2 * PAIRS) < PAIRS).float().expand(len(positions), -1)
    return run_formula(Call((unit,), ROPE._plans.forward, "sd", 0, Sources(positions)))[0].chunk(2, -1)


METHODS = {
    "float32 angles": usual,
    "CPU kernel, float32": ROPE.cos_sin,
    "portable formula, float32": portable,
    "CPU kernel, float64": lambda positions: ROPE.cos_sin(positions, dtype=torch.float64),
}

if __name__ == "__main__":
    print(f"| positions just below | {' | '.join(METHODS)} |\n|{' --- |' * (1 + len(METHODS))}")
    for power in (12, 17, 20, 24, 31):
        positions = torch.arange(2**power - SAMPLES, 2**power)
        truth = np.array(oracle.cos_sin(positions[:, None].tolist(), oracle.ladder(BASE, PAIRS)))
        errors = (np.abs(torch.stack(method(positions)).numpy() - truth).max() for method in METHODS.values())
        print(f"| 2^{power} | {' | '.join(f'{error:.1e}' for error in errors)} |")
