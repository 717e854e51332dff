"""The weighted Fréchet mean."""

from .mean import frechet_mean

__all__ = ["frechet_mean"]
