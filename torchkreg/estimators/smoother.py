"""The local mean and the local line, with extrinsic or Fréchet means."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.kernels import Kernel
from torchkreg.estimators.embedded import Embedded, Logs
from torchkreg.estimators.local_linear import LocalLinear
from torchkreg.manifolds import frechet_mean
from torchkreg.reduction import Support


@dataclass
class Smoother:
    """An `Estimator`. With `frechet`, means on the output manifold are found by iteration."""

    kernel: Kernel
    degree: int
    frechet: bool
    validate: bool
    trial: bool = False

    def predict(self, embedded: Embedded, logs: Logs, query: Tensor, query_groups: Tensor | None) -> Tensor:
        estimate = partial(self.estimate, embedded, logs["bandwidth"].exp())
        return embedded.support.ranks.together(estimate, query, query_groups)

    def left_out(self, embedded: Embedded, logs: Logs, rows: Tensor | slice = slice(None)) -> Tensor:
        support = embedded.support
        assert support.groups is not None
        return self.predict(embedded, logs, support.points[rows], support.groups[rows])

    def estimate(self, embedded: Embedded, bandwidth: Tensor, query: Tensor, groups: Tensor | None) -> Tensor:
        """`predict` for queries that all ranks share."""
        support, warn = embedded.support, self.validate and not self.trial
        bandwidth = checks.cast(checks.cast(bandwidth, query.device), torch.float64)
        arguments, lines = (query, bandwidth, self.kernel, groups, self.validate), self._lines(support)
        if not self.frechet:
            return embedded.targets_of((lines or support).mean(*arguments), warn)
        assert embedded.output is not None
        manifold, point, leading = embedded.output.manifold, embedded.shape or (1,), embedded.data.leading
        targets = embedded.data.targets.to(query.dtype)
        targets = targets.view(*targets.shape[:leading], *point)
        targets = targets.unsqueeze(leading - 1) if leading > 1 else targets

        def combine(part: Tensor, weights: Tensor) -> Tensor:
            weights = weights if lines is None else lines.weights(part, weights, bandwidth)
            return frechet_mean(manifold, targets, weights, warn=warn).flatten(-len(point))

        means = support.map_weights(combine, *arguments)
        return means.reshape(*means.shape[:-1], *embedded.shape)

    def equivalent_weights(self, embedded: Embedded, logs: Logs, query: Tensor) -> Tensor:
        """The float64 L (m, n) for which the estimate at points (m, D) combines L @ values."""
        bandwidth, lines = logs["bandwidth"].double().exp(), self._lines(embedded.support)

        def combine(part: Tensor, weights: Tensor) -> Tensor:
            return weights if lines is None else lines.weights(part, weights, bandwidth)

        return embedded.support.map_weights(combine, query, bandwidth, self.kernel, None, False)

    def _lines(self, support: Support) -> LocalLinear | None:
        if self.degree == 0:
            return None
        return support.derived("lines", lambda: LocalLinear(support)).accurate_to(rough=self.trial)
