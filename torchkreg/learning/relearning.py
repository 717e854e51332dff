"""Predictions for a model's own rows, from embeddings that were learned without them."""

import copy

import torch
from torch import Tensor, nn

from torchkreg.core.modules import trainable
from torchkreg.core.progress import progress
from torchkreg.core.sampling import shuffled
from torchkreg.layers.base import KernelLayer
from torchkreg.learning.learn import learn_embedding
from torchkreg.learning.parameters import logarithmic

FOLDS = 5
ENOUGH = 2**10  # Rows, and groups, that tell a coverage of 90% to within a point.


def can_start_afresh(embedding: nn.Module | None) -> bool:
    """Whether every trainable parameter is known to have begun at 0."""
    return embedding is not None and set(trainable(embedding)) <= set(logarithmic(embedding))


def relearned(model: KernelLayer) -> tuple[Tensor, Tensor]:
    """Some of the distinct rows (k,), and their `outputs` by cross-validation of `learn_embedding`."""
    data, twin = model.distinct(), copy.deepcopy(model)
    groups = data.places() if data.groups is None else data.groups
    names, members = groups.unique(return_inverse=True)
    if len(names) < 3:
        raise ValueError(f"checking a learned embedding needs at least three groups; got {len(names)}")
    folds, rows, outputs = shuffled(len(names), members.device)[members] % FOLDS, [], []
    for fold in progress("learning the embedding without each fold", range(min(FOLDS, len(names)))):
        with torch.no_grad():
            for parameter in trainable(twin.embedding):
                parameter.zero_()
        twin.store(data[(folds != fold).nonzero()[:, 0]])
        rows.append((folds == fold).nonzero()[:, 0])
        outputs.append(learn_embedding(twin).outputs(data.inputs[rows[-1]]))
        if (fold + 1) * len(names) >= FOLDS * ENOUGH:
            break
    return torch.cat(rows), torch.cat(outputs)
