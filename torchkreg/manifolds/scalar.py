"""Elementwise functions whose value and gradient are right at their removable singularities."""

import torch
from torch import Tensor

_SERIES_BELOW = 1e-3


def safe_sqrt(value: Tensor) -> Tensor:
    """Square root that is 0, with gradient 0, wherever `value` is not positive."""
    vanishes = value <= 0
    return torch.where(vanishes, 0, torch.where(vanishes, 1, value).sqrt())


def arc_ratio(squared_sine: Tensor, squared_cosine: Tensor | None = None) -> Tensor:
    """θ / sin θ from sin² θ, continued to θ / sinh θ for a negative argument, -sinh² θ.

    Pass `squared_cosine` where it is known more accurately than 1 - sin² θ.
    """
    z = squared_sine
    small = z.abs() < _SERIES_BELOW
    sine = torch.where(small, 1, z.abs()).sqrt()
    cosine = safe_sqrt(1 - z if squared_cosine is None else squared_cosine)
    angle = torch.where(z > 0, torch.atan2(sine, cosine), torch.asinh(sine))
    z = torch.where(small, z, 0)
    series = 1 + z * (1 / 6 + z * (3 / 40 + z * (5 / 112 + z * (35 / 1152))))
    return torch.where(small, series, angle / sine)


def cosine_and_sinc(squared_angle: Tensor) -> tuple[Tensor, Tensor]:
    """cos θ and sin θ / θ from θ², continued to cosh θ and sinh θ / θ for a negative argument, -θ²."""
    small = squared_angle.abs() < _SERIES_BELOW
    circular = squared_angle > 0
    angle = torch.where(small, 1, squared_angle.abs()).sqrt()
    rapidity = torch.where(circular, 0, angle)
    z = torch.where(small, squared_angle, 0)
    cosine = torch.where(circular, angle.cos(), rapidity.cosh())
    sinc = torch.where(circular, angle.sin(), rapidity.sinh()) / angle
    return (
        torch.where(small, 1 - z / 2 * (1 - z / 12 * (1 - z / 30 * (1 - z / 56))), cosine),
        torch.where(small, 1 - z / 6 * (1 - z / 20 * (1 - z / 42 * (1 - z / 72))), sinc),
    )


def negligible(like: Tensor) -> float:
    """The relative size below which a sum of numbers of `like`'s dtype is rounding noise."""
    return 16 * torch.finfo(like.dtype).eps
