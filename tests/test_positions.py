import numpy as np
import pytest
import torch
from transformers.models.dinov3_vit.modeling_dinov3_vit import get_patches_center_coordinates
from transformers.vision_utils import get_vision_position_ids

from ropekit.positions import contiguous, grid, zigzag


def test_a_grid_runs_last_axis_fastest_after_its_prefix():
    expected = torch.cartesian_prod(torch.arange(2), torch.arange(3), torch.arange(4)).tolist()
    assert grid(2, 3, 4, prefix=2).tolist() == [[0, 0, 0]] * 2 + expected
    assert grid(0, 3).shape == (0, 2)


@pytest.mark.parametrize(("sizes", "merge"), [((2, 4, 6), 2), ((1, 6, 9), 3)])
def test_merged_windows_are_in_the_order_of_qwen2_vl(sizes, merge):
    theirs = get_vision_position_ids(torch.tensor([sizes]), merge, include_temporal=True)
    assert grid(*sizes, merge=merge).tolist() == theirs.tolist()


def test_a_normalised_grid_is_that_of_dinov3():
    theirs = get_patches_center_coordinates(3, 5, torch.float64, "cpu")
    np.testing.assert_allclose(grid(3, 5, normalize=True, prefix=1), [[0, 0], *theirs.tolist()], rtol=0, atol=1e-15)


def test_a_centred_grid_is_that_of_qwen_image():
    qwen = pytest.importorskip(
        "diffusers.models.transformers.transformer_qwenimage", reason="diffusers is not installed"
    )
    # With one pair for each axis, each frequency is 1, and the angles are the coordinates.
    theirs, _ = qwen.QwenEmbedRope(10000, [2, 2, 2], scale_rope=True)(
        [(2, 5, 4)], max_txt_seq_len=1, device=torch.device("cpu")
    )
    np.testing.assert_allclose(grid(2, 5, 4, center=True), theirs.angle(), rtol=0, atol=1e-6)


def test_a_grid_scaled_to_a_reference_size_is_that_of_cogvideox():
    embeddings = pytest.importorskip("diffusers.models.embeddings", reason="diffusers is not installed")
    cos, sin = embeddings.get_3d_rotary_pos_embed(16, ((0, 0), (3, 2)), (4, 5), 2)
    # The first pair of each axis has the frequency 1.
    theirs = torch.atan2(sin, cos)[:, [0, 4, 10]]
    np.testing.assert_allclose(grid(2, 4, 5, reference=(3, 2)), theirs, rtol=0, atol=1e-6)


def test_a_rank_of_packed_zigzag_sequences_gets_rows_of_the_whole_and_positions_within_each():
    rows, positions = zigzag(torch.tensor([0, 4, 12], dtype=torch.int32), 0, 2)
    assert (rows.tolist(), positions.tolist()) == ([0, 3, 4, 5, 10, 11], [0, 3, 0, 1, 6, 7])


@pytest.mark.parametrize("length", [1, 5, 8, 13])
def test_contiguous_pieces_are_those_of_torch_chunk(length):
    chunks = [chunk.tolist() for chunk in torch.arange(length).chunk(4)] + [[]] * 3
    assert [contiguous(length, rank, 4).positions.tolist() for rank in range(4)] == chunks[:4]


@pytest.mark.parametrize("split", [contiguous, zigzag])
@pytest.mark.parametrize("per_sequence", [False, True])
@pytest.mark.parametrize("world_size", [1, 2, 3, 7])
def test_the_ranks_hold_each_token_once_at_its_own_position(split, per_sequence, world_size):
    lengths = [5, 0, 12, 1, 8]
    shards = [split(np.cumsum([0, *lengths]), r, world_size, per_sequence=per_sequence) for r in range(world_size)]
    rows, positions = np.concatenate(shards, axis=1)
    assert sorted(rows) == list(range(26))
    assert positions[rows.argsort()].tolist() == [i for length in lengths for i in range(length)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grid(), "sizes must hold"),
        (lambda: grid((2, 3)), r"sizes\[0\] must be an integer"),
        (lambda: grid(2, prefix=-1), "prefix must be at least 0"),
        (lambda: grid(4, 5, merge=2), "merge must divide the 4 rows and the 5 columns"),
        (lambda: grid(4, center=True), "need rows and columns"),
        (lambda: grid(4, 4, center=True, normalize=True), "at most one"),
        (lambda: grid(2, 4, 4, reference=(2, 4, 4)), "reference must hold the rows and the columns"),
        (lambda: grid(4, 4, reference=(0, 4)), r"reference\[0\] must be positive"),
        (lambda: zigzag(8, 2, 2), "rank must be below world_size"),
        (lambda: contiguous([4, 8], 0, 2), "must start at 0"),
        (lambda: contiguous([0, 8, 4], 0, 2), "must not fall"),
        (lambda: contiguous([], 0, 2), "tokens must be a length"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
