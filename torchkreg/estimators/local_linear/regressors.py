"""The coordinates that the slope is fitted in."""

import torch
from torch import Tensor

from torchkreg.core.sampling import seeded
from torchkreg.core.tracing import is_concrete, needs_graph

RANKS = (24, 96, 384)  # Sizes of the random sketches that look for a subspace.
# A basis mixes the columns. Past this, float64's rounding of the widest is over 1e-10 of the narrowest.
SPREAD_RATIO = 1e6


class Regressors:
    """Float64 coordinates around the support's centre, in the subspace that it spans if that is known."""

    def __init__(self, centre: Tensor, basis: Tensor | None) -> None:
        self.centre, self.basis = centre, basis  # (..., 1, D), and an orthonormal (D, r)

    def __call__(self, points: Tensor) -> Tensor:
        centred = points.double() - self.centre
        return centred if self.basis is None else centred @ self.basis


def regressors_of(points: Tensor, centre: Tensor) -> Regressors:
    # A gradient may lead out of the subspace, so it needs every coordinate.
    if points.ndim > 2 or points.shape[-1] <= 8 or not is_concrete() or needs_graph(points):
        return Regressors(centre, None)
    return Regressors(centre, _span(points.detach() - centre, torch.finfo(points.dtype).eps))


def _span(centred: Tensor, eps: float) -> Tensor | None:
    """A small basis for `centred` (n, D), if one misses only the rounding of each column's own spread."""
    (n, width), spreads = centred.shape, centred.square().sum(0).sqrt()
    if ((spreads > 0) & (spreads * SPREAD_RATIO < spreads.max())).any():
        return None
    scaled, rounding = centred.div_(spreads.where(spreads > 0, 1)), 8 * eps * width**0.5
    generator = seeded()
    for rank in RANKS:
        mixing = torch.randn(n, min(rank, width), generator=generator, dtype=torch.float64, device="cpu")
        sketch = torch.linalg.qr(scaled.T @ mixing.to(scaled.device)).Q
        _, sizes, directions = torch.linalg.svd(scaled @ sketch, full_matrices=False)
        if sizes[-1] <= rounding:
            spanning = sketch @ directions[: max(1, int((sizes > rounding).sum()))].T
            return torch.linalg.qr(spreads[:, None] * spanning).Q
        if rank >= width:
            break
    return None
