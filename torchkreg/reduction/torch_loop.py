"""The reduction in plain torch, in float64, for any kernel, device and order of derivative."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchkreg.kernels import Kernel, gaussian
from torchkreg.tracing import in_forward_mode, is_concrete

# Elements in a tile's largest temporary. A CPU wants it in cache, a GPU wants few launches.
TILE_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}

# The largest slope · (radius / bandwidth)² at which ‖q‖² + ‖x‖² − 2 q·x, taken in float64,
# stays ten times inside the stated error for data of each precision.
EXPANSION_LIMIT = {torch.float32: 1e9, torch.float64: 2e4}


class LogKernel:
    """log K between any queries (..., m, D) and fixed points (..., n, D), as (..., m, n) in float64.

    `bandwidth` has the shape of the leading dimensions, or none. `precision` is the dtype whose
    stated error the result must meet.
    """

    def __init__(self, points: Tensor, bandwidth: Tensor, kernel: Kernel, precision: torch.dtype) -> None:
        self.kernel = kernel
        self.points = points.double()
        self.bandwidth = bandwidth[..., None, None] if bandwidth.ndim else bandwidth
        self.expands = False
        # Reading the radius would stall a GPU, so there it is read only when the width repays that.
        if kernel.max_slope < torch.inf and is_concrete() and (points.is_cpu or points.shape[-1] > 16):
            self.centre = self.points.detach()[..., :1, :]
            self.scaled = (self.points - self.centre) / self.bandwidth
            self.norms = torch.linalg.vecdot(self.scaled, self.scaled).unsqueeze(-2)
            self.expands = self.norms.max().item() * kernel.max_slope <= EXPANSION_LIMIT[precision]

    @property
    def elements_per_query(self) -> int:
        return self.points.numel() // (self.points.shape[-1] if self.expands else 1)

    def __call__(self, query: Tensor) -> Tensor:
        if self.expands:
            scaled = (query - self.centre) / self.bandwidth
            s = (-2 * scaled) @ self.scaled.mT
            s = s.add_(self.norms).add_(torch.linalg.vecdot(scaled, scaled).unsqueeze(-1))
        else:
            s = (
                ((query.unsqueeze(-2) - self.points.unsqueeze(-3)) / self.bandwidth[..., None])
                .square()
                .sum(-1)
            )
        return _log_profile(self.kernel, s)


def _log_profile(kernel: Kernel, s: Tensor) -> Tensor:
    if kernel.log_profile is gaussian:
        return gaussian(s)
    # A square root has no derivative at 0, so coincident points take the profile's tangent there.
    zero = s.new_zeros(())
    tangent = kernel.log_profile(zero) + (kernel.slope(zero) * s if kernel.slope else 0)
    apart = ~(s <= 0)  # NaN must reach the result
    return torch.where(apart, kernel.log_profile(torch.where(apart, s, 1.0)), tangent)


def row_slices(rows: int, elements_per_row: int, device: torch.device) -> Iterator[slice]:
    """Split `rows` queries into tiles of bounded size."""
    step = max(1, TILE_ELEMENTS.get(device.type, TILE_ELEMENTS["cuda"]) // max(1, elements_per_row))
    return (slice(start, start + step) for start in range(0, rows, step))


def map_rows(
    tile: Callable[[slice], tuple[Tensor, ...]],
    rows: int,
    elements_per_row: int,
    device: torch.device,
    dim: int,
) -> tuple[Tensor, ...]:
    """Concatenate `tile(rows)` over tiles along `dim`. A large job recomputes each tile in backward."""
    slices = list(row_slices(rows, elements_per_row, device))
    if len(slices) <= 1:
        return tile(slice(None))
    recompute = len(slices) > 8 and torch.is_grad_enabled() and is_concrete() and not in_forward_mode()
    parts = [checkpoint(tile, rows, use_reentrant=False) if recompute else tile(rows) for rows in slices]
    return tuple(torch.cat(part, dim) for part in zip(*parts, strict=True))


def normalise(
    logits: Tensor, log_weights: Tensor | None, query_groups: Tensor | None, point_groups: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Turn log K (..., m, n) into weights that sum to 1, and the log of each row's mass (..., m)."""
    if log_weights is not None:
        logits = logits + log_weights.unsqueeze(-2)
    if query_groups is not None and point_groups is not None:
        logits = logits.masked_fill(query_groups.unsqueeze(-1) == point_groups.unsqueeze(-2), -torch.inf)
    peak = logits.detach().amax(-1, keepdim=True)
    weights = (logits - peak.clamp_min(torch.finfo(peak.dtype).min)).exp_()
    # The peak alone weighs 1, so a smaller mass means a row with no support, whose gradient is 0.
    mass = weights.sum(-1, keepdim=True)
    mass = mass.masked_fill(mass == 0, 1)
    return weights / mass, (mass.log() + peak).squeeze(-1)


def average(
    query: Tensor,
    points: Tensor,
    values: Tensor,
    bandwidth: Tensor,
    log_weights: Tensor | None,
    query_groups: Tensor | None,
    point_groups: Tensor | None,
    kernel: Kernel,
) -> tuple[Tensor, Tensor]:
    """The mean (B, m, C), in the dtype of `values`, and the float64 log mass (B, m)."""
    log_kernel = LogKernel(points, bandwidth, kernel, values.dtype)
    wide_values = values.double()

    def tile(rows: slice) -> tuple[Tensor, Tensor]:
        groups = None if query_groups is None else query_groups[:, rows]
        weights, log_mass = normalise(log_kernel(query[:, rows]), log_weights, groups, point_groups)
        return weights @ wide_values, log_mass

    mean, log_mass = map_rows(tile, query.shape[1], log_kernel.elements_per_query, query.device, dim=1)
    return mean.to(values.dtype), log_mass
