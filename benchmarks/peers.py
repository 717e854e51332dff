"""The Gaussian smoother as users would write it without this library, and data to run it on."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad, scaled_dot_product_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sphere(n: int, width: int, seed: int = 0, device: str = DEVICE) -> Tensor:
    return normalize(torch.randn(n, width, generator=torch.Generator().manual_seed(seed)), dim=1).to(device)


def dense(query: Tensor, x: Tensor, y: Tensor, bandwidth: float) -> Tensor:
    squared = torch.cdist(query, x).square()
    weights = torch.softmax(squared / (-2 * bandwidth**2), -1)
    return weights @ y


def attention(query: Tensor, x: Tensor, y: Tensor, bandwidth: float) -> Tensor:
    """Fused attention on inputs augmented with −‖x‖²/2. Its fast path needs one width throughout."""
    width = max(x.shape[-1] + 1, y.shape[-1])
    width += -width % 8 if x.is_cuda else 0
    keys = torch.cat([x, -x.square().sum(-1, keepdim=True) / 2], -1)
    parts = (pad(t, (0, width - t.shape[-1])) for t in (pad(query, (0, 1), value=1), keys, y))
    parts = (t.reshape(-1, 1, *t.shape[-2:]) for t in parts)
    result = scaled_dot_product_attention(*parts, scale=bandwidth**-2)
    return result.reshape(*query.shape[:-1], width)[..., : y.shape[-1]]


def keops(query: Tensor, x: Tensor, y: Tensor, bandwidth: float) -> Tensor:
    from pykeops.torch import LazyTensor

    logits = LazyTensor(query[:, None]).sqdist(LazyTensor(x[None])) * (-0.5 / bandwidth**2)
    return logits.sumsoftmaxweight(LazyTensor(y[None]), dim=1)


def error(result: Tensor, query: Tensor, x: Tensor, y: Tensor, bandwidth: float, rows: int = 32) -> float:
    """The largest error on the first rows against dense float64, as a share of the targets' range."""
    exact = torch.cat(
        [dense(part.double(), x.double(), y.double(), bandwidth) for part in query[:rows].split(8)]
    )
    return ((result[:rows] - exact).abs().max() / (y.max() - y.min())).item()
