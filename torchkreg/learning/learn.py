"""The public function: chooses the objective, the rows and the optimiser."""

import math
from contextlib import nullcontext
from typing import TypeVar

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.data import has_repeats
from torchkreg.core.modules import Snapshot, evaluating, tensors_of, trainable
from torchkreg.core.statistics import mean_and_error
from torchkreg.layers.base import KernelLayer, require_layer
from torchkreg.layers.hyperparameters import Choice
from torchkreg.layers.ridge import KernelRidge
from torchkreg.layers.saving import all_or_nothing
from torchkreg.layers.smoother import ExtrinsicSmoother
from torchkreg.learning import optimisers
from torchkreg.learning.by_likelihood import maximise_likelihood
from torchkreg.learning.parameters import (
    Coordinates,
    is_resizable,
    last_low_rank,
    logarithmic,
    resize,
    standardise,
    uneven_columns,
    widened,
)
from torchkreg.learning.subsets import Rows
from torchkreg.learning.trainee import Trainee

Layer = TypeVar("Layer", bound=KernelLayer)

FEW_PARAMETERS = 24
ROWS_PER_PARAMETER = 20  # With this many, fitting the noise gains a few percent of the loss at most.
BAGGED_PARAMETERS = 8
SMOOTH_ROWS = 400
SCORED_ROWS = 2**13
HELD_OUT_ROWS = 2**11
FIRST_ROWS, LAST_ROWS = 6000, 2**16  # The most in a smoother's search, and in the one that refines it.
SMOOTHER_BATCH, RIDGE_BATCH = 2**10, 2**9  # A ridge's loss costs the cube of its rows.


def learn_embedding(
    model: Layer, *, steps: int = 1000, batch_size: int | None = None, learning_rate: float = 0.03
) -> Layer:
    """Train the embedding of a fitted `model`, in place. Returns the model.

    The bandwidth and the penalty are trained with it, unless they were given. Scales, tables and other
    embeddings with plenty of rows for each parameter take quasi-Newton steps: up a ridge's marginal
    likelihood, or down a smoother's leave-one-out loss. The rest take Adam steps on the leave-one-out loss of
    batches, until rows that are held out stop improving. If it fails, the model is left as it was.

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
    checks.count(steps, "steps")
    checks.size(batch_size, "batch_size", 2)
    checks.positive_number(learning_rate, "learning_rate")
    with torch.inference_mode(False), torch.enable_grad(), all_or_nothing(model):
        given = model.given()
        # A given bandwidth far off the points' own scale would leave no gradient to follow. So where a last
        # linear map can be rescaled to match it in the end, it is tuned for a while.
        aim = given.pop("bandwidth", None) if is_resizable(embedding) else None
        choice: Choice | None
        if isinstance(model, KernelRidge) and _suits_likelihood(embedding, len(model.distinct())):
            choice = _by_likelihood(model, embedding, given, steps)
        else:
            if not model.has_bandwidth:
                model.retune()
            whole = Trainee(model, model.distinct(), given, model.logs())
            start, before = None if aim is None else whole.tune(), Snapshot(tensors_of(embedding))
            if (choice := _learn(whole, embedding, steps, batch_size, learning_rate)) is None:
                before.restore()
                choice = start
        if choice is not None and aim is not None:
            resize(embedding, aim - choice.logs["bandwidth"])
            model.retune()
        elif choice is not None:
            model.adopt(choice)
    return model


def _checked(model: KernelLayer) -> nn.Module:
    require_layer(model)
    if not model.is_fitted:
        raise RuntimeError("learn_embedding trains on the stored support: call model.fit(x, y) first")
    require_layer(model, whole=True)
    if model.embedding is None or not trainable(model.embedding):
        raise ValueError(
            f"the model's embedding, {model.embedding!r}, has no parameter to train. Use one that has, "
            "such as nn.Sequential(LonLat(), Scale(3))"
        )
    return model.embedding


def _suits_likelihood(embedding: nn.Module, rows: int) -> bool:
    """Whether the parameters that have no natural prior are too few to fit the noise."""
    known = set(logarithmic(embedding))
    return _is_few(
        [parameter for parameter in trainable(embedding) if parameter not in known], rows, math.inf
    )


def _by_likelihood(model: KernelRidge, embedding: nn.Module, given: dict[str, float], steps: int) -> Choice:
    data, low_rank = model.distinct(), last_low_rank(embedding)
    rows = Rows(data)
    factors = uneven_columns(embedding, data.inputs[rows.draw(rows.all, FIRST_ROWS)])
    with nullcontext() if low_rank is None else widened(low_rank, factors):
        standardise(factors)
        choice = maximise_likelihood(model, embedding, given, factors, steps)
    if low_rank is not None:
        choice = maximise_likelihood(model, embedding, given, factors, steps)
    if len(model.kernels(given)) == 1 and not has_repeats(data.groups) and not any(model.rules.values()):
        return choice
    with torch.no_grad(), evaluating(embedding):  # The likelihood has not settled what is left to choose.
        return model.choose(model.embed_data(data, data.groups, True), given)


def _learn(
    whole: Trainee, embedding: nn.Module, steps: int, batch_size: int | None, rate: float
) -> Choice | None:
    """The hyperparameters that suit the trained embedding on the `whole` data, or None if it is no better."""
    model, data = whole.model, whole.data
    rows, low_rank = Rows(data), last_low_rank(embedding)
    smooths = isinstance(model, ExtrinsicSmoother)
    if few := smooths and _is_few(trainable(embedding), len(data), FEW_PARAMETERS):
        training, judged, most = rows.all, rows.draw(rows.all, SCORED_ROWS), FIRST_ROWS
    else:
        training, judged = rows.split(HELD_OUT_ROWS)
        most = batch_size or (SMOOTHER_BATCH if smooths else RIDGE_BATCH)
    trainee = Trainee(model, data[rows.draw(training, most)], whole.given, whole.logs)
    factors, sees_all = uneven_columns(embedding, trainee.data.inputs), len(trainee.data) == len(data)

    if few and sees_all and not (factors or low_rank or model.rules.get("bandwidth") or trainee.is_flat()):
        # This descends the model's own loss from where it stands, so it cannot lose.
        _search(trainee, embedding, factors, steps)
        return trainee.choice()

    def train() -> None:
        trainee.tune_for_descent()
        if few:
            _search(trainee, embedding, factors, steps)
        else:
            trainee.follow_training_mode()
            coordinates = Coordinates(embedding, trainee.logs, factors)
            optimisers.adam(
                coordinates, trainee, lambda: data[rows.draw(training, most)], data[judged], steps, rate
            )

    @torch.no_grad()
    def errors() -> Tensor:
        with evaluating(embedding):
            return whole.errors(judged)

    errors_before = errors()
    with nullcontext() if low_rank is None else widened(low_rank, factors):
        standardise(factors)
        train()
    if low_rank is not None:
        train()
    if few and not sees_all:
        trainee.data = data[rows.draw(training, LAST_ROWS)]
        train()
    choice = whole.tune()
    gain, error = mean_and_error(errors_before - errors())
    # The held-out rows chose where to stop, which flatters the result by about one standard error.
    return choice if gain > (0 if few else error) else None


def _search(trainee: Trainee, embedding: nn.Module, factors: dict[nn.Module, Tensor], steps: int) -> None:
    rows, coordinates = Rows(trainee.data), Coordinates(embedding, trainee.logs, factors)
    scored, width = rows.draw(rows.all, SCORED_ROWS), sum(coordinates.sizes)
    seen: list[Tensor] = []

    def loss() -> Tensor:
        found = trainee.errors(scored)
        seen.append(found.detach())
        return found.mean()

    with evaluating(embedding):
        optimisers.quasi_newton(coordinates, loss, len(scored), min(steps, 10 * width))
        if _is_rough(min(seen, key=torch.mean)) and width <= BAGGED_PARAMETERS:
            optimisers.bag(coordinates, lambda: trainee.errors(scored), seen[0].mean().item())


def _is_rough(errors: Tensor) -> bool:
    """Whether a few outlying rows make up the loss, which then dips wherever one changes its nearest point.

    In effect, a third of the rows make up a loss of Gaussian errors.
    """
    return bool(errors.sum().square() < min(SMOOTH_ROWS, len(errors) / 6) * errors.square().sum())


def _is_few(parameters: list[nn.Parameter], rows: int, most: float) -> bool:
    width = sum(parameter.numel() for parameter in parameters)
    flat = not any(isinstance(parameter, geoopt.ManifoldParameter) for parameter in parameters)
    return flat and width <= min(most, rows / ROWS_PER_PARAMETER)
