"""A small version of `python -m benchmarks.rates`."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.rates import MARGIN, on, rectangle

CASES = [
    on("circle", 0.5),
    on("circle", 1),
    on("sphere", 0.5),
    on("sphere", 2),
    on("torus", 1),
    on("circle", output="sphere"),
    replace(on("sphere", output="spd"), mean="frechet"),
    rectangle(12, 0.08),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_error_falls_at_the_rate_of_the_theorem(case):
    repeats = 3 if case.mean == "frechet" else 16
    slope, _ = replace(case, sizes=[2**10, 2**14], queries=300, repeats=repeats).slope()
    assert slope == pytest.approx(case.theory, abs=MARGIN)


def test_the_width_of_the_space_changes_no_error():
    narrow, wide = (
        replace(on("sphere", ambient=D), sizes=[100, 400], queries=100, repeats=1) for D in (3, 10_000)
    )
    np.testing.assert_allclose(wide.errors(), narrow.errors(), rtol=1e-8)
