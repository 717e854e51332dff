"""Tasks whose targets are numbers, arrays or points of a manifold."""

from typing import Any, ClassVar, Literal

from torch import Tensor
from torchmetrics import Metric

from lightning_tasks.arguments import EmbeddingLike, OutputLike, built
from lightning_tasks.data import Rows
from lightning_tasks.tasks.task import RIDGE_SUPPORT_SIZE, KernelTask
from torchkreg import manifolds
from torchkreg.layers.intake import on_manifold
from torchkreg.layers.ridge import KernelRidge
from torchkreg.layers.smoother import ExtrinsicSmoother
from torchkreg.metrics import GeodesicError, GeodesicR2


class RegressionTask(KernelTask):
    """Its loss is the squared error, geodesic if there is an `output`. It also logs `rmse` and `r2`."""

    def checked_targets(self, y: Tensor, name: str) -> Tensor:
        return on_manifold(y, 1, self.layer.output, name)

    def _loss_unit(self, rows: Rows) -> float:
        """About the targets' variance: in small units Adam's ε stalls training, and large ones upset SGD."""
        y = rows.y[self._starting_rows(rows)].to(self.device)
        return self.layer.errors(y, y.roll(len(y) // 2, 0)).mean().item() / 2 or 1.0

    def _metrics(self) -> dict[str, Metric]:
        # In flat space too, since R2Score cancels at large offsets and takes small targets for constant.
        space = manifolds.Euclidean() if self.layer.output is None else self.layer.output.manifold
        return {"rmse": GeodesicError(space), "r2": GeodesicR2(space)}

    def _scored(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self.layer.output is not None:
            return outputs, y
        return outputs.reshape(len(y), -1), y.reshape(len(y), -1)


class SmootherTask(RegressionTask):
    """Regression by an `ExtrinsicSmoother`, onto scalars (n,), arrays (n, ...) or a manifold."""

    def __init__(
        self,
        embedding: EmbeddingLike = None,
        *,
        bandwidth: float | None = None,
        kernel: str = "gaussian",
        degree: Literal[0, 1] = 0,
        output: OutputLike = None,
        mean: Literal["extrinsic", "frechet"] = "extrinsic",
        **training: Any,
    ) -> None:
        """
        Args:
            embedding: A module, the name or description of one, or a list of those to run in turn.
            bandwidth: A number stays fixed. None is trained.
            kernel: The kernel's name.
            degree: 0 for a local mean, 1 for a local linear fit.
            output: The manifold that the targets lie on, or its name or description.
            mean: Which mean to take on that manifold.
            training: The arguments of `KernelTask`.
        """
        arguments = {
            "embedding": embedding,
            "bandwidth": bandwidth,
            "kernel": kernel,
            "degree": degree,
            "output": output,
            "mean": mean,
        }
        super().__init__(ExtrinsicSmoother(**built(**arguments)), arguments, **training)


class RidgeTask(RegressionTask):
    """Regression by a `KernelRidge`, onto scalars (n,), arrays (n, ...) or a manifold."""

    SUPPORT_SIZE: ClassVar[int] = RIDGE_SUPPORT_SIZE

    def __init__(
        self,
        embedding: EmbeddingLike = None,
        *,
        bandwidth: float | None = None,
        beta: float | None = None,
        penalty: float | Literal["gcv", "hori"] | None = None,
        kernel: str | None = None,
        intercept: bool = True,
        output: OutputLike = None,
        solver: str | None = None,
        limits: dict | None = None,
        **training: Any,
    ) -> None:
        """
        Args:
            embedding: A module, the name or description of one, or a list of those to run in turn.
            bandwidth: A number stays fixed. None is trained.
            beta: Another way to fix the Gaussian's bandwidth, as exp(−β d²).
            penalty: A number stays fixed. None is trained. A rule chooses it once training ends.
            kernel: The kernel's name. None is the Gaussian, unless the bandwidth is chosen too.
            intercept: Whether to fit a constant, which is not penalised.
            output: The manifold that the targets lie on, or its name or description.
            solver: That for the whole support: "exact", "low_rank", "cg", "nystrom" or "averaged".
            limits: The solver's `tolerance`, `max_rank` and `max_iterations`.
            training: The arguments of `KernelTask`.
        """
        arguments = {
            **{"embedding": embedding, "bandwidth": bandwidth, "beta": beta, "penalty": penalty},
            **{"kernel": kernel, "intercept": intercept, "output": output, "solver": solver},
        }
        layer = KernelRidge(**built(**arguments), **limits or {})
        super().__init__(layer, {**arguments, "limits": limits}, **training)
