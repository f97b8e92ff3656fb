"""Runs a small vision model's own forward pass, and compares the queries and keys at its attention with a `Rope`.

Every projection is made to return one fixed vector for each head of each token. The vector's mean is 0, so a QK norm
only changes its length, and its direction at attention shows the rotation alone.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

HEAD_DIM = 32
ROWS, COLUMNS = 4, 6
# The models' angles are float32, and vectors are compared at length 1.
TOLERANCE = 1e-5


@dataclass
class Small:
    """A small model with random weights, which `model(**inputs)` runs."""

    model: torch.nn.Module
    inputs: dict
    coords: np.ndarray
    """The coordinates of the tokens in its main attention, as the table of families describes them."""
    stand_ins: dict = field(default_factory=dict)
    """By dotted name, what `error` replaces so that the model runs here and shows its queries and keys."""


def error(rope, small: Small) -> float:
    """How far the model's queries and keys lie from `rope`'s, wherever attention has keys for all its tokens."""
    vector = torch.randn(rope.head_dim, generator=torch.Generator().manual_seed(0))
    vector -= vector.mean()
    tokens = len(small.coords)
    seen = []

    def linear(x, weight, bias=None):
        return vector.repeat(len(weight) // len(vector) + 1)[: len(weight)].expand(*x.shape[:-1], -1).clone()

    def attention(query, key, value, *args, **kwargs):
        if key.shape[-2] == tokens:
            whole = (x for x in (query, key) if x.shape[-2] == tokens)
            seen.extend(x[0].transpose(0, 1).flatten(1)[:, : rope.head_dim].double().numpy() for x in whole)
        return query.new_zeros(*query.shape[:-1], value.shape[-1])

    with ExitStack() as stack, torch.no_grad():
        stack.enter_context(mock.patch.multiple(F, linear=linear, scaled_dot_product_attention=attention))
        for name, value in small.stand_ins.items():
            stack.enter_context(mock.patch(name, value, create=True))
        small.model(**small.inputs)
    assert seen, f"no attention among {tokens} tokens"
    where = {"coords": small.coords} if rope.axes else {"positions": small.coords[:, 0]}
    ours = rope.for_length(tokens)(np.tile(vector.double().numpy(), (tokens, 1)), layout="sd", **where)
    return max(float(np.abs(_unit(theirs) - _unit(ours)).max()) for theirs in seen)


def _unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)
