import array
import dataclasses

import numpy as np
import pytest

from ropekit.flat import RopeConfig, RopeEmbedding
from tests import oracle
from tests.runners import assert_near

VALUES = np.random.default_rng(0).standard_normal(32)


def embedding(dim=4, **options):
    return RopeEmbedding(RopeConfig(dim=dim, **options))


def test_the_defaults_and_properties_are_read_only():
    assert dataclasses.astuple(RopeConfig()) == (10000.0, 0, 4096)
    rope = embedding(base=50, max_seq_len=7)
    assert (rope.base, rope.dim, rope.table_len, rope.config) == (50, 4, 7, RopeConfig(50, 4, 7))
    assert embedding(0).table_len == 0
    for owner, name in ((rope, "base"), (rope, "dim"), (rope, "config"), (rope, "table_len"), (rope.config, "dim")):
        with pytest.raises(AttributeError):
            setattr(owner, name, 2)


@pytest.mark.parametrize("make", [np.array, list, lambda v: array.array("d", v), lambda v: np.repeat(v, 2)[::2]])
@pytest.mark.parametrize("max_seq_len", [0, 2, 4096])
def test_apply_turns_the_first_features_of_every_row_in_place(make, max_seq_len):
    x = make(VALUES.tolist())
    assert embedding(max_seq_len=max_seq_len).apply(x, 6, 5) is None
    rows, before = np.array(x)[:30].reshape(6, 5), VALUES[:30].reshape(6, 5)
    assert_near(rows, np.c_[oracle.rotated(before[:, :4], range(6)), before[:, 4]], 1e-12)
    assert_near(np.linalg.norm(rows, axis=1), np.linalg.norm(before, axis=1), 1e-9)
    assert list(x[30:]) == list(VALUES[30:])


def test_position_zero_is_unchanged_and_scores_depend_on_distance():
    q, k = np.tile(VALUES[:4], 4), np.tile(VALUES[4:8], 4)
    for x in (q, k):
        embedding().apply(x, 4, 4)
    q, k = q.reshape(4, 4), k.reshape(4, 4)
    assert_near(q[0], VALUES[:4], 1e-12)
    assert (q[1:] != q[0]).all()
    assert q[1] @ k[0] == pytest.approx(q[3] @ k[2], abs=1e-8)


def test_table_rows_end_at_table_len():
    rope = embedding(max_seq_len=2)
    assert_near((rope.cos_at(1), rope.sin_at(1)), oracle.cos_sin([1], oracle.ladder(10000, 2)), 1e-12)
    assert len(rope.cos_at(2)) == len(rope.sin_at(2)) == len(embedding(0).cos_at(0)) == 0


def test_without_dim_any_buffer_is_left_alone():
    x = [1.0, 2.0, 3.0]
    embedding(0).apply(x, 1, 3)
    embedding(0).apply(x, 9, 3)
    assert x == [1.0, 2.0, 3.0]


@pytest.mark.parametrize(("x", "expected"), [([1, 2, 3, 4], [-3, -4, 1, 2]), ([1, 2, 3], [1, 2, 3]), ([], [])])
def test_half_rotation_gives_a_new_array(x, expected):
    x = np.array(x, float)
    out = RopeEmbedding.apply_half_rotation(x)
    assert out.tolist() == expected
    assert out is not x
    assert not np.shares_memory(out, x)


@pytest.mark.parametrize(
    ("x", "shape", "error", "message"),
    [
        (VALUES.copy(), (4, 2), ValueError, "head_dim must be at least dim"),
        (VALUES.tolist(), (9, 4), ValueError, "must hold seq_len"),
        (VALUES.copy(), (-1, 4), ValueError, "seq_len must be at least 0"),
        (np.frombuffer(VALUES.tobytes()), (8, 4), ValueError, "read-only"),
        (VALUES.reshape(8, 4).copy(), (8, 4), ValueError, "must be flat"),
        (array.array("f", VALUES), (8, 4), TypeError, "float64 values"),
        (tuple(VALUES), (8, 4), TypeError, "buffer or a list"),
    ],
)
def test_a_wrong_buffer_is_refused_and_left_as_it_was(x, shape, error, message):
    before = np.array(x)
    with pytest.raises(error, match=message):
        embedding().apply(x, *shape)
    assert (before == x).all()


def test_an_odd_dim_and_a_negative_position_are_refused():
    with pytest.raises(ValueError, match="dim must be even"):
        RopeConfig(dim=3)
    with pytest.raises(ValueError, match="m must be at least 0"):
        embedding().cos_at(-1)
