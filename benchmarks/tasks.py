"""The Lightning tasks and the command line, against the same work done by hand."""

import copy
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn

from benchmarks.harness import Result, best_times, seconds, speedup, timed
from lightning_tasks import KernelDataModule, KernelTask, RidgeTask, SmootherTask
from torchkreg import datasets
from torchkreg.embeddings import LonLat, Scale

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _trainer(**options: Any) -> Trainer:
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator=DEVICE, devices=1, enable_checkpointing=False, **quiet, **options)


def _ratio(case: str, peer: str, ours: float, theirs: float, at_most: float | None = None) -> Result:
    detail = f"{seconds(ours)} against {seconds(theirs)}"
    return Result(case, peer, ours / theirs, "× the time", at_most=at_most, detail=detail)


def _hand_written(task: KernelTask, x: Tensor, y: Tensor, batch: int) -> Callable[[], None]:
    """A step of the least loop that trains a copy of the task's layer, on data that are on the device."""
    layer, x, y = copy.deepcopy(task.layer), x.to(DEVICE), y.to(DEVICE)
    layer.validate = False
    own, rates = list(layer.parameters(recurse=False)), task.descent
    rate = rates.scale_lr if isinstance(layer.embedding, Scale) else rates.lr
    groups = [{"params": layer.embedding.parameters(), "lr": rate}, {"params": own, "lr": rates.scale_lr}]
    optimiser = torch.optim.Adam(groups)

    def step() -> None:
        rows, support = (torch.randint(len(x), (size,), device=DEVICE) for size in (batch, task.support_size))
        outputs = layer(x[rows], x[support], y[support], groups=support, query_groups=rows)
        optimiser.zero_grad()
        (outputs - y[rows]).square().mean().backward()
        optimiser.step()

    return step


class _TakeTurns(Callback):
    """Times everything from one step's end to the next's, and between them a step by hand."""

    def __init__(self, x: Tensor, y: Tensor, batch: int, steps: int) -> None:
        self.data, self.steps, self.ours, self.theirs = (x, y, batch), steps, list[float](), list[float]()

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.step, self.start = _hand_written(task, *self.data), time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        timed(lambda: None)  # Waits for a GPU.
        self.ours.append(time.perf_counter() - self.start)
        self.theirs.append(timed(self.step)[0])
        if len(self.ours) == self.steps:
            raise InterruptedError  # The closing fit to the whole support is no part of a step.
        self.start = time.perf_counter()


def steps() -> Iterator[Result]:
    x, y, _ = (part.float() for part in datasets.hidden_sphere(65_536, noise_columns=30))

    def network() -> nn.Module:
        return nn.Sequential(nn.Linear(33, 128), nn.GELU(), nn.Linear(128, 16))

    for name, task, batch, limit in (
        ("smoother, Scale(33)", SmootherTask(Scale(33), support_size=16_384), 1024, 1.15),
        ("smoother, two-layer network", SmootherTask(network(), support_size=16_384), 1024, 1.15),
        ("smoother, two-layer network", SmootherTask(network(), support_size=512), 64, None),
        ("ridge, two-layer network", RidgeTask(network(), bandwidth=1, support_size=512), 256, None),
    ):
        turns = _TakeTurns(x, y, batch, 40)
        try:
            _trainer(max_epochs=1, callbacks=turns).fit(task, KernelDataModule((x, y), batch_size=batch))
        except InterruptedError:
            ours, theirs = (statistics.median(times[5:]) for times in (turns.ours, turns.theirs))
        case = f"Training step: {name}, batch {batch:,}, support {task.support_size:,}"
        yield _ratio(case, "a hand-written loop", ours, theirs, limit)


def prediction() -> Iterator[Result]:
    (x, y, _), query = datasets.sphere_regression(50_000), datasets.sphere_regression(200_000, seed=1).x
    task, data, trainer = SmootherTask(LonLat(), bandwidth=0.03), KernelDataModule(predict=query), _trainer()
    layer = copy.deepcopy(task.layer.fit(x, y)).to(DEVICE)
    times = best_times(lambda: trainer.predict(task, data), lambda: layer.predict(query))
    yield _ratio("Trainer.predict: 200,000 queries, support 50,000", "the layer's own predict", *times)


def _write_table(path: Path, rows: int) -> None:
    x, y, _ = datasets.sphere_regression(rows)
    np.savetxt(path, np.column_stack([x, y]), "%.6f", ",", header="lon,lat,y", comments="")


def reading(folder: Path) -> Iterator[Result]:
    _write_table(path := folder / "long.csv", 500_000)
    times = best_times(
        lambda: KernelDataModule(path, targets="y").rows("train", SmootherTask()),
        lambda: pd.read_csv(path),
    )
    yield speedup("Reading a CSV file: 500,000 rows of 3 numbers", "pandas", *times)


def commands(folder: Path) -> Iterator[Result]:
    def python(arguments: str) -> float:
        command = [sys.executable, *arguments.split()]
        return timed(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))[0]

    _write_table(folder / "data.csv", 10_000)
    start = python("-c __import__('pytorch_lightning')")
    for name, options in (
        ("fit", "--model.embedding LonLat --data.train data.csv --data.targets y --save model.ckpt"),
        ("predict", "--ckpt_path model.ckpt --data.predict data.csv"),
    ):
        ours = python(f"-m lightning_tasks {name} {options}")
        yield _ratio(
            f"The {name} command, start to end: 10,000 rows", "importing Lightning alone", ours, start
        )


def run() -> Iterator[Result]:
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        yield from steps()
        yield from prediction()
        yield from reading(Path(folder))
        yield from commands(Path(folder))
