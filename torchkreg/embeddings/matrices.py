"""Embeddings of spaces whose points are matrices. With `flat`, each arrives as one row of its entries."""

from typing import Any

import torch
from torch import Tensor

from torchkreg import manifolds
from torchkreg.core import checks
from torchkreg.embeddings.checked import CheckedEmbedding
from torchkreg.embeddings.vectors import unit
from torchkreg.manifolds.linalg import identity_like, polar_with_ties, symmetric_part
from torchkreg.manifolds.space import ROUNDING
from torchkreg.manifolds.spd import is_definite

_SHAPES, _SUBSPACES = manifolds.KendallShapes(), manifolds.Grassmann()
_SPD = manifolds.SymmetricPositiveDefinite()


class _Square(CheckedEmbedding):
    def __init__(self, n: int | None = None, *, flat: bool = False) -> None:
        super().__init__(checks.size(n, "n"), checks.size(n, "n"), flat=flat)

    def _dimension(self, *shape: Any) -> int:
        if shape[0] != shape[1]:
            raise ValueError(
                f"{type(self).__name__} takes square matrices (..., n, n); got {shape[0]} by {shape[1]}; "
                "for one row of entries each, pass n and flat=True"
            )
        return shape[0] * (shape[0] + 1) // 2

    def arguments(self) -> dict[str, Any]:
        return {"n": self.shape[0], "flat": self.flat}


class Rotations(_Square):
    """Rotation matrices (..., n, n) as their entries (..., n²). For quaternions, see `Quaternions`."""

    requirement = manifolds.Rotations.requirement

    def _map(self, x: Tensor) -> Tensor:
        return x.flatten(-2)

    def _outside(self, x: Tensor) -> Tensor:
        return ((x.mT @ x - identity_like(x)).abs().amax((-2, -1)) > 2 * ROUNDING) | (torch.linalg.det(x) < 0)

    def _dimension(self, *shape: Any) -> int:
        return super()._dimension(*shape) - shape[0]


class LogEuclidean(_Square):
    """Positive definite matrices (..., n, n) as their logarithms (..., n(n+1)/2).

    The distance is ‖log A − log B‖, which a common scale, rotation or inversion leaves as it is.
    """

    requirement = "It is singular to within rounding, or else not symmetric and positive definite."

    def forward(self, x: Any) -> Tensor:
        x = checks.as_tensor(x, "the input")
        if x.dtype in (torch.float16, torch.bfloat16):  # `_outside` sees float32, which hides their rounding.
            singular = ~is_definite(self._folded(x))
            x = x * ~singular[(..., None) if self.flat else (..., None, None)]
        return super().forward(x)

    def _map(self, x: Tensor) -> Tensor:
        return _SPD.embed(x)

    def _outside(self, x: Tensor) -> Tensor:
        return ~is_definite(x)


class Cholesky(LogEuclidean):
    """Positive definite matrices (..., n, n) as their lower triangular factors (..., n(n+1)/2).

    Unlike `LogEuclidean`, it is insensitive to small eigenvalues, and depends on the order of the variables.
    """

    def _map(self, x: Tensor) -> Tensor:
        row, column = torch.tril_indices(x.shape[-1], x.shape[-1], device=x.device)
        return torch.linalg.cholesky_ex(symmetric_part(x.double()))[0][..., row, column].to(x.dtype)


class Subspaces(CheckedEmbedding):
    """Subspaces of R^n, each given by any basis (..., n, k), as their projectors (..., n(n+1)/2)."""

    requirement = "Its columns must be linearly independent."

    def __init__(self, n: int | None = None, k: int | None = None, *, flat: bool = False) -> None:
        super().__init__(checks.size(n, "n", 2), checks.size(k, "k"), flat=flat)

    def _map(self, x: Tensor) -> Tensor:
        basis, dependent = polar_with_ties(unit(x, -2).nan_to_num(0.0))
        return _SUBSPACES.embed(basis).masked_fill(dependent.unsqueeze(-1), torch.nan)

    def _dimension(self, *shape: Any) -> int:
        n, k = shape
        if k >= n:
            raise ValueError(f"Subspaces takes bases (..., n, k) with k < n; got {n} by {k}")
        return k * (n - k)

    def arguments(self) -> dict[str, Any]:
        return {"n": self.shape[0], "k": self.shape[1], "flat": self.flat}


class Shapes(CheckedEmbedding):
    """Landmarks (..., k, dim) up to position, size and rotation: Kendall's shapes. Mirror images differ.

    In the plane this is the Veronese–Whitney map (..., k²). In more dimensions it is the Gram matrix and
    k signed volumes (..., k(k+3)/2). `size` appends the log centroid size, times `size` if it is a number.
    """

    requirement = manifolds.KendallShapes.requirement

    def __init__(
        self, landmarks: int | None = None, dim: int = 2, *, size: bool | float = False, flat: bool = False
    ) -> None:
        self.size = size if isinstance(size, bool) else checks.positive_number(size, "size")
        super().__init__(checks.size(landmarks, "landmarks", 3), checks.size(dim, "dim", 2), flat=flat)

    def _map(self, x: Tensor) -> Tensor:
        preshape = manifolds.preshape(x)
        points = _SHAPES.embed(preshape)
        if not self.size:
            return points
        centroid_size = ((x - x[..., :1, :]) * preshape).sum((-2, -1))
        return torch.cat([points, float(self.size) * centroid_size.log().unsqueeze(-1)], -1)

    def _dimension(self, *shape: Any) -> int:
        k, dim = shape
        if k <= dim:
            raise ValueError(f"Shapes takes landmarks (..., k, dim) with k > dim; got {k} by {dim}")
        return (k - 1) * dim - dim * (dim - 1) // 2 - (not self.size)

    def arguments(self) -> dict[str, Any]:
        return {"landmarks": self.shape[0], "dim": self.shape[1], "size": self.size, "flat": self.flat}
