"""What a solver learns from one pass over the points."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Slope(NamedTuple):
    """The objective at x, for weights that sum to 1."""

    energy: Tensor  # ½ Σ w d²(x, p), of shape (b,)
    descent: Tensor  # minus its gradient, Σ w logₓ p
    step: Tensor  # the descent, times an estimate of the inverse Hessian if there is one


#: The slope at points (b, *point_shape) of a block's rows (b,).
Field = Callable[[Tensor, Tensor], Slope]
