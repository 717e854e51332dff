"""The reduction in plain torch, in float64, for any kernel, device and order of derivative."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchkreg.core.kernels import Kernel, gaussian
from torchkreg.core.tracing import is_concrete, is_plain, is_traced, needs_graph

# Elements in a tile's largest temporary. A CPU wants it in cache, a GPU wants few launches.
TILE_ELEMENTS = {"cpu": 2**17, "cuda": 2**25}

NARROW = 4
SMALL_GPU_WORK = 2**22  # Pairs times coordinates, under which launches are the whole cost.
LOG2_E = math.log2(math.e)
CDIST_ELEMENTS = 2**15  # Up to here one call for exact distances beats setting up the expansion.

# The largest slope · (radius / bandwidth)² at which ‖q‖² + ‖x‖² − 2 q·x, taken in float64,
# stays ten times inside the stated error for data of each precision.
EXPANSION_LIMIT = {torch.float32: 1e9, torch.float64: 2e4}


class LogKernel:
    """log K between any queries (..., m, D) and fixed points (..., n, D), as (..., m, n) in float64.

    `bandwidth` has the shape of the leading dimensions, or none. `precision` is the dtype whose
    stated error the result must meet. Without `wait`, nothing is read back from a GPU.
    """

    def __init__(
        self, points: Tensor, bandwidth: Tensor, kernel: Kernel, precision: torch.dtype, wait: bool = True
    ) -> None:
        self.kernel, self.precision, self.wait = kernel, precision, wait
        self.points = points.double()
        self.bandwidth = bandwidth[..., None, None] if bandwidth.ndim else bandwidth

    @property
    def expansion(self) -> tuple[Tensor, Tensor, Tensor] | None:
        # Reading the radius would stall a GPU, so there it is read only when the job repays that.
        worthwhile = self.points.is_cpu or (self.points.is_cuda and self.points.shape[-1] > 16 and self.wait)
        return self._expansion if self.kernel.max_slope < torch.inf and worthwhile and is_concrete() else None

    @cached_property
    def _expansion(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """The centre, the points around it in bandwidths, and their squared norms, if that is accurate."""
        centre = self.points.detach()[..., :1, :]
        scaled = (self.points - centre) / self.bandwidth
        norms = torch.linalg.vecdot(scaled, scaled).unsqueeze(-2)
        safe = norms.max().item() * self.kernel.max_slope <= EXPANSION_LIMIT[self.precision]
        return (centre, scaled, norms) if safe else None

    @property
    def elements_per_query(self) -> int:
        width = self.points.shape[-1]
        return self.points.numel() // (1 if width > NARROW and self.expansion is None else width)

    def __call__(self, query: Tensor) -> Tensor:
        tiny = query.shape[-2] * self.points.numel() <= CDIST_ELEMENTS
        if not tiny and self.expansion is None and self.points.shape[-1] <= NARROW:
            s = self._by_coordinate(query)
        elif (tiny or self.expansion is None) and self._may_use_cdist(query):
            distances = torch.cdist(query.double(), self.points, compute_mode="donot_use_mm_for_euclid_dist")
            if self.kernel.log_profile is gaussian:  # It is linear in s, which saves a pass over the matrix.
                return distances.square_() * gaussian(self.bandwidth**-2)
            s = distances.square_() * self.bandwidth**-2
        elif self.expansion is None:
            s = (
                ((query.unsqueeze(-2) - self.points.unsqueeze(-3)) / self.bandwidth[..., None])
                .square()
                .sum(-1)
            )
        else:
            centre, points, norms = self.expansion
            scaled = (query - centre) / self.bandwidth
            s = (-2 * scaled) @ points.mT
            s = s.add_(norms).add_(torch.linalg.vecdot(scaled, scaled).unsqueeze(-1))
        return smooth_log_profile(self.kernel, s)

    def _by_coordinate(self, query: Tensor) -> Tensor:
        """Torch is slow along a short last dimension, so narrow inputs take one coordinate at a time."""
        inverse, columns = 1 / self.bandwidth, self.points.mT.contiguous().split(1, -2)
        s = None
        for rows, column in zip(query.split(1, -1), columns, strict=True):
            difference = (rows - column) * inverse
            s = difference * difference if s is None else torch.addcmul(s, difference, difference)
        assert s is not None
        return s

    def in_tiles(self, query: Tensor) -> Tensor:
        """The same matrix, without temporaries larger than a tile."""
        return map_rows(
            lambda rows: (self(query[..., rows, :]),),
            query.shape[-2],
            self.elements_per_query,
            query.device,
            dim=-2,
        )[0]

    def _may_use_cdist(self, query: Tensor) -> bool:
        """It has only a first derivative, is slow on a GPU, and squares before the bandwidth can rescale."""
        if not query.is_cpu or is_traced() or needs_graph(query, self.points):
            return False
        return self.bandwidth.numel() == 1 and 1e-100 < self.bandwidth.item() < 1e100


def smooth_log_profile(kernel: Kernel, s: Tensor) -> Tensor:
    """log K, differentiable at coincident points too. It may overwrite `s`."""
    if kernel.log_profile is gaussian:
        return s.mul_(gaussian(1.0))
    # A square root has no derivative at 0, so coincident points take the profile's tangent there.
    zero = s.new_zeros(())
    tangent = kernel.log_profile(zero) + (kernel.slope(zero) * s if kernel.slope else 0)
    apart = ~(s <= 0)  # NaN must reach the result
    return torch.where(apart, kernel.log_profile(torch.where(apart, s, 1.0)), tangent)


def row_slices(rows: int, elements_per_row: int, device: torch.device) -> Iterator[slice]:
    """Split `rows` queries into tiles of bounded size."""
    fitting = TILE_ELEMENTS.get(device.type, TILE_ELEMENTS["cuda"]) / max(1, elements_per_row)
    step = int(max(1, fitting, min(32, 4 * fitting)))  # A tile of very few rows rereads the points too often.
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
    if is_plain():
        return _filled(tile, slices, rows, dim)
    large = len(slices) > (32 if device.type == "cpu" else 8)
    recompute = large and not is_traced()
    parts = [checkpoint(tile, rows, use_reentrant=False) if recompute else tile(rows) for rows in slices]
    return tuple(torch.cat(part, dim) for part in zip(*parts, strict=True))


def _filled(
    tile: Callable[[slice], tuple[Tensor, ...]], slices: list[slice], rows: int, dim: int
) -> tuple[Tensor, ...]:
    """Unlike `cat`, this never holds the result twice, so the allocator can reuse its pages."""
    results: list[Tensor] = []
    for part in slices:
        pieces = tile(part)
        results = results or [p.new_empty(*p.shape[:dim], rows, *p.shape[dim:][1:]) for p in pieces]
        for result, piece in zip(results, pieces, strict=True):
            result.narrow(dim, part.start, piece.shape[dim]).copy_(piece)
    return tuple(results)


def normalise(
    logits: Tensor, log_weights: Tensor | None, query_groups: Tensor | None, point_groups: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Turn log K (..., m, n) into weights that sum to 1, and the log of each row's mass (..., m).

    It may overwrite `logits`.
    """
    if log_weights is not None:
        logits = logits + log_weights.unsqueeze(-2)
    if query_groups is not None and point_groups is not None:
        logits = logits.masked_fill(query_groups.unsqueeze(-1) == point_groups.unsqueeze(-2), -torch.inf)
    peak = logits.detach().amax(-1, keepdim=True)
    in_place, shift = is_plain(), peak.clamp_min(torch.finfo(peak.dtype).min)
    # Where it underflows, `exp` is up to fifty times as slow as `exp2`.
    weights = (logits.sub_(shift) if in_place else logits - shift).mul_(LOG2_E).exp2_()
    # The peak alone weighs 1, so a smaller mass means a row with no support, whose gradient is 0.
    mass = weights.sum(-1, keepdim=True)
    mass = mass.masked_fill(mass == 0, 1)
    return weights.div_(mass) if in_place else weights / mass, (mass.log() + peak).squeeze(-1)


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
    small = query.is_cuda and query.shape[1] * points.numel() <= SMALL_GPU_WORK
    log_kernel = LogKernel(points, bandwidth, kernel, values.dtype, wait=not small)
    wide_values = values.double()

    def tile(rows: slice) -> tuple[Tensor, Tensor]:
        groups = None if query_groups is None else query_groups[:, rows]
        weights, log_mass = normalise(log_kernel(query[:, rows]), log_weights, groups, point_groups)
        return weights @ wide_values, log_mass

    mean, log_mass = map_rows(tile, query.shape[1], log_kernel.elements_per_query, query.device, dim=1)
    return mean.to(values.dtype), log_mass
