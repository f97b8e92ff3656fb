import pytest
import torch
from rotary_embedding_torch import RotaryEmbedding

from examples.rope_mixed import MixedRope
from examples.xpos import xpos
from ropekit.positions import grid
from tests import oracle
from tests.runners import assert_near

Q, K = torch.randn(2, 1, 3, 20, 16, generator=torch.Generator().manual_seed(0))


def test_mixed_rope_turns_each_head_by_its_own_2d_frequencies_and_learns_them():
    torch.manual_seed(0)
    rope, coords = MixedRope(3, 16).double(), torch.tensor(grid(4, 5))
    angles = torch.einsum("sa,ahp->hsp", coords.double(), rope.frequencies.detach())
    truth = oracle.turn(Q, *oracle.cos_sin(angles.numpy(), [1] * 8), "adjacent")[0]
    assert_near(rope(Q, K, coords)[0], truth)

    def run(frequencies):
        return torch.func.functional_call(rope, {"frequencies": frequencies}, (Q.double(), K.double(), coords))

    assert torch.autograd.gradcheck(run, rope.frequencies, fast_mode=True)


@pytest.mark.parametrize("offset", [0, 2**30])
def test_xpos_gives_the_scores_of_rotary_embedding_torch_at_any_offset(offset):
    q, k = RotaryEmbedding(16, use_xpos=True, xpos_scale_base=32).rotate_queries_and_keys(Q, K)
    ours_q, ours_k = xpos(Q, K, offset + torch.arange(20), scale_base=32)
    torch.testing.assert_close(ours_q @ ours_k.mT, q @ k.mT)
