"""The weighted Fréchet mean."""

from torchkreg.manifolds.frechet.mean import frechet_mean

__all__ = ["frechet_mean"]
