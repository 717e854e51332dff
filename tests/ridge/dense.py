"""Kernel ridge by its definition, in float64, sharing no code with the library."""

import torch

from tests.reference import log_weights


def gram(a, b, bandwidth, kernel="gaussian"):
    return log_weights(a, b, bandwidth, kernel).exp()


def hat(query, x, bandwidth, penalty, weights=None, intercept=True, kernel="gaussian"):
    """The matrix that takes targets to predictions, from the conditions W (y − f) = λ α and Σ α = 0."""
    n = len(x)
    weights = torch.ones(n, dtype=torch.float64) if weights is None else weights.double()
    system = torch.eye(n + 1, dtype=torch.float64)
    system[:n, :n] = weights[:, None] * gram(x, x, bandwidth, kernel) + penalty * torch.eye(n).double()
    if intercept:
        system[:n, n], system[n, :n], system[n, n] = weights, 1, 0
    load = torch.cat([weights.diag(), weights.new_zeros(1, n)])
    across = torch.nn.functional.pad(gram(query, x, bandwidth, kernel), (0, 1), value=1)
    return across @ torch.linalg.solve(system, load)


def predict(query, x, y, *args, **kwargs):
    return hat(query, x, *args, **kwargs) @ y.double()


def refitted(x, y, bandwidth, penalty, weights=None, groups=None, **options):
    """Each row's prediction from a new fit without its group."""
    groups = torch.arange(len(x)) if groups is None else groups
    result = torch.empty_like(y, dtype=torch.float64)
    for group in groups.unique():
        out = groups == group
        kept = None if weights is None else weights[~out]
        result[out] = predict(x[out], x[~out], y[~out], bandwidth, penalty, kept, **options)
    return result


def sample(n, width=2, targets=2, noise=0.1):
    x = torch.randn(n, width, dtype=torch.float64)
    mixing = torch.randn(width, targets, dtype=torch.float64) / width**0.5
    return x, 3 + (2 * x @ mixing).sin() + noise * torch.randn(n, targets, dtype=torch.float64)


def close(got, expected, tolerance=1e-9):
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=tolerance)


def problem_of(model):
    return model.estimator().left_out_problem(model.embedded(distinct=True), model.bandwidth)
