import numpy as np
import pytest
import torch

from ropekit.positions import contiguous, grid, zigzag


def test_a_grid_runs_last_axis_fastest_after_its_prefix():
    expected = torch.cartesian_prod(torch.arange(2), torch.arange(3), torch.arange(4)).tolist()
    assert grid(2, 3, 4, prefix=2).tolist() == [[0, 0, 0]] * 2 + expected
    assert grid(0, 3).shape == (0, 2)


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
        (lambda: zigzag(8, 2, 2), "rank must be below world_size"),
        (lambda: contiguous([4, 8], 0, 2), "must start at 0"),
        (lambda: contiguous([0, 8, 4], 0, 2), "must not fall"),
        (lambda: contiguous([], 0, 2), "tokens must be a length"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
