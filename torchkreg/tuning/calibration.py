"""Class probabilities from a discriminant's surface."""

import numpy as np
import torch
from torch import Tensor

LEAST_SLOPE = 1e-6  # Keeps the most probable class the one with the highest score.


def _terms(scores: Tensor) -> Tensor:
    """f and f³, as (..., classes, 2). The ±1 surface of two classes is split between them."""
    if scores.shape[-1] == 1:
        return _terms(torch.cat([-scores, scores], -1)) / 2
    return torch.stack([scores, scores**3], -1)


def probabilities(scores: Tensor, slopes: list[float]) -> Tensor:
    """softmax(a f + b f³) as (..., classes), for scores (..., classes), or (..., 1) for two classes.

    A least-squares surface estimates 2p − 1, whose logit 2 atanh f is steeper than a line near ±1.
    """
    return (_terms(scores.double()) @ scores.new_tensor(slopes, dtype=torch.float64)).softmax(-1)


def calibrate(scores: Tensor, indices: Tensor, weights: Tensor) -> list[float]:
    """The a, b ≥ 0 with the least weighted log loss on left-out `scores` of the classes `indices` (n,)."""
    from scipy.optimize import minimize

    terms, weights = _terms(scores.double()), weights.double() / weights.sum()
    classes = terms.shape[1]
    scale = (terms.square().mean(1).mT @ weights).sqrt().clamp_min(1e-100)
    terms = terms / scale
    # One imagined row of each class, as in Platt's method, keeps the slopes finite when no row is wrong.
    doubt = classes / (classes + len(weights))
    own = terms[torch.arange(len(terms), device=terms.device), indices]
    observed = weights @ ((1 - doubt) * own + doubt * terms.mean(1))

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        slopes = torch.from_numpy(point).to(terms.device)
        logits = terms @ slopes
        expected = (logits.softmax(1) * weights[:, None]).flatten() @ terms.flatten(0, 1)
        return (weights @ logits.logsumexp(1) - observed @ slopes).item(), (expected - observed).cpu().numpy()

    bounds = [(LEAST_SLOPE, None), (0, None)]
    best = minimize(loss, np.array([1.0, 0.0]), jac=True, method="L-BFGS-B", bounds=bounds).x
    return (best / scale.cpu().numpy()).tolist()
