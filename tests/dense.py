"""Attention with shortened distances, score by score, as its definition reads. Angles come from the oracle."""

import math

import numpy as np
import torch

from tests import oracle


def seen_distance(i, j, distances):
    length, window, farthest = distances.trained_length, distances.window, distances.farthest
    if i < length or i - j < window:
        return i - j
    group = math.ceil(((i // length + 1) * length - window) / (farthest - window + 1))
    distance = window + (i - window) // group - j // group
    assert distance <= farthest
    return distance


def sharpness(i, distances):
    length = distances.trained_length
    return math.log(i + 1) / math.log(length) if distances.sharpen and i >= length else 1.0


def dense_attention(rope, q, k, v, distances, offset=0, scale=None):
    """For float64 `(b, h, s, d)` tensors that are not yet rotated."""
    scale = rope.softmax_factor / math.sqrt(rope.head_dim) if scale is None else scale
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    keys, rows = k.shape[2], []
    # matrices[n] rotates a query by n positions. The key stays at position 0, where only the attention factor acts.
    count = max(keys, distances.trained_length)
    cos, sin = oracle.cos_sin(np.arange(count).astype(object)[:, None, None], rope.frequencies().tolist())
    identity = np.broadcast_to(np.eye(rope.head_dim), (count, rope.head_dim, rope.head_dim))
    factor = rope.attention_factor
    matrices = torch.from_numpy(oracle.turn(identity, factor * cos, factor * sin, rope.pairing, rope.rotary_start)[0])
    for row, first in enumerate(np.broadcast_to(offset, len(q)).tolist()):
        js = range(first, first + keys)
        ids = js[keys - q.shape[2] :]
        seen = torch.tensor([[seen_distance(i, j, distances) if 0 <= j <= i else -1 for j in js] for i in ids])
        scores = torch.einsum(
            "hijb,hjb->hij", torch.einsum("hia,ijab->hijb", q[row], matrices[seen]), k[row] @ matrices[0]
        )
        scores = scores * scale * scores.new_tensor([sharpness(i, distances) for i in ids])[:, None]
        rows.append((scores.masked_fill(seen < 0, -1e300).softmax(2) * (seen >= 0)) @ v[row])
    return torch.stack(rows)
