"""`RMSNorm`: the normalisation of queries and keys (QK norm) that a call can apply before the rotation."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

from .core.layout import Array


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """Divides each head by `sqrt(mean(x**2) + eps)` and multiplies it by `weight` (Zhang and Sennrich 2019).

    It is a plain value, not a module: it refers to your weight and owns nothing. Pass it as `norm=`.

    Args:
        weight: None, `(d,)` or `(h, d)`, in any float dtype.
        eps: Added to the mean, which includes features that do not rotate.
        add_one: Multiplies by `1 + weight`, as Gemma does.
        across_heads: Takes the mean over all of a token's heads, as OLMo 2 and Wan do. `weight` is then `(h * d,)`.

    >>> import numpy as np
    >>> from ropekit import Rope
    >>> Rope(4)(np.full((1, 4), 5.0), layout="sd", norm=RMSNorm(np.arange(4.0), 1e-6)).round(3)
    array([[0., 1., 2., 3.]])
    """

    weight: Array
    eps: float
    _: KW_ONLY
    add_one: bool = False
    across_heads: bool = False

    def __post_init__(self) -> None:
        if self.weight is not None and not hasattr(self.weight, "shape"):
            raise TypeError(f"weight must be an array or None, got {type(self.weight).__name__}")
        if type(self.eps) is not float:
            if isinstance(self.eps, bool) or not isinstance(self.eps, Real):
                raise TypeError(f"eps must be a number, such as 1e-6; got {self.eps!r}")
            object.__setattr__(self, "eps", float(self.eps))
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"eps must be finite and not negative, got {self.eps}")
        if not (isinstance(self.add_one, bool) and isinstance(self.across_heads, bool)):
            raise TypeError(f"add_one and across_heads must be True or False, got {self.add_one, self.across_heads}")

    def _with_weight(self, weight: Array) -> "RMSNorm":
        return RMSNorm(weight, self.eps, add_one=self.add_one, across_heads=self.across_heads)
