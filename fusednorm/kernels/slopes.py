"""What multiplies x - mean in the gradient of a variance, or of its root."""

import math

from torch import Tensor


def spread_factor(freedom: float, root: bool) -> float:
    if freedom <= 0:
        return math.inf
    return freedom**-0.5 if root else 2 / freedom


def spread_slope(dspread: Tensor, m2: Tensor, scale: Tensor, freedom: float, root: bool) -> Tensor:
    if not root:
        return dspread * spread_factor(freedom, root)
    is_zero = m2 == 0
    slope = dspread * m2.masked_fill(is_zero, 1).rsqrt() * spread_factor(freedom, root) * scale
    return slope.masked_fill(is_zero & (freedom > 0), 0)
