"""What the library loads, and how it behaves among threads and processes."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from tqdm import tqdm

from torchkreg import ExtrinsicSmoother, demo
from torchkreg.reduction import threads

SMALL_JOB = """
import sys, torch, torchkreg
x = torch.randn(500, 3, requires_grad=True)
torchkreg.ExtrinsicSmoother().fit(x, x[:, 0])(x).sum().backward()
heavy = {"numba", "triton", "pytorch_lightning", "torchmetrics", "sklearn", "matplotlib"}
print(sorted(heavy & set(sys.modules)))
"""


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def model():
    return ExtrinsicSmoother(bandwidth=0.2).fit(torch.randn(4000, 3), torch.randn(4000))


def test_importing_and_small_jobs_load_nothing_heavy():
    assert subprocess.check_output([sys.executable, "-c", SMALL_JOB], text=True).strip() == "[]"


@pytest.mark.parametrize("count", [1, 3])
def test_the_cpu_loop_uses_as_many_threads_as_torch(set_threads, count):
    set_threads(count)
    seen, done, together = set(), [], threading.Barrier(count, timeout=60)

    def work(ranges):
        together.wait()
        seen.add(threading.get_ident())
        done.extend(task for start, stop in ranges for task in range(start, stop))

    threads.share(work, 100, 1e9)
    assert (len(seen), sorted(done)) == (count, list(range(100)))


def test_long_work_shows_progress(monkeypatch, capsys):
    bar = partial(tqdm, leave=False, mininterval=0, disable=False)
    monkeypatch.setattr("tqdm.tqdm", lambda *arguments, **_: bar(*arguments))
    monkeypatch.setattr(threads, "LONG", 0)
    ExtrinsicSmoother().fit(torch.randn(1500), torch.randn(1500))
    shown = capsys.readouterr().err
    assert "choosing the bandwidth" in shown
    assert "summing kernels" in shown


def test_results_do_not_depend_on_threads(set_threads, model):
    query = torch.randn(2000, 3)
    set_threads(1)
    expected = model.predict(query)
    set_threads(3)
    with ThreadPoolExecutor(3) as pool:
        assert all(result.equal(expected) for result in pool.map(model.predict, [query] * 6))


def test_prediction_in_forked_data_loader_workers(set_threads, model):
    set_threads(2)
    query = torch.randn(2000, 3)
    expected = model.predict(query)
    loader = torch.utils.data.DataLoader(
        query, 1000, collate_fn=model.predict, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    assert torch.cat(list(loader)).equal(expected)


def test_the_demo_beats_a_constant(capsys):
    demo.main()
    figures = [float(line.split(": ")[1].split()[0]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert figures[1] < figures[2] / 2
