"""Compositions: positive parts of a whole."""

from typing import Any

import geoopt
import torch
from torch import Tensor

from torchkreg.manifolds.space import ROUNDING, Shape, Submanifold


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdim=True)


class Simplex(Submanifold):
    """`n` positive parts (..., n) that sum to `total`, with Aitchison's log-ratio geometry."""

    name = "Simplex"
    ndim = 1
    means_agree = True

    def __init__(self, n: int | None = None, *, total: float = 1.0) -> None:
        super().__init__()
        if not total > 0:
            raise ValueError(f"total must be positive, got {total}")
        self.sizes, self.whole = (n,), float(total)
        self.requirement = (
            f"Parts must sum to {self.whole:g} (percentages need Simplex(total=100)) and be positive: "
            "a zero has no log-ratio, so replace it by a small value such as half the detection limit."
        )

    def arguments(self) -> dict[str, Any]:
        return {"n": self.sizes[0], "total": self.whole}

    def embed(self, x: Tensor) -> Tensor:
        return _centred(x.log())

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        return self._from_log_ratios(flat), self.no_ties(flat)

    def _from_log_ratios(self, flat: Tensor) -> Tensor:
        return (self.whole * flat.softmax(-1)).clamp_min(torch.finfo(flat.dtype).tiny)

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.projx(x), ((x.sum(-1) - self.whole).abs() > ROUNDING * self.whole) | (x <= 0).any(-1)

    def fault(self, x: Tensor) -> str:
        distance = (x.sum() - self.whole).abs() + (-x).clamp_min(0).sum()
        where = (
            "on its edge" if distance <= ROUNDING * self.whole else f"at a distance of {distance:.3g} from it"
        )
        return f"It lies {where}. {self.requirement}"

    def projx(self, x: Tensor) -> Tensor:
        x = torch.where(x > 0, x, torch.finfo(x.dtype).eps * self.whole)
        return x * (self.whole / x.sum(-1, keepdim=True))

    def _velocity(self, x: Tensor, log_ratio_velocity: Tensor) -> Tensor:
        return self.proju(x, x * log_ratio_velocity)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u - x * (u.sum(-1, keepdim=True) / self.whole)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self.total(_centred(u / x) * _centred((u if v is None else v) / x), keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self._velocity(x, self._velocity(x, u))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._from_log_ratios(x.log() + u / x)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self._velocity(x, y.log() - x.log())

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._velocity(y, v / x)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.total(_centred(y.log() - x.log()).square(), keepdim)

    def random(self, *size: Any, dtype: Any = None, device: Any = None) -> geoopt.ManifoldTensor:
        log_ratios = torch.randn(geoopt.utils.size2shape(*size), dtype=dtype, device=device)
        return geoopt.ManifoldTensor(self._from_log_ratios(log_ratios), manifold=self)

    def contains(self, x: Tensor, atol: float, rtol: float) -> Any:
        return ((x > 0).all(-1) & ((x.sum(-1) - self.whole).abs() <= atol + rtol * self.whole)).all()
