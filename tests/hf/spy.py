"""Sees whether a patched model reaches the kernel: its outputs would be right even if it did not."""

from contextlib import contextmanager
from unittest import mock

from ropekit.patching import rotation


@contextmanager
def kernel_calls():
    with mock.patch.object(rotation, "rotate", wraps=rotation.rotate) as rotate:
        yield rotate.call_args_list


def fused_norms(calls):
    """The norms that these calls applied."""
    norms = (call.kwargs["norm"] for call in calls)
    return [norm for each in norms for norm in (each if isinstance(each, tuple) else (each,)) if norm is not None]
