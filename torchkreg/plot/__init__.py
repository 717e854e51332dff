"""Pictures of models and data. Each function draws on `ax`, or on a new figure, and returns the axes."""

from torchkreg.plot.fits import decision_surface, fit_with_band
from torchkreg.plot.objects import ellipses, shapes
from torchkreg.plot.sphere import sphere_field
from torchkreg.plot.tuning import (
    bandwidth_curve,
    embedding_losses,
    error_against_n,
    hori_histogram,
    hori_rates,
    penalty_curve,
)

__all__ = [
    "bandwidth_curve",
    "decision_surface",
    "ellipses",
    "embedding_losses",
    "error_against_n",
    "fit_with_band",
    "hori_histogram",
    "hori_rates",
    "penalty_curve",
    "shapes",
    "sphere_field",
]
