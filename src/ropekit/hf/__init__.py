"""RoPE tools for a loaded transformers model: exact angles and the fused kernel, cache editing and longer contexts."""

import sys

import transformers

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):  # first, as the imports below fail obscurely
    raise ImportError(
        f"ropekit.hf needs transformers 5.17 or later, but {transformers.__version__} is installed. "
        'Run: pip install "transformers>=5.17"'
    )

from ..patching import report as _report
from ..patching.report import PatchError, Report
from .caches import cut_cache, join_caches, shift_cache
from .extend import extend
from .patch import patch, unpatch
from .patch import revive as _revive  # noqa: F401 (pickles of patched models name it)
from .rescale import set_scaling

sys.modules[f"{__name__}.patching"] = _report  # where pickles of release 0.1 look for `Report`

__all__ = [
    "PatchError",
    "Report",
    "cut_cache",
    "extend",
    "join_caches",
    "patch",
    "set_scaling",
    "shift_cache",
    "unpatch",
]
