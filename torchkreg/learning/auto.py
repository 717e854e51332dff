"""A fit with nothing set by hand."""

from collections.abc import Mapping
from typing import Any

import geoopt
import torch
from torch import nn

from torchkreg.core import checks
from torchkreg.core.labels import Labels, as_labels, require_classes
from torchkreg.core.modules import trainable
from torchkreg.embeddings import Table, cells
from torchkreg.layers.discriminant import KernelRidgeDiscriminant
from torchkreg.layers.ridge import KernelRidge
from torchkreg.layers.saving import all_or_nothing
from torchkreg.learning.learn import learn_embedding
from torchkreg.solvers.sizes import sizes_for

TOLERANCE = 3e-3  # For iterative solvers. More digits double the time, and leave the test error as it is.
TWO_HEADS = "matern52+laplace"  # A smooth trend and rough detail, each along the columns that it needs.


@torch.inference_mode(False)
def auto_fit(
    x: Any,
    y: Any,
    *,
    embedding: nn.Module | Mapping[Any, nn.Module] | None = None,
    output: geoopt.Manifold | None = None,
    classify: bool | None = None,
    sample_weight: Any = None,
    groups: Any = None,
) -> KernelRidge:
    """A fitted `KernelRidge`, or for labels a `KernelRidgeDiscriminant`, whose embedding is learned too.

    Args:
        x: A data frame, a dict of columns or an array (n, columns), with any text, dates and missing cells.
        y: Targets (n,) or (n, ...), or labels (n,).
        embedding: By default a `Table()`. A dict gives its `manifolds`. A module is trained in place.
        output: The geoopt manifold that the targets lie on.
        classify: Whether `y` holds labels. By default text, booleans and categoricals do, and numbers do not.
        sample_weight: (n,), as for `fit`.
        groups: (n,), as for `fit`.

    Example:
        >>> x = {"size": [1, 2, None, 4, 5, 6, 7, 8], "colour": ["red", "blue"] * 4}
        >>> model = auto_fit(x, [1.2, 6.9, 3.1, 9.3, 4.8, 10.7, 7.1, 13.2])
        >>> round(model.predict({"size": 5, "colour": "blue"}).item())
        10
    """
    if embedding is None or isinstance(embedding, Mapping):
        embedding = Table(embedding)
    if checks.one_of(classify, "classify", (None, True, False)) is None:
        classify = holds_labels(y)
    if classify and output is not None:
        raise ValueError("y is taken for labels, which lie on no output manifold: pass classify=False")
    if classify:
        labels = as_labels(y, weights=sample_weight)
        require_classes(len(Labels.of(labels)), len(labels), "If they are measurements, pass them as numbers")
    kernel = TWO_HEADS if isinstance(embedding, Table) else None
    layer = (
        KernelRidgeDiscriminant(embedding, kernel=kernel)
        if classify
        else KernelRidge(embedding, kernel=kernel, output=output)
    )
    if not trainable(embedding):
        return layer.fit(x, y, sample_weight=sample_weight, groups=groups)
    with all_or_nothing(layer):
        if isinstance(x, torch.Tensor):
            layer.to(x.device)
        with torch.no_grad():  # A fit to the untrained embedding would be thrown away.
            layer.take_in(x, y, sample_weight, groups)
        if len(layer.stored) > sizes_for(layer.device).exact:
            layer.tolerance = TOLERANCE
        return learn_embedding(layer)


def holds_labels(y: Any) -> bool:
    """Whether targets are categorical, or mostly text or booleans. One stray word leaves numbers numbers."""
    if cells.is_numeric(y):
        return y.dtype == torch.bool
    columns = map(cells.Cells, cells.split(y, "y", None, None)[0])
    return any(
        c.is_categorical or c.are(cells.NUMBER).sum() < (~c.are(cells.MISSING)).sum() / 2 for c in columns
    )
