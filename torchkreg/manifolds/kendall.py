"""Shapes: landmarks up to position, size and rotation."""

from typing import Any

import torch
from torch import Tensor

from torchkreg.manifolds.linalg import (
    identity_like,
    leading_part,
    pack_symmetric,
    pivot,
    pivoted_factor,
    polar,
    skew_part,
    symmetric_part,
    unpack_symmetric,
)
from torchkreg.manifolds.scalar import negligible
from torchkreg.manifolds.space import Shape, Submanifold
from torchkreg.manifolds.sphere import arc_velocity, follow_arc, squared_arc


def preshape(landmarks: Tensor) -> Tensor:
    """Landmarks (..., k, dim), centred and scaled to norm 1. NaN where they all coincide."""
    landmarks = landmarks if landmarks.is_floating_point() else landmarks.double()
    # Measuring from the first landmark is exact for a small shape far from the origin.
    relative = landmarks - landmarks[..., :1, :]
    centred = relative - relative.mean(-2, keepdim=True)
    centred = centred / centred.detach().abs().amax((-2, -1), keepdim=True)
    return centred / torch.linalg.vector_norm(centred, dim=(-2, -1), keepdim=True)


def _quarter_turn(x: Tensor) -> Tensor:
    return torch.stack([-x[..., 1], x[..., 0]], -1)


def _turned(x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    """Planar `x` turned by the angle of the vector (cosine, sine), or not at all if that vanishes."""
    cosine = torch.where(cosine.abs() + sine.abs() <= negligible(x), 1, cosine)
    return (cosine * x + sine * _quarter_turn(x)) / torch.hypot(cosine, sine)


def _volumes(x: Tensor) -> Tensor:
    """Signed volumes (..., k) of each `dim` consecutive landmarks, which a mirror image negates."""
    corners = [x.roll(-shift, -2) for shift in range(x.shape[-1])]
    if len(corners) == 3:  # `det` has the gradient 0 at a singular matrix, as for landmarks in one plane.
        return (corners[0] * torch.linalg.cross(corners[1], corners[2])).sum(-1)
    return torch.linalg.det(torch.stack(corners, -2))


def _with_handedness(x: Tensor, volumes: Tensor) -> Tensor:
    mirrored = (_volumes(x.detach()) * volumes).sum(-1)[..., None, None] < 0
    return torch.cat([x[..., :-1], torch.where(mirrored, -x[..., -1:], x[..., -1:])], -1)


class KendallShapes(Submanifold):
    """Shapes of `landmarks` points in `dim` dimensions, each held as a preshape (..., landmarks, dim).

    Raw landmarks are accepted as targets. Distance is the Procrustes angle, in radians. Means come in a
    standard orientation; `align` turns them towards a reference. Sizes left None are read from the data.
    """

    name = "KendallShapes"
    ndim = 2
    requirement = "Its landmarks all coincide, so it has no shape."

    def __init__(self, landmarks: int | None = None, dim: int | None = None) -> None:
        super().__init__()
        self.sizes = (landmarks, dim)

    def arguments(self) -> dict[str, Any]:
        return dict(zip(("landmarks", "dim"), self.sizes, strict=True))

    def align(self, reference: Tensor, x: Tensor) -> Tensor:
        """Preshapes `x` rotated to lie nearest to `reference`, all (..., landmarks, dim)."""
        if x.shape[-1] > 2:
            return x @ polar(x.mT @ reference, special=True)
        return _turned(x, self.total(reference * x, True), self.total(reference * _quarter_turn(x), True))

    def embed(self, x: Tensor) -> Tensor:
        if x.shape[-1] > 2:
            return torch.cat([pack_symmetric(x @ x.mT), _volumes(x)], -1)
        # Veronese-Whitney: z z* has a symmetric real part and a skew imaginary part, so their sum holds both.
        return (x @ (x + _quarter_turn(x)).mT).flatten(-2)

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        count, dim = point_shape
        centring = torch.eye(count, dtype=flat.dtype, device=flat.device) - 1 / count
        if dim > 2:
            gram = unpack_symmetric(flat[..., :-count], count)
            empty = gram.diagonal(dim1=-2, dim2=-1).sum(-1) <= negligible(flat)
            gram, tied = leading_part(
                torch.where(empty[..., None, None], centring, gram), dim, projector=False
            )
            return _with_handedness(preshape(pivoted_factor(gram, dim)), flat[..., -count:]), tied | empty
        both = flat.unflatten(-1, (count, count))
        # Adding the centring matrix makes the leading eigenvector centred, even at a tie.
        real, imaginary = symmetric_part(both) + centring, skew_part(both)
        hermitian = torch.cat([torch.cat([real, -imaginary], -1), torch.cat([imaginary, real], -1)], -2)
        projector, tied = leading_part(hermitian, 2, projector=True)
        vector = pivoted_factor(projector, 1)[..., 0]
        return self.finish(preshape(vector.unflatten(-1, (2, count)).mT), flat.dtype), tied

    def finish(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.shape[-1] > 2:
            return _with_handedness(pivoted_factor(x @ x.mT, x.shape[-1]), _volumes(x.detach())).to(dtype)
        index = pivot(x.square().sum(-1))[..., None]
        outermost = x.gather(-2, index.expand(*x.shape[:-2], 1, 2))
        return _turned(x, outermost[..., :1], -outermost[..., 1:]).to(dtype)

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return preshape(x), (x == x[..., :1, :]).flatten(-2).all(-1)

    def fault(self, x: Tensor) -> str:
        return self.requirement

    def projx(self, x: Tensor) -> Tensor:
        return preshape(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        u = u - u.mean(-2, keepdim=True)
        u = u - self.total(x * u, True) * x
        # Remove the spin x A, where the skew A solves S A + A S = x'u - u'x for S = x'x.
        eye = identity_like(x)
        half = torch.einsum("...ik,jl->...ijkl", x.mT @ x + negligible(x) * eye, eye)
        operator = (half + half.transpose(-4, -3).transpose(-2, -1)).flatten(-2).flatten(-3, -2)
        torque = 2 * skew_part(x.mT @ u)
        spin = torch.linalg.inv(operator) @ torque.flatten(-2)[..., None]
        return u - x @ skew_part(spin.reshape(torque.shape))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return follow_arc(x.flatten(-2), u.flatten(-2)).unflatten(-1, x.shape[-2:])

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return arc_velocity(x.flatten(-2), self.align(x, y).flatten(-2)).unflatten(-1, x.shape[-2:])

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        x, y = preshape(x), preshape(y)
        return self.unsqueezed(squared_arc(x.flatten(-2), self.align(x, y).flatten(-2)), keepdim)

    def shape_fault(self, shape: Shape) -> str | None:
        return (
            super().shape_fault(shape)
            if 2 <= shape[-1] < shape[-2]
            else "(landmarks, dim) with landmarks > dim >= 2"
        )
