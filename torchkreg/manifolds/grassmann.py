"""Linear subspaces."""

from typing import Any

import torch
from torch import Tensor

from torchkreg.manifolds.linalg import (
    eigh,
    leading_part,
    matrix_function,
    pack_symmetric,
    pivoted_factor,
    polar,
    unpack_symmetric,
)
from torchkreg.manifolds.scalar import arc_ratio, cosine_and_sinc
from torchkreg.manifolds.space import Shape, Submanifold


def _aligned_chord(x: Tensor, y: Tensor) -> Tensor:
    """From `x` to the nearest basis of `y`. Its singular values are 2 sin(θ/2) for the principal angles θ."""
    return y @ polar(y.mT @ x) - x


class Grassmann(Submanifold):
    """Subspaces of dimension `k` in R^n, each held as any orthonormal basis (..., n, k).

    Distance is the norm of the principal angles. Sizes left None are read from the data.
    """

    name = "Grassmann"
    ndim = 2
    requirement = "Columns must be orthonormal; torch.linalg.qr gives such a basis of the same subspace."

    def __init__(self, n: int | None = None, k: int | None = None) -> None:
        super().__init__()
        self.sizes = (n, k)

    def arguments(self) -> dict[str, Any]:
        return dict(zip(("n", "k"), self.sizes, strict=True))

    def embed(self, x: Tensor) -> Tensor:
        return pack_symmetric(x @ x.mT)

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        size, rank = point_shape
        projector, tied = leading_part(unpack_symmetric(flat, size), rank, projector=True)
        return pivoted_factor(projector, rank), tied

    def finish(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return pivoted_factor(x @ x.mT, x.shape[-1]).to(dtype)

    def projx(self, x: Tensor) -> Tensor:
        return polar(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u - x @ (x.mT @ u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        squared_angles = u.mT @ u
        cosine = matrix_function(lambda squared: cosine_and_sinc(squared)[0], squared_angles)
        sinc = matrix_function(lambda squared: cosine_and_sinc(squared)[1], squared_angles)
        return x @ cosine + u @ sinc

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        chord = _aligned_chord(x, y)
        ratio = matrix_function(lambda half: arc_ratio(half) / (1 - half).sqrt(), chord.mT @ chord / 4)
        return self.proju(x, chord) @ ratio

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        chord = _aligned_chord(x, y)
        squared_chords = eigh(chord.mT @ chord)[0]
        return self.unsqueezed((squared_chords * arc_ratio(squared_chords / 4).square()).sum(-1), keepdim)

    def shape_fault(self, shape: Shape) -> str | None:
        return super().shape_fault(shape) if shape[-1] < shape[-2] else "a basis (n, k) with k < n"
