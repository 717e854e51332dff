"""Tell copies of a row from rows that are equal by chance.

Copies come from a join, a resample or a file that was appended twice, and would predict each other in
leave-one-out. With a few levels and a few outcomes, independent rows are equal too, and must all count.
As in coincidence counting, the chance rate is estimated from near misses, and the data are judged as a whole.
"""

import numpy as np
import torch
from torch import Tensor

from torchkreg.core.ranks import ONE_PROCESS, Ranks

# Equal rows are copies if chance explains less than this share of them. It is well under a half, since
# near misses undercount chance where the outcome is nearly certain.
CHANCE_SHARE = 0.15
COINCIDENCE = 1e-4
HASH_ELEMENTS = 2**20


def first_copies(inputs: Tensor, targets: Tensor, ranks: Ranks = ONE_PROCESS) -> Tensor | None:
    """For each row (n,), the index of its first copy among all ranks' rows. None if there are no copies."""

    def gathered(column: np.ndarray) -> np.ndarray:
        return ranks.collect(torch.from_numpy(column)).numpy()

    outcomes = gathered(_hashes(targets))
    if _all_differ(outcomes):
        return None
    sites = gathered(_hashes(inputs))
    if _all_differ(sites + outcomes * 0x1E3779B97F4A7C15):
        return None
    # Outcomes are numbered in the order of their first column, so that near misses are neighbours.
    _, first, level = np.unique(outcomes, return_index=True, return_inverse=True)
    sizes = gathered(targets.detach().reshape(len(targets), -1)[:, 0].double().numpy(force=True))
    level, sizes = sizes[first].argsort(kind="stable").argsort()[level], np.sort(sizes[first])
    cells = np.unique(sites, return_inverse=True)[1] * (len(sizes) + 1) + level
    cells, first, members, counts = np.unique(cells, True, True, True)
    originals = first[members]
    if _by_chance(cells, counts, sizes) >= CHANCE_SHARE * counts[counts > 1].sum():
        # Such data may still be there several times over. Unequal counts share a factor only then.
        times = np.gcd.reduce(counts)
        if counts.max() == times or len(counts) * np.log(times) < -np.log(COINCIDENCE):
            return None
        order = members.argsort(kind="stable")
        originals[order] = order[::times].repeat(times)
    return torch.from_numpy(originals[ranks.own(ranks.counts(inputs))]).to(inputs.device)


def _by_chance(cells: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> float:
    """How many rows would have an equal by chance.

    `cells` number the distinct rows by input and then by outcome. `sizes` are the outcomes, rising.
    """
    levels, distinct = len(sizes), len(cells)
    level, gaps = cells % (levels + 1), np.diff(sizes, append=np.inf)
    elsewhere = np.bincount(level)[level] - 1  # Other inputs with the same outcome.
    # An outcome that is continuous neither recurs nor lies on a grid, and so is never equal by chance.
    discrete = (elsewhere > 0) | (gaps <= 1.001 * gaps.min())[level]
    # Otherwise, rows with the same input and the next outcome are about as common as equal ones.
    adjacent, units = np.diff(cells) == 1, counts / counts.min()
    misses = np.pad(units[1:] * adjacent, (0, 1)) + np.pad(units[:-1] * adjacent, (1, 0))
    near = discrete * misses / np.maximum(1, (level > 0) * 1 + (level < levels - 1))
    # So are, where the outcomes have no even order, the input's other rows times the outcome's frequency.
    site = cells // (levels + 1)
    others, frequency = np.bincount(site, units)[site] - units, (elsewhere + 1 / distinct) / distinct
    # Among k draws from a continuum the closest two lie 1/k² apart, so few rows cannot rule out such a tie.
    unresolved = counts.sum() / distinct**2
    return counts @ -np.expm1(-np.maximum(near, (others + unresolved) * frequency))


def _all_differ(hashes: np.ndarray) -> bool:
    return bool(np.diff(np.sort(hashes)).all())


def _hashes(rows: Tensor) -> np.ndarray:
    """An int64 (n,) for each row, from the bits of its entries. Integer sums are exact in any order."""
    rows = rows.detach().reshape(len(rows), -1)
    dtype = torch.float64 if rows.is_floating_point() else torch.int64
    factors = np.random.default_rng(0).integers(-(2**63), 2**63, 2 * rows.shape[1])
    parts = rows.split(max(1, HASH_ELEMENTS // rows.shape[1]))
    # Adding 0 turns −0 into 0.
    words = (np.ascontiguousarray(part.to("cpu", dtype).numpy() + 0).view(np.int32) for part in parts)
    return np.concatenate([part @ factors for part in words])
