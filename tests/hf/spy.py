"""Sees whether a patched model reaches the kernel: its outputs would be right even if it did not."""

from contextlib import contextmanager
from unittest import mock

from ropekit.hf import rotations


@contextmanager
def kernel_calls():
    with mock.patch.object(rotations, "rotate", wraps=rotations.rotate) as rotate:
        yield rotate.call_args_list
