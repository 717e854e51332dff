"""Whatever was done to a model, it answers as a fresh one with its settings and rows does."""

import copy
import io
import pickle

import geoopt
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import torchkreg as tk
from tests.properties.cases import QUICK, SEEDS, cases, close
from torchkreg.embeddings import LonLat, Scale

NUMBERS = st.sampled_from([0.3, 0.6, 2.0])
QUERY = torch.linspace(0, 2, 12, dtype=torch.float64).view(6, 2)


def is_smoother(machine):
    return machine.case.layer is tk.ExtrinsicSmoother


class History(RuleBasedStateMachine):
    """Beside the model, it keeps what a fresh one is built from: `rows`, `scale` and `options`."""

    @initialize(case=cases(), seed=SEEDS)
    def build(self, case, seed):
        self.case, self.scale = case, torch.zeros(2)
        self.options = dict(case.options) | ({"output": geoopt.Sphere()} if case.targets == "sphere" else {})
        self.model = case.make(tuned=True, embedding=Scale())
        self.fit(seed, False, False, False)
        self.bands = tk.Conformal(self.model)

    def fresh(self):
        numbers = {name: getattr(self.model, name) for name in self.model.HYPERPARAMETERS}
        model = self.case.layer(Scale(2), **self.options, **numbers)
        model.embedding.log_scale.data.copy_(self.scale)
        return model.fit(*self.rows[:2], sample_weight=self.rows[2], groups=self.rows[3])

    def change(self, name, value):
        setattr(self.model, name, value)
        self.options[name] = value

    def replace(self, model):
        self.model, self.bands = model, tk.Conformal(model)

    @rule(seed=SEEDS, weighted=st.booleans(), grouped=st.booleans(), copied=st.booleans())
    def fit(self, seed, weighted, grouped, copied):
        x, y = self.case.data(seed, 24)
        rows = torch.arange(30 if copied else 24) % 24
        weights = (torch.rand(24) + 1)[rows] * (rows % 8 > 0) if weighted else None
        self.rows = x[rows], y[rows], weights, rows // 2 if grouped else None
        self.model.fit(x[rows], y[rows], sample_weight=weights, groups=self.rows[3])

    @rule(seed=SEEDS)
    def fail_to_fit(self, seed):
        x, y = self.case.data(seed, width=3)
        with pytest.raises(ValueError, match="takes inputs"):
            self.model.fit(x, y)

    @rule(seed=SEEDS)
    def fail_to_load(self, seed):
        state = self.case.make(embedding=LonLat()).fit(*self.case.data(seed)).state_dict()
        with pytest.raises(ValueError, match=r"LonLat|but this model is"):
            self.model.load_state_dict(state)

    @rule(value=NUMBERS, tuned=st.booleans(), place=st.sampled_from([0, -1]))
    def set_a_hyperparameter(self, value, tuned, place):
        setattr(self.model, self.model.HYPERPARAMETERS[place], None if tuned else value)

    @rule()
    def retune(self):
        self.model.retune()

    @rule(kernel=st.sampled_from(["gaussian", "laplace", "matern52"]))
    def set_the_kernel(self, kernel):
        self.change("kernel", kernel)

    @precondition(is_smoother)
    @rule(setting=st.sampled_from([("degree", 0), ("degree", 1), ("mean", "extrinsic"), ("mean", "frechet")]))
    def set_the_smoother(self, setting):
        self.change(*setting)

    @precondition(lambda self: not is_smoother(self))
    @rule(
        setting=st.sampled_from(
            [("intercept", False), ("intercept", True), ("solver", "exact"), ("solver", "cg")]
        )
    )
    def set_the_ridge(self, setting):
        self.change(*setting)

    @precondition(lambda self: self.case.targets == "sphere")
    @rule(output=st.sampled_from([None, geoopt.Sphere()]))
    def set_the_output(self, output):
        self.change("output", output)

    @rule(factor=NUMBERS, unseen=st.booleans())
    def train_the_embedding(self, factor, unseen):
        self.scale, parameter = torch.tensor([factor, 1]).log(), self.model.embedding.log_scale
        with torch.no_grad():
            (parameter.data if unseen else parameter).copy_(self.scale)

    @rule(into_fitted=st.booleans(), seed=SEEDS)
    def save_and_load(self, into_fitted, seed):
        torch.save(self.model.state_dict(), file := io.BytesIO())
        other = self.case.layer(Scale(), **{k: v for k, v in self.options.items() if k == "output"})
        if into_fitted:
            other.fit(*self.case.data(seed, 12)).predict(QUERY)
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        other.kernel = other.kernel  # Otherwise the next `fit` of a ridge would choose one.
        self.replace(other)

    @rule(how=st.sampled_from([copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]))
    def be_copied(self, how):
        self.replace(how(self.model))

    @rule(training=st.booleans(), loop=st.sampled_from([None, "torch", "numba"]))
    def change_the_route(self, training, loop):
        self.model.train(training).loop = loop

    @invariant()
    def answers_as_a_fresh_model(self):
        model, fresh = self.model, self.fresh()
        state = copy.deepcopy(model.state_dict())
        labels = self.case.targets == "labels"
        for answer in (
            lambda m: m(QUERY),
            lambda m: m.predict_proba(QUERY) if labels else m.predict(QUERY),
            lambda m: m.leave_one_out(),
        ):
            close(answer(model), answer(fresh), 1e-4)
        region = "classes" if labels else "ball"
        close(*(getattr(bands, region)(QUERY, 0.6) for bands in (self.bands, tk.Conformal(fresh))), 1e-3)
        close(dict(model.state_dict()), dict(state), 0)


TestHistory = History.TestCase
TestHistory.settings = settings(QUICK, max_examples=25, stateful_step_count=10)
