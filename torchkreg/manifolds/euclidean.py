"""Flat space."""

from typing import Any

import geoopt

from torchkreg.manifolds.space import Space


class Euclidean(Space, geoopt.Euclidean):
    """Arrays with `ndim` dimensions. Unlike geoopt's default, a point is at least a whole vector."""

    means_agree = True

    def __init__(self, ndim: int = 1) -> None:
        super().__init__(ndim=max(ndim, 1))

    def arguments(self) -> dict[str, Any]:
        return {"ndim": self.ndim}
