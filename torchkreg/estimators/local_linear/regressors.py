"""The coordinates that the slope is fitted in."""

import torch
from torch import Tensor

from torchkreg.core.tracing import is_concrete, needs_graph

RANKS = (24, 96, 384)  # Sizes of the random sketches that look for a subspace.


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
    return Regressors(centre, _span(points.detach(), centre))


def _span(points: Tensor, centre: Tensor) -> Tensor | None:
    """A basis of the directions in which points (n, D) vary by more than rounding, if they are few."""
    centred, (n, width) = points.double() - centre, points.shape
    rounding = 8 * torch.finfo(points.dtype).eps * torch.linalg.vector_norm(points, dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    for rank in RANKS:
        mixing = torch.randn(n, min(rank, width), generator=generator, dtype=torch.float64, device="cpu")
        sketch = torch.linalg.qr(centred.T @ mixing.to(points.device)).Q
        _, sizes, directions = torch.linalg.svd(centred @ sketch, full_matrices=False)
        if sizes[-1] <= rounding:
            return sketch @ directions[: max(1, int((sizes > rounding).sum()))].T
        if rank >= width:
            break
    return None
