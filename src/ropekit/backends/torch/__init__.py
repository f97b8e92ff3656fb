"""The back end of PyTorch's tensors. `route` says which of the other modules serves which caller."""

from .route import compact, run, run_plain, try_with_tables, unit_rows
from .tensors import is_eager

__all__ = ["compact", "is_eager", "run", "run_plain", "try_with_tables", "unit_rows"]
