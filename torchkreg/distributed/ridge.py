"""The ridge and the discriminant on a sharded support."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from torchkreg.core.labels import Labels, as_labels
from torchkreg.core.tracing import needs_graph
from torchkreg.distributed.layer import ShardedLayer
from torchkreg.distributed.solvers import ShardedNystrom, ShardedOperator, with_gradient
from torchkreg.embeddings.base import evaluating
from torchkreg.layers.base import KernelLayer
from torchkreg.layers.discriminant import KernelRidgeDiscriminant
from torchkreg.layers.ridge import KernelRidge
from torchkreg.layers.state import digest
from torchkreg.reduction import Support
from torchkreg.solvers import KernelOperator, Problem, Solver
from torchkreg.solvers.choice import sizes_for
from torchkreg.solvers.conjugate_gradients import ConjugateGradients
from torchkreg.solvers.operator import kernel_sum

PILOT_ROWS = 2**15  # The sample that every rank holds, to tune, to calibrate and to pick centres.


class ShardedKernelRidge(ShardedLayer, KernelRidge):
    """What `shard` turns a `KernelRidge` into. Rows' coefficients are sharded, and centres' are not."""

    @classmethod
    def check(cls, layer: Any) -> None:
        if layer.solver not in (None, "cg", "nystrom"):
            raise ValueError(f"a sharded ridge is solved by 'cg' or 'nystrom', not by {layer.solver!r}")

    def _needs_whole_support(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a ridge's leave-one-out needs all rows on one rank: call unshard(model) first"
        )

    leave_one_out = path = _equivalent_weights = _needs_whole_support

    # ---- Tuning and solving

    def _pilot(self) -> Any:
        """An unsharded model that shares these parameters, on a sample of the embedded rows."""
        with torch.no_grad(), evaluating(self.embedding):
            points = self._stored_support().points
            stored = points, self.support_targets, self.support_weights, self.support_groups
            pilot = self.plain(dict(zip(KernelLayer.FITTED, self._sample(PILOT_ROWS, *stored), strict=True)))
        pilot.embedding, pilot.solved = None, {}
        return pilot

    def _tune(self) -> None:
        if self.tunes_bandwidth or self.tunes_penalty:
            self._pilot()._tune()
            self._use_log_bandwidth(self.shards.broadcast(self.log_bandwidth, 0).item())
            self._use_log_penalty(self.shards.broadcast(self.log_penalty, 0).item())
        self._refresh(self._stored_support())

    def _operator(self, points: Tensor) -> KernelOperator:
        return ShardedOperator(super()._operator(points), self.shards, self.shard_rows)

    def _choose(self, problem: Problem, penalty: float) -> Solver:
        rows, sizes = sum(self.shard_rows), sizes_for(problem.device)
        if self.solver == "cg" or (self.solver is None and rows <= sizes.low_rank):
            return ConjugateGradients(problem, penalty)
        size = max(PILOT_ROWS, 4 * (self.max_rank or 0))
        by_row = problem.operator.points, problem.values, problem.weights
        ids, *parts = self._sample(size, self._row_ids(), *by_row)
        nystrom = ShardedNystrom(problem, penalty, self.plain()._problem(Support(*parts)), ids)
        if self.solver == "nystrom" or nystrom.converged or rows > sizes.cg:
            return nystrom
        return ConjugateGradients(problem, penalty)

    def _refresh(self, support: Support) -> None:
        """By the whole support's digest all ranks agree, and a solution outlives `shard` and `unshard`."""

        def whole_digest() -> str:
            parts, first = (support.points, support.values, support.weights), self.shards.rank == 0
            whole = (None if t is None else self.shards.collect(t, self.shard_rows, first) for t in parts)
            return self.shards.objects(digest(*whole))[0]

        known = support.for_search(support.values, support.loop)
        known.derived("digest", lambda: support.derived("digest", whole_digest))
        super()._refresh(known)

    # ---- Predicting

    def _from_coefficients(self, query: Tensor, support: Support) -> Tensor:
        (expansion, offset), bandwidth = self._expansion(support), self._live_bandwidth()
        if self.centres is not None:
            return kernel_sum(query.double(), expansion, bandwidth, self.kernel) + offset

        def estimate(rows: Tensor, _: Tensor | None) -> Tensor:
            return self.shards.total(kernel_sum(rows.double(), expansion, bandwidth, self.kernel))

        return self._together(estimate, query, None) + offset

    def _expansion(self, support: Support) -> tuple[Support, Tensor]:
        self._refresh(support)
        data = support.points, support.values, support.weights
        graph = needs_graph(*data, self.log_bandwidth, self.log_penalty)
        if not graph and "expansion" in self._held:
            return self._held["expansion"]
        with torch.inference_mode(False), torch.set_grad_enabled(graph):
            problem, coefficients = self._problem(support), self.coefficients
            if graph:
                solver, noise = self._solver(support), self._live_penalty() / problem.weights
                coefficients = with_gradient(solver, problem, noise, self.coefficients, self.centres)
            operator: Any = problem.operator
            points = operator.points
            points = points if self.centres is None else operator.at_rows(points, self.centres)
            points = points if graph else points.detach().clone()
            expansion = Support(points, coefficients[:-1], loop=self.loop, kept=not graph), coefficients[-1]
        if not graph:
            self._held["expansion"] = expansion
        return expansion

    @torch.no_grad()
    def _solver(self, support: Support) -> Solver:
        """The solver behind the coefficients. Those that one device found are replaced if it would differ."""
        if "solver" not in self._held:
            points, values = support.points.detach().clone(), support.values.detach().clone()
            problem = self._problem(Support(points, values, support.weights))
            solver = self._choose(problem, self.penalty.item())
            if self.centres is not None or isinstance(solver, ShardedNystrom):
                self._keep(solver, self.solved["problem"])
            self._held["solver"] = solver
        return self._held["solver"]

    def _from_scratch(self, query: Tensor, support: Support, query_groups: Tensor | None) -> Tensor:
        """A passed support is small enough to factorise, so every rank gathers it."""
        counts = self.shards.counts(support.points)
        parts = support.points, support.values, support.weights, support.groups
        whole: list[Any] = [None if part is None else self.shards.gather(part, counts) for part in parts]
        return self.plain()._from_scratch(query, Support(*whole, loop=self.loop), query_groups)

    # ---- Sharding and gathering

    def _keep_own_rows(self) -> None:
        super()._keep_own_rows()
        self._held = {}
        if not self._has_coefficients(sum(self.shard_rows)):
            self.coefficients, self.centres, self.solved = None, None, {}  # type: ignore[assignment]
        elif self.centres is None:
            alpha, offset = self.coefficients[:-1], self.coefficients[-1:]
            self.coefficients = torch.cat([self.shards.own(alpha, self.shard_rows), offset])
            self.solved = {**self.solved, "coefficients": digest(self.coefficients)}

    def _has_coefficients(self, rows: int) -> bool:
        if self.coefficients is None or self.solved.get("coefficients") != digest(self.coefficients):
            return False
        return self.centres is not None or len(self.coefficients) == rows + 1

    def whole(self, keep: bool) -> Any:
        whole = super().whole(keep)
        if not all(self.shards.objects(self._has_coefficients(len(self.support_inputs)))):
            whole.coefficients, whole.centres, whole.solved = None, None, {}
        elif self.centres is None:
            alpha = self.shards.collect(self.coefficients[:-1], self.shard_rows, keep)
            whole.coefficients = torch.cat([alpha, self.coefficients[-1:].cpu()])
            whole.solved = {**self.solved, "coefficients": digest(whole.coefficients)}
        return whole


class ShardedKernelRidgeDiscriminant(ShardedKernelRidge, KernelRidgeDiscriminant):
    """What `shard` turns a `KernelRidgeDiscriminant` into."""

    @classmethod
    def check(cls, layer: Any) -> None:
        super().check(layer)
        if layer.class_weight == "balanced":
            raise ValueError("each shard would be balanced by itself: give class_weight as a dict by label")

    def forward(self, query: Any, x: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        if x is not None and not self.declares_classes:
            raise ValueError("a shard may lack some labels, so a passed support needs classes=...")
        return super().forward(query, x, *args, **kwargs)

    def _store_part(self, x: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        """A shard may hold one class only."""
        y = as_labels(y).reshape(-1)
        if not self.declares_classes:
            found = self.shards.objects(y.unique().cpu() if isinstance(y, Tensor) else np.unique(y))
            self.labels = Labels.of(torch.cat(found) if isinstance(y, Tensor) else np.concatenate(found))
        self.solved = {}
        KernelRidge._store(self, x, *self._coded(self._known_labels(), y, sample_weight), groups)

    def _slopes(self) -> list[float]:
        if "calibration" not in self.solve().solved:
            self.solved = {**self.solved, "calibration": self.shards.objects(self._pilot()._slopes())[0]}
        return self.solved["calibration"]
