"""The only code that visits all pairs of queries and support points."""

from torchkreg.reduction.autograd import LOOPS, choose_loop
from torchkreg.reduction.support import Support

__all__ = ["LOOPS", "Support", "choose_loop"]
