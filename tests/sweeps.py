"""Splits a long sweep between `make test`, which runs a fixed sample, and `make test-all`, which runs the rest too."""

import zlib

import pytest


def sampled(cases, one_in, always=(), key=repr):
    """`cases` as parameters for pytest. About one in `one_in` stays in `make test`, and so do those in `always`.

    A case is chosen by its own `key`, so adding one does not move the others.
    """

    def marks(case):
        return () if case in always or zlib.crc32(key(case).encode()) % one_in == 0 else pytest.mark.sweep

    return [pytest.param(*(case if type(case) is tuple else (case,)), marks=marks(case)) for case in cases]
