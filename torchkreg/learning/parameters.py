"""What is trained, in units that suit one step length, and where it starts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.embeddings import LowRank, Scale
from torchkreg.embeddings.base import evaluating
from torchkreg.layers.base import KernelLayer

UNEVEN = 3  # Columns whose deviations differ by more than this factor are taken to have different units.
BANDWIDTH_UNIT = 0.3  # It rescales every column at once, so the loss curves most along it.
WIDEST = 64
LEAST_UNIT = 0.03  # For a tensor that starts at zero, such as a bias.


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if p.requires_grad and p.is_floating_point()]


def tuned(layer: KernelLayer) -> list[str]:
    """The names of the layer's own parameters that the user left to be chosen."""
    free = {
        "log_bandwidth": layer.tunes_bandwidth and layer.bandwidth_rule is None,
        "log_penalty": getattr(layer, "tunes_penalty", False),
    }
    return [name for name, is_free in free.items() if is_free]


class Snapshot:
    """The values of a module's parameters and buffers."""

    def __init__(self, module: nn.Module, *others: Tensor) -> None:
        self.saved = [(t, t.detach().clone()) for t in chain(module.parameters(), module.buffers(), others)]

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, value in self.saved:
            tensor.copy_(value)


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
def uneven_columns(layer: KernelLayer, inputs: Tensor) -> dict[nn.Module, Tensor]:
    """The inverse deviations (features,) of what each `Scale` and `LowRank` receives, if they are uneven."""
    assert layer.embedding is not None
    linear = [m for m in layer.embedding.modules() if isinstance(m, Scale | LowRank) and trainable(m)]
    with _inputs_of(list(linear)) as seen, evaluating(layer.embedding):
        if linear:
            layer._embed(inputs, 1, "x")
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
    """Give the columns of each untrained module an equal say.

    A column's gradient goes with the square of its say, so one in small units would never be found.
    """
    untrained = [module for module in factors if isinstance(module, Scale | LowRank) and module.is_untrained]
    for module in untrained:
        if isinstance(module, Scale):
            module.log_scale.copy_(factors[module].log())
        else:
            module.weight.mul_(factors[module])


def _last(embedding: nn.Module) -> nn.Module:
    return _last(embedding[-1]) if isinstance(embedding, nn.Sequential) else embedding


@contextmanager
def free_bandwidth(model: KernelLayer) -> Iterator[None]:
    """Let a given bandwidth be tuned for a while, if a last linear map can then be rescaled to match it.

    One that is far off the points' own scale would leave no gradient to follow.
    """
    assert model.embedding is not None
    last = _last(model.embedding)
    plain = [p for p in trainable(last) if not isinstance(p, geoopt.ManifoldParameter)]
    linear = type(last) in (Scale, LowRank, nn.Linear) and len(plain) == len(list(last.parameters()))
    if model.tunes_bandwidth or model.bandwidth_rule or not linear:
        yield
        return
    given, model.tunes_bandwidth = model.log_bandwidth.item(), True
    model.retune()
    yield
    with torch.no_grad():
        shift = given - model.log_bandwidth.item()
        for parameter in plain:
            parameter.copy_(parameter + shift if isinstance(last, Scale) else parameter * math.exp(shift))
    model._use_log_bandwidth(given)
    model.tunes_bandwidth = False
    model.retune()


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
    random = torch.randn(
        features, min(features, WIDEST), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    module.weight = nn.Parameter(torch.linalg.qr(random)[0].mT.to(narrow).contiguous())
    try:
        yield
        factor = factors.get(module, 1.0)
        _, strengths, directions = torch.linalg.svd(module.weight.detach().double() / factor, False)
        with torch.no_grad():
            narrow.copy_(strengths[:rank, None] * directions[:rank] * factor)
    finally:
        module.weight = narrow


class Coordinates:
    """The trained parameters of a `layer` as one vector. A step of 1 changes any of them by its own size."""

    def __init__(self, layer: KernelLayer, factors: dict[nn.Module, Tensor]) -> None:
        assert layer.embedding is not None
        own = [getattr(layer, name).requires_grad_() for name in tuned(layer)]
        self.parameters = trainable(layer.embedding) + own
        self.sizes = [parameter.numel() for parameter in self.parameters]
        fixed = {m.log_scale: 1.0 for m in layer.embedding.modules() if isinstance(m, Scale)}
        fixed |= {p: BANDWIDTH_UNIT if p is layer.log_bandwidth else 1.0 for p in own}
        columns = {m.weight: factor for m, factor in factors.items() if isinstance(m, LowRank)}
        self.units = [fixed.get(p) or _unit(p.detach(), columns.get(p)) for p in self.parameters]

    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient of log `loss`, which the targets' units do not affect. `.grad` is left alone."""
        slopes = torch.autograd.grad(loss.log(), self.parameters, materialize_grads=True)
        pairs = zip(slopes, self.units, strict=True)
        return torch.cat([(slope.to_dense() * unit).float().flatten() for slope, unit in pairs])

    @torch.no_grad()
    def move(self, step: Tensor) -> None:
        for parameter, unit, part in zip(self.parameters, self.units, step.split(self.sizes), strict=True):
            change = (part.to(parameter.device).view(parameter.shape) * unit).to(parameter.dtype)
            if isinstance(parameter, geoopt.ManifoldParameter):
                parameter.copy_(parameter.manifold.projx(parameter + change))
            else:
                parameter.add_(change)


def _unit(weights: Tensor, factors: Tensor | None) -> Tensor | float:
    if factors is not None:
        return _unit(weights / factors, None) * factors
    return weights.double().square().mean().sqrt().item() or LEAST_UNIT
