"""RoPE-Mixed (Heo et al. 2024): each head learns a 2-D frequency for each pair, so pairs can follow diagonals."""

import math

import torch

import ropekit


class MixedRope(torch.nn.Module):
    def __init__(self, heads, head_dim, base=10.0):
        super().__init__()
        # Each head starts as axial RoPE along two perpendicular directions of its own.
        ladder = torch.tensor(ropekit.Rope(head_dim // 2, base).frequencies(), dtype=torch.float32)
        direction = math.tau * torch.rand(heads, 1, 1) + torch.tensor([[0], [math.pi / 2]])
        self.frequencies = torch.nn.Parameter(
            torch.stack((direction.cos() * ladder, direction.sin() * ladder)).flatten(2)
        )

    def forward(self, q, k, coords):
        """`q` and `k` are `(b, h, s, d)`; `coords` is `(s, 2)`. Grids are small, so float32 angles are enough."""
        angles = (coords[:, :, None, None] * self.frequencies).sum(1)[None]  # (1, s, h, pairs)
        return ropekit.rotate(q, k, cos=angles.cos(), sin=angles.sin(), layout="bhsd", pairing="adjacent")


if __name__ == "__main__":
    rope, coords = MixedRope(heads=6, head_dim=64), torch.tensor(ropekit.positions.grid(14, 14, prefix=1))
    q, k = rope(*torch.randn(2, 1, 6, len(coords), 64), coords)
    (q @ k.mT).softmax(-1).square().sum().backward()
    print("Gradient of the frequencies:", rope.frequencies.grad.norm().item())
