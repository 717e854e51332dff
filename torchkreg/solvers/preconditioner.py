"""An approximate inverse of I + S K S: a low-rank factor, and a sparse one for what that leaves.

K = F′F + R. The factor takes the long range, so R is local, and a patch of rows of I + S R S is nearly
independent of the earlier patches given its neighbours among them (Vecchia's approximation). Regressing it on
them gives its rows of a sparse triangular U, with U′U ≈ (I + S R S)⁻¹. With H = U S F′, Woodbury gives

    (I + S K S)⁻¹ ≈ U′ (I − H (I + H′H)⁻¹ H′) U.

Rows that share their neighbours can afford hundreds of them, in matrix products. In eight dimensions, that
takes a third of the iterations that 32 for each row do. On shards, neighbours are among a rank's own rows.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchkreg.core.sampling import stratified
from torchkreg.reduction.dense import distances
from torchkreg.solvers import memory
from torchkreg.solvers.cholesky import substitute
from torchkreg.solvers.features import gram
from torchkreg.solvers.operator import KernelOperator, across
from torchkreg.solvers.patches import patches_with_neighbours
from torchkreg.solvers.pivoting import Factor
from torchkreg.solvers.spectrum import TILE_ELEMENTS, tiles

ROUNDING = 1e-15  # Of a matrix's trace. Adding it to the diagonal keeps a rounded matrix definite.
WIDTH = 4  # A patch and its neighbours, in patches.
PROBES = 64
# Patches cost about ten passes. They repaid that where a row's squared correlations with its √n nearest rows
# summed to more than 1, and to more than this share of those with all rows.
LOCAL_SHARE = 1 / 4


@torch.no_grad()
def needs_patches(operator: KernelOperator, factor: Factor, precision: Tensor) -> bool:
    """Whether the correlations in I + S R S are strong and local, judged on a sample of its rows."""
    points, n = operator.points.detach(), len(precision)
    probes = stratified(n, PROBES).to(points.device)
    scale, sums = (precision / (1 + precision * factor.remainder)).sqrt(), precision.new_zeros(3)
    for rows in tiles(probes, n // 16 + 1):
        remainder = operator.block(points[rows], points).addmm_(
            factor.rows[:, rows].mT, factor.rows, alpha=-1
        )
        squares = remainder.mul_(scale).mul_(scale[rows, None]).square_().scatter_(1, rows[:, None], 0)
        nearest = distances(points[rows], points).topk(int(n**0.5), largest=False).indices
        sums += torch.stack([squares.gather(1, nearest).sum(), squares.sum(), sums.new_tensor(len(rows))])
    near, everywhere, count = operator.total(sums).tolist()
    return near > max(count, LOCAL_SHARE * everywhere)


class Diagonal:
    """U from the diagonal of R alone, for each S among `roots` (B, n). `grams` (B, r, r) are H′H."""

    def __init__(self, factor: Factor, roots: Tensor) -> None:
        self.squares = 1 / (1 + roots.square() * factor.remainder)
        self.grams = roots.new_zeros(len(roots), len(factor.rows), len(factor.rows))
        for total, scale in zip(self.grams, roots * self.squares.sqrt(), strict=True):
            for part, some in zip(factor.rows.split(2048, 1), scale.split(2048), strict=True):
                total += gram(part * some)

    def __call__(self, vectors: Tensor) -> Tensor:
        """U′U `vectors` (B, n, C)."""
        return self.squares[..., None] * vectors


class Vecchia:
    """The same from patches of `size` rows.

    Any triangular U gives a valid preconditioner, so it is stored in float32. H must come from the rounded U.
    """

    def __init__(self, operator: KernelOperator, factor: Factor, roots: Tensor, size: int) -> None:
        points, (rank, n), width = operator.points.detach(), factor.rows.shape, WIDTH * size
        self.columns = patches_with_neighbours(points, size, width - size)
        shape = len(self.columns), len(roots), size, width
        self.entries = memory.empty(shape[0] * shape[1], size * width, roots.device, True).view(shape)
        self.grams = roots.new_zeros(len(roots), rank, rank)
        own = torch.eye(width, dtype=roots.dtype, device=roots.device)[-size:]
        roots = pad(roots, (0, 1))  # Places that are left over get no weight.
        for some in tiles(torch.arange(len(self.columns), device=roots.device), width * max(width, rank)):
            columns = self.columns[some]
            rows = columns.clamp_max(n - 1)
            where = points[rows]
            known = factor.rows.index_select(1, rows.flatten()).unflatten(1, rows.shape).transpose(0, 1)
            remainder = operator.block(where, where).sub_(gram(known.mT))
            remainder.diagonal(0, 1, 2).add_(ROUNDING * width * operator.diagonal)
            for system, root in enumerate(roots[:, columns, None]):
                block = (remainder * root).mul_(root.mT)
                block.diagonal(0, 1, 2).add_(1)
                triangle, failed = torch.linalg.cholesky_ex(block)
                entries = torch.linalg.solve_triangular(triangle, own, upper=False, left=False)
                alone = own * block.diagonal(0, 1, 2).clamp_min(1).rsqrt()[:, None]  # if rounding defeats it
                self.entries[some, system] = entries = entries.where(
                    failed[:, None, None] == 0, alone
                ).float()
                self.grams[system] += gram(((entries * root.mT) @ known.mT).flatten(0, 1).mT)

    def __call__(self, vectors: Tensor) -> Tensor:
        if self.entries.shape[1] < len(vectors):
            return across(lambda columns: self(columns[None])[0], vectors)
        vectors = pad(vectors, (0, 0, 0, 1)).transpose(0, 1).contiguous()
        result = torch.zeros_like(vectors)
        step = max(
            1, TILE_ELEMENTS.get(vectors.device.type, TILE_ELEMENTS["cuda"]) // self.entries[0].numel()
        )
        for columns, narrow in zip(self.columns.split(step), self.entries.split(step), strict=True):
            entries, near = narrow.double(), vectors[columns].permute(0, 2, 3, 1)
            result.index_put_((columns,), (near @ entries.mT @ entries).permute(0, 3, 1, 2), accumulate=True)
        return result[:-1].transpose(0, 1)


class Preconditioner:
    """For each S among `roots` (B, n), or for one S times the square root of each of `scales` (B,).

    Those share U, so they should lie near 1. With a `patch` of 0 rows, U is diagonal.
    """

    @torch.no_grad()
    def __init__(
        self, operator: KernelOperator, factor: Factor, roots: Tensor, scales: Tensor, patch: int
    ) -> None:
        self.operator, self.factor = operator, factor.rows
        self.roots = (roots * scales.sqrt()[:, None])[..., None]
        self.local = Vecchia(operator, factor, roots, patch) if patch else Diagonal(factor, roots)
        cores = operator.total(self.local.grams) * scales[:, None, None]
        diagonal = cores.diagonal(0, 1, 2)
        diagonal.add_(1 + ROUNDING * diagonal.sum(1, keepdim=True))
        self.cores = torch.linalg.cholesky(cores)

    def __call__(self, residual: Tensor) -> Tensor:
        """For `residual` (B, n, C). BLAS is twice as quick with the vectors on the left."""
        inner = across(lambda v: (v.mT.contiguous() @ self.factor.mT).mT, self.roots * self.local(residual))
        inner = substitute(self.cores, self.operator.total(inner))
        return self.local(residual - self.roots * across(lambda v: (v.mT @ self.factor).mT, inner))
