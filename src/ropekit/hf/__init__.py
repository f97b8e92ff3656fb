"""RoPE tools for a loaded transformers model: exact angles and the fused kernel, cache editing and longer contexts."""

import transformers

if int(transformers.__version__.partition(".")[0]) < 5:  # checked first, as the imports below fail obscurely on 4.x
    raise ImportError(
        f"ropekit.hf needs transformers 5.0 or later, but {transformers.__version__} is installed. "
        'Run: pip install "transformers>=5.0"'
    )

from .caches import cut_cache, join_caches, shift_cache
from .classes import revive as _revive  # noqa: F401 (pickles of patched models name it)
from .errors import PatchError
from .extend import extend
from .patching import Report, patch, unpatch
from .rescale import set_scaling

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
