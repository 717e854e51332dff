"""Curves whose points are shapes or positive definite matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection

from torchkreg.manifolds import KendallShapes, OutputSpace, SymmetricPositiveDefinite, preshape
from torchkreg.plot.common import MAIN, array, axes
from torchkreg.reduction.neighbours import Neighbours


def shapes(
    landmarks: Any,
    along: Any = None,
    *,
    outline: Sequence[int] | None = None,
    reference: Any = None,
    label: str | None = "",
    ax: Axes | None = None,
) -> Axes:
    """Superimpose planar shapes (m, k, 2), each centred, scaled and turned to lie nearest to one of them.

    Args:
        along: A number (m,) for each shape, such as its age, which sets its colour. By default its index.
        outline: The landmarks to join, in order. By default all of them, and back to the first.
        reference: Landmarks (k, 2) that set the orientation. By default the first shape.
        label: That of the colour bar. None leaves the bar out.
    """
    landmarks = array(landmarks, "landmarks")
    if landmarks.ndim != 3 or landmarks.shape[2] != 2:
        raise ValueError(f"landmarks must have shape (m, k, 2); got {landmarks.shape}")
    along = _numbers(along, len(landmarks))
    reference = landmarks[0] if reference is None else array(reference, "reference")
    aligned = KendallShapes().align(*(preshape(torch.from_numpy(x)) for x in (reference, landmarks))).numpy()
    order = [*range(aligned.shape[1]), 0] if outline is None else list(outline)
    ax = axes(ax)
    lines = LineCollection(list(aligned[:, order]), array=along, linewidths=1.2)
    ax.add_collection(lines)
    across, up = aligned.reshape(-1, 2).T
    ax.scatter(across, up, c=along.repeat(aligned.shape[1]), s=12, linewidths=0, zorder=3)
    ax.set_aspect("equal")
    ax.set_axis_off()
    if label is not None:
        ax.figure.colorbar(lines, ax=ax, label=label, shrink=0.7)
    return ax


def ellipses(
    matrices: Any, at: Any = None, *, scale: float | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw positive definite matrices (m, 2, 2) as the ellipses x′ A⁻¹ x = `scale`².

    Args:
        at: The centres (m, 2), or places (m,) along a line. By default 0, 1, 2 and so on.
        scale: By default, the largest ellipse spans the typical distance between neighbouring centres.
        style: Whatever a `PolyCollection` takes, such as `facecolor` or `label`.
    """
    matrices = array(matrices, "matrices")
    if matrices.ndim != 3 or matrices.shape[1:] != (2, 2):
        raise ValueError(f"matrices must have shape (m, 2, 2), such as A[:, :2, :2]; got {matrices.shape}")
    checked = OutputSpace(SymmetricPositiveDefinite()).check(torch.from_numpy(matrices), "matrices")
    variances, directions = np.linalg.eigh(checked.numpy())
    centres = None if at is None else array(at, "at")
    on_a_line = centres is None or centres.shape != (len(matrices), 2)
    if centres is None or on_a_line:
        centres = np.stack([_numbers(centres, len(matrices)), np.zeros(len(matrices))], 1)
    if scale is None:
        distinct = torch.from_numpy(np.unique(centres, axis=0))
        step = np.median(Neighbours(distinct).nearest(distinct, 2)[0][:, 1]) if len(distinct) > 1 else 1.0
        scale = step / 2 / np.sqrt(variances.max())
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    rims = centres[:, None] + scale * (directions * np.sqrt(variances)[:, None] @ circle).mT
    ax = axes(ax, (7, 1.4) if on_a_line else (4.5, 4.5))
    ax.add_collection(PolyCollection(list(rims), **{"facecolor": (MAIN, 0.3), "edgecolor": MAIN, **style}))
    ax.autoscale_view()
    ax.set_aspect("equal")
    if on_a_line:
        ax.set_yticks([])
        ax.spines[["left", "top", "right"]].set_visible(False)
    return ax


def _numbers(numbers: Any, count: int) -> np.ndarray:
    numbers = np.arange(float(count)) if numbers is None else array(numbers, "the positions")
    if numbers.shape != (count,):
        raise ValueError(f"there are {count} things to draw, but their positions have shape {numbers.shape}")
    return numbers
