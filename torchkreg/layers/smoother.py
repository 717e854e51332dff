"""The extrinsic kernel smoother."""

import math
from typing import Any, ClassVar

import geoopt
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.kernels import KernelLike
from torchkreg.core.tracing import is_concrete
from torchkreg.estimators.embedded import Embedded
from torchkreg.estimators.smoother import Smoother
from torchkreg.layers.base import KernelLayer
from torchkreg.layers.hyperparameters import Choice
from torchkreg.manifolds import frechet_mean
from torchkreg.tuning.bandwidths import RateRule
from torchkreg.tuning.smoother import choose_bandwidth

OPTIONS = {"degree": (0, 1), "mean": ("extrinsic", "frechet")}


class ExtrinsicSmoother(KernelLayer):
    """f(z) = Σ K(‖e(z_i) − e(z)‖ / h) y_i / Σ K(‖e(z_i) − e(z)‖ / h), after Imaizumi and Yano.

    Args:
        embedding: The module e, from inputs (n, ...) to points (n, D). None leaves inputs as they are.
        bandwidth: h, or a `RateRule`. With None, `fit` minimises the leave-one-out error.
        kernel: "gaussian", "laplace", "matern32", "matern52", "epanechnikov", "tricube", or your own.
        degree: 0 for a local mean, 1 for a local linear fit.
        output: The geoopt manifold that the targets lie on.
        mean: "extrinsic" embeds the targets, averages and projects. "frechet" minimises the weighted
            squared geodesic distance.

    Attributes:
        curve: [bandwidth, leave-one-out loss] for each bandwidth that `fit` scored in full.

    Example:
        >>> model = ExtrinsicSmoother(bandwidth=0.5).fit([0, 1, 2], [1, 2, 6])
        >>> round(model.predict([1]).item(), 5)
        2.31952
    """

    SETTINGS: ClassVar[tuple[str, ...]] = (*KernelLayer.SETTINGS, "degree", "mean", "curve")

    def __init__(
        self,
        embedding: nn.Module | None = None,
        *,
        bandwidth: float | RateRule | None = None,
        kernel: KernelLike = "gaussian",
        degree: int = 0,
        output: geoopt.Manifold | None = None,
        mean: str = "extrinsic",
    ) -> None:
        super().__init__(embedding, kernel, output, bandwidth=bandwidth)
        self.degree, self.mean = degree, mean
        self.curve: list[list[float]] = []

    def _setting(self, name: str, value: Any) -> Any:
        return checks.one_of(value, name, OPTIONS[name]) if name in OPTIONS else super()._setting(name, value)

    @property
    def _iterates(self) -> bool:
        """Whether the mean is a Fréchet mean that projection would not give."""
        return self.mean == "frechet" and self.output is not None and not self.output.manifold.means_agree

    def estimator(self, validate: bool | None = None, trial: bool = False) -> Smoother:
        if self.ranks.size > 1:
            self.require_shardable()
        validate = self.validate and is_concrete() if validate is None else validate
        return Smoother(self.kernel, self.degree, self._iterates, validate, trial)

    def require_shardable(self) -> None:
        if self._iterates:
            raise ValueError(
                "mean='frechet' iterates over all rows on one device, so its support cannot be sharded: "
                "use mean='extrinsic'"
            )

    def _search(self, distinct: Embedded, given: dict[str, float]) -> Choice:
        smoother = self.estimator()
        if smoother.frechet and self.output is not None:  # A space without such means is refused at once.
            frechet_mean(self.output.manifold, distinct.data.targets[:2], warn=False)
        best = choose_bandwidth(smoother, distinct)
        return Choice({"bandwidth": best.x}, [[math.exp(h), loss] for h, loss in sorted(best.tried.items())])

    def adopt(self, choice: Choice) -> None:
        super().adopt(choice)
        self.curve = choice.curve

    def equivalent_weights(self, points: Tensor) -> Tensor:
        return self.estimator().equivalent_weights(self.embedded(), self.logs(), points)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, degree={self.degree}" + (
            f", mean={self.mean!r}" if self.output else ""
        )
