"""The command line's embedding, where none is given."""

import numpy as np
import torch
from torch.nn.functional import one_hot

from lightning_tasks.data import Rows
from lightning_tasks.tasks.task import STARTING_ROWS, KernelTask
from torchkreg.embeddings import Scale
from torchkreg.layers.smoother import ExtrinsicSmoother
from torchkreg.learning.parameters import standardise, uneven_columns

MOST_COLUMNS = 64


def common_units(task: KernelTask, rows: Rows) -> Scale | None:
    """A frozen `Scale` that gives all columns one deviation, if they are uneven and that predicts better.

    Without it, a column in large units would hide the others.
    """
    if not rows.has_named_inputs:
        return None
    rows, scale = rows[rows.sample(STARTING_ROWS, 0)], Scale(rows.x.shape[1])
    standardise(uneven_columns(scale, rows.x))
    if scale.is_untrained:
        return None
    y = rows.y
    if task.classifies:
        # Classes that share a column still tell the two apart, and thousands of columns would be slow.
        y = one_hot(torch.from_numpy(np.unique(y, return_inverse=True)[1]) % MOST_COLUMNS).float()
    output = None if task.layer.output is None else task.layer.output.manifold

    @torch.no_grad()
    def loss(embedding: Scale | None) -> float:
        model = ExtrinsicSmoother(embedding, output=output)
        model.validate = False  # The rows were checked, and a trial's warnings are not the user's concern.
        model.fit(rows.x, y, sample_weight=rows.weights, groups=rows.groups)
        return model.leave_one_out_loss().item()

    return scale.requires_grad_(False) if loss(scale) < loss(None) else None
