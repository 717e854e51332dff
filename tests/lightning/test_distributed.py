"""Two gloo processes on loopback against one process. One launch runs every job."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.lightning import cases, ranks
from torchkreg import KernelRidge, distributed
from torchkreg.core.sampling import stratified
from torchkreg.estimators.ridge import Fit


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(Path(__file__).parents[2])}
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "tests.lightning.ranks", str(folder)]
        options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log}
        processes = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
        try:
            codes = [process.wait(900) for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert codes == [0, 0], (folder / "log").read_text()[-6000:]
    return folder


@pytest.mark.parametrize("name", ranks.JOBS)
def test_two_ranks_equal_one_process(name, folder, tmp_path):
    expected = ranks.JOBS[name](None, tmp_path)
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(folder / f"rank{rank}.pt")[name], expected, rtol=1e-6, atol=1e-7
        )
    for path in tmp_path.glob("*.csv"):
        first_cells = (
            [row.split(",")[0][:6] for row in p.read_text().splitlines()] for p in (path, folder / path.name)
        )
        assert next(first_cells) == next(first_cells)


@pytest.mark.parametrize("name", ranks.LAYERS)
def test_a_state_dict_from_two_ranks_loads_on_one_and_needs_no_solve(name, folder, monkeypatch):
    kind, make = ranks.LAYERS[name]
    (model := make(cases.network())).load_state_dict(torch.load(folder / f"{name}.pt"))
    monkeypatch.setattr(Fit, "_solved", lambda *_: pytest.fail("it solved again"))
    expected = torch.load(folder / "rank0.pt")[name]["outputs"]
    torch.testing.assert_close(cases.outputs(model, cases.data(kind, 9, seed=1)[0]), expected)


@pytest.mark.parametrize("job", ranks.TASKS)
def test_a_checkpoint_from_two_ranks_loads_on_one(job, folder):
    stem = "-".join(map(str, job))
    task = type(cases.task(job[0], None)).load_from_checkpoint(folder / f"{stem}.ckpt")
    expected = torch.load(folder / "rank1.pt")[stem]["outputs"]
    torch.testing.assert_close(cases.outputs(task, cases.data(job[0], 5, seed=1)[0]), expected)


def test_sharding_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.shard(KernelRidge())


@pytest.mark.parametrize(("total", "most"), [(10, 7), (50, 4), (5, 9)])
def test_sampled_rows_are_distinct_and_equally_likely(total, most):
    generator = torch.Generator().manual_seed(0)
    draws = torch.stack([stratified(total, most, generator) for _ in range(2000)])
    assert (draws.diff() > 0).all()
    shares = draws.flatten().bincount(minlength=total) / 2000
    torch.testing.assert_close(shares, torch.full((total,), min(1.0, most / total)), atol=0.04, rtol=0)
