"""The weighted Fréchet mean."""

import geoopt
from torch import Tensor


def frechet_mean(manifold: geoopt.Manifold, points: Tensor, weights: Tensor) -> Tensor:
    """The minimiser of the weighted sum of squared distances to `points` (..., n, *point_shape)."""
    raise NotImplementedError("the Fréchet mean is not written yet")
