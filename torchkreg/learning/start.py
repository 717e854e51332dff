"""A bandwidth from which gradient descent can make progress."""

import math

import torch

from torchkreg.embeddings.base import evaluating, is_repeatable
from torchkreg.layers.base import KernelLayer
from torchkreg.learning.parameters import standardise, tuned, uneven_columns
from torchkreg.tuning.bandwidths import spread


def warm_start(layer: KernelLayer) -> None:
    """Make a `layer` that holds a support ready to train: even out its columns' units, and tune it."""
    if layer.embedding is not None:
        standardise(uneven_columns(layer, layer.support_inputs))
    tune_for_descent(layer)
    follow_training_mode(layer)
    layer._fitting = False


@torch.no_grad()
def _spread(layer: KernelLayer) -> float:
    return spread(layer._stored_support().points)


def is_flat(layer: KernelLayer) -> bool:
    """Whether the bandwidth was tuned past the points' spread.

    The fit is then nearly a constant or a low polynomial, and no gradient points to finer structure.
    """
    with evaluating(layer.embedding):
        return "log_bandwidth" in tuned(layer) and layer.bandwidth.item() > _spread(layer)


def tune_for_descent(layer: KernelLayer) -> None:
    """Tune `layer`, but to no bandwidth that `is_flat`."""
    if is_flat(layer.retune()):
        with evaluating(layer.embedding):
            layer.bandwidth = _spread(layer) / 2
        layer.retune().tunes_bandwidth = True  # A penalty must suit the new bandwidth.
    layer._fitting = True  # What a step tries is not the user's concern, so it gives no warnings.


def follow_training_mode(layer: KernelLayer) -> None:
    """Batch statistics can give points quite another size than the one that the bandwidth was tuned to."""
    if "log_bandwidth" in tuned(layer) and not is_repeatable(layer.embedding):
        with evaluating(layer.embedding):
            evaluated = _spread(layer)
        layer._use_log_bandwidth(layer.log_bandwidth.item() + math.log(_spread(layer) / evaluated))
