"""What is trained, in units that suit one step length, and where it starts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import geoopt
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchkreg.core.modules import evaluating, trainable
from torchkreg.core.sampling import seeded
from torchkreg.embeddings import LowRank, Scale, Table
from torchkreg.embeddings.base import points_of
from torchkreg.embeddings.warp import Warp
from torchkreg.tuning.descent import Objective, descend

UNEVEN = 3  # Columns whose deviations differ by more than this factor are taken to have different units.
BANDWIDTH_UNIT = 0.3  # It rescales every column at once, so the loss curves most along it.
REACH = 12.0  # A scale may change by e^12 either way, which is as good as dropping a column.
WIDEST = 64
LEAST_UNIT = 0.03  # For a tensor that starts at zero, such as a bias.


class BrokenGradient(ValueError, ArithmeticError):
    pass


@contextmanager
def _inputs_of(modules: list[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    seen: dict[nn.Module, Tensor] = {}
    hooks = [m.register_forward_pre_hook(lambda m, args: seen.update({m: args[0]})) for m in modules]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def uneven_columns(embedding: nn.Module, inputs: Tensor) -> dict[nn.Module, Tensor]:
    """The inverse deviations (features,) of what each `Scale` and `LowRank` receives, if they are uneven."""
    linear = [m for m in embedding.modules() if isinstance(m, Scale | LowRank) and trainable(m)]
    with _inputs_of(list(linear)) as seen, evaluating(embedding):
        if linear:
            points_of(embedding, inputs, 1, "x", validate=False)
    factors = {}
    for module, columns in seen.items():
        columns = columns.flatten(0, -2).double()
        deviations = columns.std(0)
        varies = deviations > 1e-12 * columns.abs().amax(0)
        if varies.any() and deviations.max() > UNEVEN * deviations[varies].min():
            factors[module] = torch.where(varies, deviations[varies].median() / deviations, 1)
    return factors


@torch.no_grad()
def standardise(factors: dict[nn.Module, Tensor]) -> None:
    """Give the columns of each untrained module equal deviations.

    A column's gradient is proportional to the square of its scale, so one in small units would be missed.
    """
    untrained = [module for module in factors if isinstance(module, Scale | LowRank) and module.is_untrained]
    for module in untrained:
        if isinstance(module, Scale):
            module.log_scale.copy_(factors[module].log())
        else:
            module.weight.mul_(factors[module])


def _last(embedding: nn.Module) -> nn.Module:
    return _last(embedding[-1]) if isinstance(embedding, nn.Sequential) else embedding


def is_resizable(embedding: nn.Module) -> bool:
    """Whether it ends in a linear map that `resize` may change."""
    last = _last(embedding)
    plain = [p for p in trainable(last) if not isinstance(p, geoopt.ManifoldParameter)]
    return type(last) in (Scale, LowRank, nn.Linear) and len(plain) == len(list(last.parameters()))


@torch.no_grad()
def resize(embedding: nn.Module, log_factor: float) -> None:
    for parameter in (last := _last(embedding)).parameters():
        parameter.copy_(
            parameter + log_factor if isinstance(last, Scale) else parameter * math.exp(log_factor)
        )


def last_low_rank(embedding: nn.Module) -> LowRank | None:
    """The untrained `LowRank` that ends `embedding`, if there is one and it could be wider."""
    embedding = _last(embedding)
    if not (isinstance(embedding, LowRank) and trainable(embedding) and embedding.is_untrained):
        return None
    return embedding if len(embedding.weight) < min(embedding.weight.shape[1], WIDEST) else None


@contextmanager
def widened(module: LowRank, factors: dict[nn.Module, Tensor]) -> Iterator[None]:
    """Train `module` at a higher rank, then keep its strongest directions.

    A few random directions hardly see the ones that matter, and settle on whichever they find first.
    """
    narrow = module.weight
    rank, features = narrow.shape
    random = torch.randn(features, min(features, WIDEST), generator=seeded(), device="cpu")
    module.weight = nn.Parameter(torch.linalg.qr(random)[0].mT.to(narrow).contiguous())
    try:
        yield
        factor = factors.get(module, 1.0)
        _, strengths, directions = torch.linalg.svd(module.weight.detach().double() / factor, False)
        with torch.no_grad():
            narrow.copy_(strengths[:rank, None] * directions[:rank] * factor)
    finally:
        module.weight = narrow


def logarithmic(embedding: nn.Module) -> list[Tensor]:
    """The parameters of each `Scale` and `Table`, for which 1 is a natural step whatever their values."""
    modules = [module for module in embedding.modules() if isinstance(module, Scale | Table | Warp)]
    return [parameter for module in modules for parameter in module.parameters(recurse=False)]


class Coordinates:
    """An embedding's parameters and some `logs` as one vector. A step of 1 changes any by its own size."""

    def __init__(
        self, embedding: nn.Module, logs: dict[str, Tensor], factors: dict[nn.Module, Tensor]
    ) -> None:
        own = [log for log in logs.values() if log.requires_grad]
        self.parameters = [*trainable(embedding), *own]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        fixed: dict[Tensor, float] = dict.fromkeys(logarithmic(embedding), 1.0)
        fixed |= {p: BANDWIDTH_UNIT if p is logs["bandwidth"] else 1.0 for p in own}
        columns: dict[Tensor, Tensor] = {
            m.weight: factor for m, factor in factors.items() if isinstance(m, LowRank)
        }
        self.units = [fixed.get(p) or _unit(p.detach(), columns.get(p)) for p in self.parameters]

    def gradient(self, loss: Tensor) -> Tensor:
        """`.grad` is left alone."""
        slopes = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        pairs = zip(slopes, self.units, strict=True)
        gradient = torch.cat([(slope.to_dense() * unit).float().flatten() for slope, unit in pairs])
        if not gradient.isfinite().all():
            raise BrokenGradient("the embedding gave the loss a NaN or infinite gradient")
        return gradient

    def descend(
        self,
        objective: Objective,
        start: NDArray,
        bounds: list[tuple[float, float]],
        steps: int,
        **ends: float,
    ) -> NDArray:
        """Move from `start`, where they stand, to the best point that `descent.descend` sees. Returns it.

        The `objective` is called with the parameters at its point.
        """
        here = start

        def moved(point: NDArray) -> tuple[float, NDArray]:
            nonlocal here
            self.move(torch.from_numpy(point - here))
            here = point.copy()
            return objective(point)

        best, _ = descend(moved, start, bounds, steps, **ends)
        self.move(torch.from_numpy(best - here))
        return best

    @torch.no_grad()
    def move(self, step: Tensor) -> None:
        parts = step.to(self.parameters[0].device).split(self.sizes)
        for parameter, unit, part in zip(self.parameters, self.units, parts, strict=True):
            change = (part.to(parameter.device).view(parameter.shape) * unit).to(parameter.dtype)
            if isinstance(parameter, geoopt.ManifoldParameter):
                parameter.copy_(parameter.manifold.projx(parameter + change))
            else:
                parameter.add_(change)


def _unit(weights: Tensor, factors: Tensor | None) -> Tensor | float:
    if factors is not None:
        return _unit(weights / factors, None) * factors
    return weights.double().square().mean().sqrt().item() or LEAST_UNIT
