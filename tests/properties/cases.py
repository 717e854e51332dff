"""Layers, routes and data for the property tests. Hypothesis draws the choices, and torch the numbers."""

from dataclasses import dataclass

import geoopt
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import torchkreg as tk

QUICK = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
SEEDS = st.integers(0, 2**16)


@dataclass(frozen=True)
class Case:
    """A layer, the route that it takes, and the kind of targets that it is given."""

    layer: type
    options: dict
    loop: str | None
    targets: str

    def make(self, tuned=False, embedding=None):
        numbers = {"bandwidth": 0.6} | ({} if self.layer is tk.ExtrinsicSmoother else {"penalty": 0.1})
        output = {"output": geoopt.Sphere()} if self.targets == "sphere" else {}
        model = self.layer(embedding, **({} if tuned else numbers), **self.options, **output)
        model.loop = self.loop
        return model

    def data(self, seed, n=30, width=2):
        torch.manual_seed(seed)
        x = torch.rand(n, width, dtype=torch.float64) * 2
        y = (2 * x[:, :2]).sin() + 0.2 * torch.randn(n, 2, dtype=torch.float64)
        if self.targets == "sphere":
            return x, torch.nn.functional.normalize(torch.nn.functional.pad(y, (0, 1), value=2), dim=1)
        return x, y[:, 0].argsort().argsort() * 3 // n if self.targets == "labels" else y


def cases(*targets):
    loops, kinds = st.sampled_from([None, "torch", "numba"]), targets or ("vectors", "sphere", "labels")
    numbers = st.sampled_from([kind for kind in kinds if kind != "labels"])
    kernels = {"kernel": st.sampled_from(["gaussian", "matern32"])}
    smoother = {
        "degree": st.sampled_from([0, 1]),
        "mean": st.sampled_from(["extrinsic", "frechet"]),
        **kernels,
    }
    ridge = {
        "solver": st.sampled_from([None, "low_rank", "cg", "nystrom"]),
        "tolerance": st.just(1e-10),
        **kernels,
    }
    layers = [(tk.ExtrinsicSmoother, smoother, numbers), (tk.KernelRidge, ridge, numbers)]
    layers += [(tk.KernelRidgeDiscriminant, ridge, st.just("labels"))] * ("labels" in kinds)
    return st.one_of(
        st.builds(Case, st.just(layer), st.fixed_dictionaries(options), loops, kind)
        for layer, options, kind in layers
    )


def close(got, expected, tolerance=1e-6):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
