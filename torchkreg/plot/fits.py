"""A fitted layer over its data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D

from torchkreg.core.modules import evaluating
from torchkreg.diagnostics import is_far
from torchkreg.layers.base import KernelLayer, require_layer
from torchkreg.layers.discriminant import KernelRidgeDiscriminant
from torchkreg.plot.common import MAIN, QUIET, array, axes, dot_size, padded, some_rows
from torchkreg.uncertainty import Conformal

MARKERS = "o^sDvP"


def fit_with_band(
    model: KernelLayer,
    coverage: float = 0.9,
    *,
    limits: tuple[float, float] | None = None,
    column: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A fit to inputs (n,), with its data and conformal band. The curve is dotted far from the data.

    Args:
        limits: The range of inputs to show. By default, a little more than the data's.
        column: Which to show, of targets (n, C).
    """
    x = _inputs(model, 1)[:, 0]
    y = array(model.present().targets, "y").reshape(len(x), -1)
    if column is None and y.shape[1] > 1:
        raise ValueError(f"the targets have {y.shape[1]} columns: choose one with column=")
    grid, column = padded(x, 400, limits), column or 0
    fit, lower, upper = (
        array(part, "the band").reshape(len(grid), -1)[:, column]
        for part in Conformal(model).interval(grid, coverage)
    )
    far, rows, ax = is_far(model, grid).cpu().numpy(), some_rows(len(x)), axes(ax)
    ax.fill_between(grid, lower, upper, color=MAIN, alpha=0.2, lw=0, label=f"{100 * coverage:g}% band")
    ax.scatter(x[rows], y[rows, column], s=dot_size(len(rows)), color=QUIET, alpha=0.7, lw=0)
    ax.plot(grid, np.where(far, np.nan, fit), color=MAIN, lw=2, label="fit")
    if far.any():
        ax.plot(grid, np.where(far, fit, np.nan), color=MAIN, lw=2, ls=":", label="far from the data")
    ax.set_xlim(grid[0], grid[-1])
    ax.set_xlabel((model.columns or ["x"])[0], parse_math=False)
    ax.legend(fontsize="small")
    return ax


def decision_surface(
    model: KernelLayer,
    reference: Callable[[torch.Tensor], Any] | None = None,
    *,
    level: float = 0.5,
    reference_label: str = "reference",
    resolution: int = 200,
    ax: Axes | None = None,
) -> Axes:
    """A discriminant's surface over inputs (n, 2), with its data and its boundary.

    For two classes the boundary is the zero contour. For more, each region has the colour of its class.

    Args:
        reference: A function from points (m, 2) to numbers (m,), whose contour at `level` is dashed in. By
            default that suits a probability, or labels 0 and 1.
        resolution: Cells along each side.
    """
    x = _inputs(model, 2)
    if not isinstance(model, KernelRidgeDiscriminant):
        raise TypeError(f"model must be a KernelRidgeDiscriminant; got a {type(model).__name__}")
    across, up = (padded(values, resolution) for values in x.T)
    grid = torch.from_numpy(np.stack(np.meshgrid(across, up), -1).reshape(-1, 2))
    surface, ax = _surface(model, grid).reshape(resolution, resolution, -1), axes(ax, (5.8, 4.2))
    if surface.shape[2] == 1:
        colours = LinearSegmentedColormap.from_list("classes", ["C0", "white", "C1"])
        margins = [surface[..., 0]]
        ax.contourf(across, up, margins[0], np.linspace(-2, 2, 17), cmap=colours, extend="both", alpha=0.8)
    else:
        margins = [surface[..., k] - np.delete(surface, k, 2).max(2) for k in range(surface.shape[2])]
        for k, margin in enumerate(margins):
            ax.contourf(across, up, margin, [0, np.inf], colors=f"C{k}", alpha=0.2)
    rows, labels = some_rows(len(x)), model.decide(model.present().targets).cpu().numpy()
    handles: list[Artist] = []
    for k, name in enumerate(model.classes.tolist()):
        style: Any = {"color": f"C{k}", "marker": MARKERS[k % len(MARKERS)], "edgecolor": "white", "lw": 0.3}
        dots, size = x[rows[labels[rows] == k]], 1.5 * dot_size(len(rows))
        handles.append(ax.scatter(dots[:, 0], dots[:, 1], s=size, label=str(name), **style))
    handles.append(_boundary(ax, across, up, margins, "boundary", "black", "solid"))
    if reference is not None:
        values = array(reference(grid), "the reference").reshape(resolution, resolution)
        handles.append(_boundary(ax, across, up, [values - level], reference_label, "purple", "dashed"))
    names = model.columns or ["x₁", "x₂"]
    ax.set(xlim=across[[0, -1]], ylim=up[[0, -1]])
    ax.set_xlabel(names[0], parse_math=False)
    ax.set_ylabel(names[1], parse_math=False)
    beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    for text in ax.legend(handles=handles, fontsize="small", **beside).get_texts():
        text.set_parse_math(False)
    return ax


def _surface(model: KernelRidgeDiscriminant, grid: torch.Tensor) -> np.ndarray:
    """The scores (m, C), or NaN where the embedding is not defined, as outside the Poincaré disc."""
    with torch.no_grad(), evaluating(model.embedding):
        inside = model.valid_points(grid.to(model.device))[0].cpu().numpy()
    scores = array(model.decision_function(grid[inside]), "the surface").reshape(len(inside), -1)
    surface = np.full((len(grid), scores.shape[1]), np.nan)
    surface[inside] = scores
    return surface


def _boundary(
    ax: Axes,
    across: np.ndarray,
    up: np.ndarray,
    margins: list[np.ndarray],
    label: str,
    colour: str,
    dash: str,
) -> Artist:
    for margin in margins:
        ax.contour(across, up, margin, [0], colors=colour, linestyles=dash, linewidths=1.4)
    return Line2D([], [], color=colour, ls=dash, lw=1.4, label=label)  # A contour cannot enter a legend.


def _inputs(model: KernelLayer, columns: int) -> np.ndarray:
    require_layer(model, whole=True)
    if model.support_inputs.shape[1:] != (columns,):
        raise ValueError(
            f"this picture needs inputs of shape (n, {columns}); got {tuple(model.support_inputs.shape)}"
        )
    return array(model.present().inputs, "x")
