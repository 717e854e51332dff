"""The public function: chooses the rows and the optimiser, and keeps the result only if it is better."""

import math
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import geoopt
import torch
from torch import Tensor, nn

from torchkreg import checks
from torchkreg.bandwidths import spread
from torchkreg.embeddings.base import evaluating, is_repeatable
from torchkreg.embeddings.checked import count, size
from torchkreg.layer import KernelLayer
from torchkreg.learning import optimisers
from torchkreg.learning.parameters import (
    Coordinates,
    Snapshot,
    last_low_rank,
    standardise,
    trainable,
    tuned,
    uneven_columns,
    widened,
)
from torchkreg.learning.subsets import Rows, Trainee
from torchkreg.scores import leave_one_out_errors, mean_and_error, weighted
from torchkreg.smoother import ExtrinsicSmoother

Layer = TypeVar("Layer", bound=KernelLayer)

FEW_PARAMETERS = 24
ROWS_PER_PARAMETER = 20  # With this many, fitting the noise gains a few percent of the loss at most.
BAGGED_PARAMETERS = 8
SMOOTH_ROWS = 400  # A loss is rough if fewer rows than these, in effect, make it up.
SCORED_ROWS = 2**13
HELD_OUT_ROWS = 2**11
# A ridge's loss costs the cube of its rows, and a smoother's at most the square.
SMOOTHER_ROWS, RIDGE_ROWS = 2**16, 2**11
SMOOTHER_BATCH, RIDGE_BATCH = 2**10, 2**9


class _NoGain(Exception):
    pass


def learn_embedding(
    model: Layer, *, steps: int = 1000, batch_size: int | None = None, learning_rate: float = 0.03
) -> Layer:
    """Train the embedding of a fitted `model` on the leave-one-out loss, in place. Returns the model.

    The bandwidth and the penalty are trained with it, unless they were given. A few parameters, with
    plenty of rows for each, take quasi-Newton steps until the gradient is lost in sampling noise. More take
    Adam steps on batches, until rows that are held out stop improving. If it fails or finds nothing
    better, the model is left as it was.

    Args:
        model: A fitted `ExtrinsicSmoother`, `KernelRidge` or `KernelRidgeDiscriminant`.
        steps: The most gradient steps.
        batch_size: The rows in each of Adam's batches: by default 1024 for a smoother and 512 for a ridge.
        learning_rate: Adam's first step, as a share of each tensor's root mean square.

    Example:
        >>> from torchkreg import datasets, embeddings
        >>> x, y, _ = datasets.hidden_sphere(500, noise_columns=2)
        >>> model = learn_embedding(ExtrinsicSmoother(embeddings.Scale(5)).fit(x, y))
        >>> bool(model.embedding.scale[:3].min() > model.embedding.scale[3:].max())
        True
    """
    embedding = _checked(model)
    count(steps, "steps")
    size(batch_size, "batch_size", 2)
    checks.positive_number(learning_rate, "learning_rate")
    with torch.inference_mode(False), torch.enable_grad():
        before = Snapshot(embedding)
        try:
            with model._all_or_nothing():
                _learn(model, embedding, steps, batch_size, learning_rate)
        except BaseException as failure:
            before.restore()
            if not isinstance(failure, _NoGain):
                raise
    return model


def _checked(model: KernelLayer) -> nn.Module:
    if not isinstance(model, KernelLayer):
        raise TypeError(f"model must be a smoother, a ridge or a discriminant; got a {type(model).__name__}")
    if not model.is_fitted:
        raise RuntimeError("learn_embedding trains on the stored support: call model.fit(x, y) first")
    if model.embedding is None or not trainable(model.embedding):
        raise ValueError(
            f"the model's embedding, {model.embedding!r}, has no parameter to train. Use one that has, "
            "such as nn.Sequential(LonLat(), Scale(3))"
        )
    return model.embedding


def _learn(model: KernelLayer, embedding: nn.Module, steps: int, batch_size: int | None, rate: float) -> None:
    rows, is_smoother = Rows(model), isinstance(model, ExtrinsicSmoother)
    if few := _is_few(trainable(embedding), len(rows.all)):
        training, judged = rows.all, rows.draw(rows.all, SCORED_ROWS)
        draw = partial(rows.draw, training, SMOOTHER_ROWS if is_smoother else RIDGE_ROWS)
    else:
        training, judged = rows.split(HELD_OUT_ROWS)
        draw = partial(rows.draw, training, batch_size or (SMOOTHER_BATCH if is_smoother else RIDGE_BATCH))
    trainee = Trainee(model, first := draw())
    layer, low_rank = trainee.layer, last_low_rank(embedding)
    factors = uneven_columns(layer, model.support_inputs[rows.draw(first, SCORED_ROWS)])

    if few and len(first) == len(rows.all) <= SCORED_ROWS and not (factors or low_rank or _is_flat(layer)):
        # This descends the model's own loss from where it stands, so it cannot lose.
        _search(layer, factors, steps)
        if isinstance(model, ExtrinsicSmoother):
            model._use_log_bandwidth(layer.log_bandwidth.item())
            model.curve = []
        else:
            model.retune()
        return

    def train() -> None:
        _start(layer)
        if few:
            _search(layer, factors, steps)
        else:
            _follow_training_mode(layer)
            optimisers.adam(Coordinates(layer, factors), trainee, draw, judged, steps, rate)

    errors_before = _errors(model, judged)
    with nullcontext() if low_rank is None else widened(low_rank, factors):
        standardise(factors)
        train()
    if low_rank is not None:
        train()
    model.retune()
    gain, error = mean_and_error(weighted(model, errors_before - _errors(model, judged), judged))
    # The held-out rows chose where to stop, which flatters the result by about one standard error.
    if not gain > (0 if few else error):
        raise _NoGain


def _search(layer: KernelLayer, factors: dict[nn.Module, Tensor], steps: int) -> None:
    rows, coordinates = Rows(layer), Coordinates(layer, factors)
    scored, width = rows.draw(rows.all, SCORED_ROWS), sum(coordinates.sizes)
    seen: list[Tensor] = []

    def errors() -> Tensor:
        return weighted(layer, leave_one_out_errors(layer, scored), scored)

    def loss() -> Tensor:
        found = errors()
        seen.append(found.detach())
        return found.mean()

    with evaluating(layer.embedding):
        optimisers.quasi_newton(coordinates, loss, len(scored), min(steps, 10 * width))
        # A smoother's loss dips wherever an isolated row changes its nearest point. Many rows even that out.
        best = min(seen, key=torch.mean)
        rough = isinstance(layer, ExtrinsicSmoother) and best.sum() ** 2 < SMOOTH_ROWS * best.square().sum()
        if rough and width <= BAGGED_PARAMETERS:
            optimisers.bag(coordinates, errors, seen[0].mean().item())


def _is_few(parameters: list[nn.Parameter], rows: int) -> bool:
    width = sum(parameter.numel() for parameter in parameters)
    flat = not any(isinstance(parameter, geoopt.ManifoldParameter) for parameter in parameters)
    return flat and width <= min(FEW_PARAMETERS, rows / ROWS_PER_PARAMETER)


@torch.no_grad()
def _errors(model: KernelLayer, rows: Tensor) -> Tensor:
    with evaluating(model.embedding):
        return leave_one_out_errors(model, rows)


@torch.no_grad()
def _spread(layer: KernelLayer) -> float:
    return spread(layer._stored_support().points)


def _is_flat(layer: KernelLayer) -> bool:
    """Whether a smoother was tuned to nearly a constant, where no gradient points anywhere."""
    if not isinstance(layer, ExtrinsicSmoother) or "log_bandwidth" not in tuned(layer):
        return False
    with evaluating(layer.embedding):
        return layer.bandwidth.item() > _spread(layer)


def _start(layer: KernelLayer) -> None:
    layer.retune()
    layer._fitting = True  # What a step tries is not the user's concern, so it gives no warnings.
    if _is_flat(layer):
        with evaluating(layer.embedding):
            layer._use_log_bandwidth(math.log(_spread(layer) / 2))


def _follow_training_mode(layer: KernelLayer) -> None:
    """Batch statistics can give points quite another size than the one that the bandwidth was tuned to."""
    if "log_bandwidth" in tuned(layer) and not is_repeatable(layer.embedding):
        with evaluating(layer.embedding):
            evaluated = _spread(layer)
        layer._use_log_bandwidth(layer.log_bandwidth.item() + math.log(_spread(layer) / evaluated))
