"""xPos (Sun et al. 2022): RoPE in which each pair's share of a score decays with the distance."""

import torch

import ropekit


def xpos(q, k, positions, base=10000.0, scale_base=512):
    """`q` and `k` are `(b, h, s, d)`; `positions` is `(s,)`.

    Queries shrink and keys grow with the position, so only the distance is left in a score. The scales are centred
    on the call's own positions: rotate the queries and all the keys that they meet in one call.
    """
    pairs = q.shape[-1] // 2
    cos, sin = ropekit.Rope(2 * pairs, base).cos_sin(positions)
    decay = (torch.arange(pairs, device=positions.device) / pairs + 0.4) / 1.4
    scale = decay ** ((positions - positions[len(positions) // 2])[:, None] / scale_base)
    return (
        ropekit.rotate(q, cos=cos * scale, sin=sin * scale, layout="bhsd", pairing="adjacent"),
        ropekit.rotate(k, cos=cos / scale, sin=sin / scale, layout="bhsd", pairing="adjacent"),
    )


if __name__ == "__main__":
    q, k = xpos(*torch.ones(2, 1, 1, 2049, 64), torch.arange(2049))
    for distance in (0, 8, 128, 2048):
        print(f"Score at distance {distance}: {q[0, 0, -1] @ k[0, 0, -1 - distance]:.2f}")
