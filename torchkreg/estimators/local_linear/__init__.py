"""Local linear regression: a kernel mean, corrected along the local slope.

With normalised kernel weights P, and μ and Σ the mean and covariance of the points under them, the
estimate at q gives point j the weight P_j · (1 + (x_j − μ)ᵀ v), where (Σ + ρ I) v = q − μ.
The ridge ρ keeps that system well conditioned across a thin manifold, where Σ is singular.
"""

from torchkreg.estimators.local_linear.estimate import LocalLinear

__all__ = ["LocalLinear"]
