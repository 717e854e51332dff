"""Train a fitted layer's embedding on its leave-one-out loss."""

from torchkreg.learning.learn import learn_embedding

__all__ = ["learn_embedding"]
