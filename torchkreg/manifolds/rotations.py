"""Rotations as matrices."""

from typing import Any

import torch
from torch import Tensor

from torchkreg.manifolds.linalg import (
    eigh,
    identity_like,
    matrix_function,
    pivoted_factor,
    polar,
    polar_with_ties,
    skew_part,
)
from torchkreg.manifolds.scalar import arc_ratio, negligible
from torchkreg.manifolds.space import Shape, Submanifold


def quaternion_to_matrix(quaternion: Tensor) -> Tensor:
    """Rotations (..., 3, 3) of non-zero quaternions (..., 4), scalar first. q and -q give the same matrix."""
    w, x, y, z = quaternion.unbind(-1)
    entries = (
        (w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)),
        (2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)),
        (2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z),
    )
    matrix = torch.stack([torch.stack(row, -1) for row in entries], -2)
    return matrix / quaternion.square().sum(-1)[..., None, None]


def matrix_to_quaternion(matrix: Tensor) -> Tensor:
    """Unit quaternions (..., 4), scalar first and largest entry positive, of rotations (..., 3, 3)."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = matrix.flatten(-2).unbind(-1)
    entries = (
        (1 + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        (zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx),
        (xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy),
        (yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz),
    )
    outer_product = torch.stack([torch.stack(row, -1) for row in entries], -2) / 4
    return pivoted_factor(outer_product, 1)[..., 0]


def _log_of_acute(rotation: Tensor) -> Tensor:
    """The logarithm of rotations by at most 90°, whose angles follow from their sines."""
    sines = skew_part(rotation)
    return sines @ matrix_function(arc_ratio, sines.mT @ sines)


class Rotations(Submanifold):
    """The group SO(n), as matrices (..., n, n). In two and three dimensions, distance is the angle turned."""

    name = "Rotations"
    ndim = 2
    metric_factor = 0.5
    requirement = "Matrices must be orthogonal with determinant 1."

    def __init__(self, n: int = 3) -> None:
        super().__init__()
        if n < 2:
            raise ValueError(f"n must be at least 2, got {n}")
        self.n = int(n)
        self.sizes = (self.n, self.n)

    def arguments(self) -> dict[str, Any]:
        return {"n": self.n}

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        return polar_with_ties(flat.unflatten(-1, point_shape), special=True)

    def projx(self, x: Tensor) -> Tensor:
        return polar(x, special=True)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ skew_part(x.mT @ u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ torch.matrix_exp(skew_part(x.mT @ u).contiguous())

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        # The polar factor of I + R turns half as far as R. The nudge picks a direction for a half turn.
        relative, nudge = x.mT @ y, negligible(x) * skew_part(x.new_ones(self.n, self.n).triu())
        rough = 2 * _log_of_acute(polar(identity_like(x) + relative + nudge, special=True))
        # Near a half turn that finds the right plane, but not the exact angle.
        return x @ (rough + _log_of_acute(torch.matrix_exp(-rough) @ relative))

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        chord = x - y
        if self.n <= 3:  # There is a single angle.
            half_sine = self.total(chord.square()) / 8
            return self.unsqueezed(4 * half_sine * arc_ratio(half_sine).square(), keepdim)
        half_sines = eigh(chord.mT @ chord)[0] / 4
        return self.unsqueezed(2 * (half_sines * arc_ratio(half_sines).square()).sum(-1), keepdim)

    def shape_fault(self, shape: Shape) -> str | None:
        wanted, quaternions = super().shape_fault(shape), self.n == 3 and shape[-1] == 4
        return f"{wanted}; for quaternions use torchkreg.manifolds.Quaternions()" if quaternions else wanted
