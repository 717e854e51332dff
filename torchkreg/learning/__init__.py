"""Train a fitted layer's embedding on its leave-one-out loss."""

from torchkreg.learning.learn import learn_embedding
from torchkreg.learning.trainee import warm_start

__all__ = ["learn_embedding", "warm_start"]
