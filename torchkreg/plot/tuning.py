"""How a bandwidth, a penalty or an embedding was chosen, and how the error falls with n."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from torchkreg.layers.ridge import KernelRidge
from torchkreg.layers.smoother import ExtrinsicSmoother
from torchkreg.learning.selection import Table
from torchkreg.plot.common import ACCENT, MAIN, array, axes
from torchkreg.tuning.path import HORI_COUNT, HORI_STEP

RATE_LABEL = "rate of change, mean |Δf| / Δλ"


def bandwidth_curve(model: ExtrinsicSmoother, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The leave-one-out loss of each bandwidth that `fit` scored in full, with the best ringed."""
    if not getattr(model, "curve", None):
        raise ValueError(
            "only a smoother whose fit chose the bandwidth has this curve; ridge has penalty_curve"
        )
    bandwidths, losses = np.array(model.curve).T
    ax, best = axes(ax), np.abs(np.log(bandwidths / model.bandwidth.item())).argmin()
    (line,) = ax.loglog(bandwidths, losses, marker=".", label=label)
    ax.plot(bandwidths[best], losses[best], "o", markersize=10, fillstyle="none", color=line.get_color())
    return _finish(ax, "bandwidth", "leave-one-out loss")


def penalty_curve(model: KernelRidge, penalties: Any = None, *, ax: Axes | None = None) -> Axes:
    """Leave-one-out loss and GCV against `penalties` (P,), by default around the one in use."""
    chosen = _penalty(model)
    path = model.path(chosen * np.logspace(-3, 3, 49) if penalties is None else penalties)
    order = path.penalties.argsort()
    curves = path.penalties, path.leave_one_out, path.gcv
    penalties, loss, gcv = (array(curve[order], "the path") for curve in curves)
    ax = axes(ax)
    ax.loglog(penalties, loss, label="leave-one-out")
    ax.loglog(penalties, gcv, "--", label="GCV")
    ax.axvline(chosen, color=ACCENT, lw=1, label=f"λ = {chosen:.3g}")
    return _finish(ax, "penalty λ", "loss")


def hori_rates(model: KernelRidge, *, ax: Axes | None = None) -> Axes:
    """How fast the surface changes with the penalty. Hori's rule picks where it crosses the shaded band."""
    chosen, (penalties, rates) = _penalty(model), _hori_path(model)
    counts, edges = np.histogram(rates, "fd")
    ax = axes(ax)
    ax.semilogy(penalties, rates, color=MAIN)
    ax.axhspan(*edges[counts.argmax() :][:2], color=ACCENT, alpha=0.15, lw=0, label="commonest rates")
    if penalties[0] <= chosen <= penalties[-1]:
        ax.axvline(chosen, color=ACCENT, lw=1, label=f"λ = {chosen:.3g}")
    return _finish(ax, "penalty λ", RATE_LABEL)


def hori_histogram(model: KernelRidge, *, ax: Axes | None = None) -> Axes:
    """The histogram of `hori_rates`, in the bins of Hori's rule, with the fullest one marked."""
    _penalty(model)
    rates, ax = _hori_path(model)[1], axes(ax)
    counts, edges = np.histogram(rates, "fd")
    fullest = edges[counts.argmax() :][:2]
    ax.stairs(counts, edges, fill=True, color=MAIN)
    ax.stairs([counts.max()], fullest, fill=True, color=ACCENT, label=f"mode, {fullest.mean():.2g}")
    ax.set_xlim(0, edges[np.searchsorted(edges, np.quantile(rates, 0.95))])  # The tail is long and thin.
    return _finish(ax, RATE_LABEL, "number of penalties")


def embedding_losses(table: Table, *, ax: Axes | None = None) -> Axes:
    """The losses in a table from `select_embedding`. Bars are two standard errors of the gap to the best."""
    ax, places = axes(ax, (5.5, 1.0 + 0.35 * len(table))), np.arange(len(table))
    losses = [score.loss for score in table]
    ax.axvline(losses[0], color=ACCENT, lw=1)
    ax.errorbar(losses, places, xerr=[2 * score.gap_error for score in table], fmt="o", color=MAIN, capsize=3)
    ax.plot(losses[0], 0, "o", color=ACCENT, zorder=3)
    ax.set_yticks(places, [score.name for score in table], parse_math=False)
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel="held-out loss")
    return ax


def error_against_n(
    sizes: Any, errors: Any, slope: float | None = None, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Mean squared `errors` (k,), or (k, repeats), against sample `sizes` (k,), with the fitted slope.

    `slope` adds the theoretical line, such as −2γ/(2γ + d), through the middle of the points.
    """
    sizes, errors = array(sizes, "sizes"), array(errors, "errors")
    if sizes.ndim != 1 or len(sizes) < 2 or errors.shape[:1] != sizes.shape:
        raise ValueError(
            f"need a row of errors for each of two or more sizes; got {errors.shape} and {sizes.shape}"
        )
    errors = errors.reshape(len(sizes), -1).mean(1)
    if not ((sizes > 0).all() and (errors > 0).all()):
        raise ValueError("sizes and errors must be positive, to be drawn on logarithmic axes")
    log_sizes, log_errors = np.log(sizes), np.log(errors)
    words = f"{label + ': ' if label else ''}slope {np.polyfit(log_sizes, log_errors, 1)[0]:.2f}"
    words += "" if slope is None else f" (theory {slope:.2f})"
    ax = axes(ax)
    (dots,) = ax.loglog(sizes, errors, "o-" if slope is None else "o", label=words)
    if slope is not None:
        theory = np.exp(log_errors.mean() + slope * (log_sizes - log_sizes.mean()))
        ax.loglog(sizes, theory, "--", color=dots.get_color(), lw=1)
    return _finish(ax, "sample size n", "mean squared error")


def _penalty(model: KernelRidge) -> float:
    if not isinstance(model, KernelRidge):
        raise TypeError(f"model must be a ridge or a discriminant; got a {type(model).__name__}")
    return model.penalty.item()


def _hori_path(model: KernelRidge) -> tuple[np.ndarray, np.ndarray]:
    penalties = HORI_STEP * np.arange(1, HORI_COUNT)
    return penalties, array(model.path(penalties).rate, "the rates")


def _finish(ax: Axes, across: str, up: str) -> Axes:
    ax.set(xlabel=across, ylabel=up)
    for axis, (low, high) in (ax.xaxis, ax.get_xlim()), (ax.yaxis, ax.get_ylim()):
        if axis.get_scale() == "log":  # Plain numbers, and enough of them on a short axis.
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax
