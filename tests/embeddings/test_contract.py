"""What every embedding must do, on a table of all of them."""

import json
import math
import pickle
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchkreg as tk
from torchkreg import embeddings as e


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def rotation(n, *batch):
    matrix = normal(*batch, n, n)
    return torch.linalg.matrix_exp(matrix - matrix.mT)


def positive_definite(rows):
    matrix = normal(rows, 3, 3)
    return torch.linalg.matrix_exp((matrix + matrix.mT) / 3)


def turns(x):
    return torch.randint(-3, 4, x.shape).double()


def positive(x):
    return normal(len(x), *[1] * (x.ndim - 1)).exp()


def ball(rows):
    return normal(rows, 3).tanh() / 2


def hyperboloid(rows):
    space = normal(rows, 2)
    return torch.cat([(0.5 + space.square().sum(1, keepdim=True)).sqrt(), space], 1)


def posed(x):
    return x @ rotation(x.shape[-1], len(x)) + normal(len(x), 1, x.shape[-1])


def conjugated(x):
    turn = rotation(3)
    return 1e-25 * turn @ x.inverse() @ turn.T


def mirrored(x):
    return torch.cat([-x[..., :1], x[..., 1:]], -1)


class Case(NamedTuple):
    make: Callable
    sample: Callable
    width: int
    dimension: int | None
    same: Callable | None = None  # another way to write the same points
    isometry: Callable | None = None  # a motion of all points that keeps their distances


CASES = {
    "radians": Case(
        e.Angles, lambda n: 3 * normal(n, 2), 4, 2, lambda x: x + math.tau * turns(x), lambda x: 1 - x
    ),
    "degrees": Case(
        lambda: e.Angles(1, degrees=True),
        lambda n: 99 * normal(n, 1),
        2,
        1,
        lambda x: x + 360 * turns(x),
        lambda x: x + 7,
    ),
    "hours": Case(
        lambda: e.Angles(period=24),
        lambda n: 9 * normal(n, 1),
        2,
        1,
        lambda x: x + 24 * turns(x),
        lambda x: x + 7,
    ),
    "lonlat": Case(
        e.LonLat,
        lambda n: 80 * normal(n, 2).tanh(),
        3,
        2,
        lambda x: x + turns(x) * torch.tensor([360, 0]),
        lambda x: torch.tensor([33, 0]) - x,
    ),
    "lonlat radians": Case(
        lambda: e.LonLat(radians=True),
        lambda n: normal(n, 2).tanh(),
        3,
        2,
        lambda x: x + math.tau * turns(x) * torch.tensor([1, 0]),
    ),
    "directions": Case(
        e.Directions,
        lambda n: normal(n, 4),
        4,
        3,
        lambda x: 1e-200 * positive(x) * x,
        lambda x: x @ rotation(4),
    ),
    "axes": Case(e.Axes, lambda n: normal(n, 3), 6, 2, lambda x: -positive(x) * x, lambda x: x @ rotation(3)),
    "quaternions": Case(
        e.Quaternions,
        lambda n: normal(n, 4),
        9,
        3,
        lambda x: -positive(x) * x,
        lambda x: x.roll(-1, -1) @ rotation(4),
    ),
    "rotations": Case(
        e.Rotations, lambda n: rotation(3, n), 9, 3, None, lambda x: rotation(3) @ x.mT @ rotation(3)
    ),
    "planar shapes": Case(
        e.Shapes,
        lambda n: normal(n, 5, 2),
        25,
        6,
        lambda x: positive(x) * posed(x),
        lambda x: mirrored(x).roll(1, 1),
    ),
    "solid shapes": Case(
        lambda: e.Shapes(dim=3), lambda n: normal(n, 5, 3), 20, 8, lambda x: positive(x) * posed(x), mirrored
    ),
    "sized shapes": Case(
        lambda: e.Shapes(4, size=0.5), lambda n: normal(n, 4, 2), 17, 5, posed, lambda x: 3 * x
    ),
    "flat shapes": Case(
        lambda: e.Shapes(4, flat=True),
        lambda n: normal(n, 8),
        16,
        4,
        lambda x: posed(x.view(-1, 4, 2)).flatten(1),
    ),
    "subspaces": Case(
        e.Subspaces,
        lambda n: normal(n, 4, 2),
        10,
        4,
        lambda x: x @ normal(len(x), 2, 2),
        lambda x: rotation(4) @ x,
    ),
    "log-Euclidean": Case(e.LogEuclidean, positive_definite, 6, 6, None, conjugated),
    "Cholesky": Case(e.Cholesky, positive_definite, 6, 6),
    "log-ratios": Case(
        e.Compositions,
        lambda n: normal(n, 3).exp(),
        3,
        2,
        lambda x: positive(x) * x,
        lambda x: x.roll(1, 1) * normal(3).exp(),
    ),
    "roots": Case(
        lambda: e.Compositions(roots=True),
        lambda n: normal(n, 3).exp(),
        3,
        2,
        lambda x: positive(x) * x,
        lambda x: x.roll(1, 1),
    ),
    "ball": Case(e.Hyperbolic, ball, 3, 3, None, lambda x: x @ rotation(3)),
    "hyperboloid": Case(
        lambda: e.Hyperbolic(2, c=2, lorentz=True),
        hyperboloid,
        2,
        2,
        None,
        lambda x: x @ torch.block_diag(torch.ones(1, 1), rotation(2)),
    ),
    "product": Case(
        lambda: e.Product((e.LonLat(), [2, 0]), (e.Angles(period=24), 3)),
        lambda n: 9 * normal(n, 4),
        6,
        4,
        lambda x: x + turns(x) * torch.tensor([0, 0, 360, 24]),
    ),
    "scale": Case(lambda: e.Scale(3), lambda n: normal(n, 3), 3, None, None, lambda x: x + 1),
    "low rank": Case(lambda: e.LowRank(5, 2), lambda n: normal(n, 5), 2, None, None, lambda x: x + 1),
}


def cases(having=None):
    chosen = {name: case for name, case in CASES.items() if having is None or getattr(case, having)}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


@cases("same")
def test_another_way_to_write_a_point_embeds_alike(case):
    embedding, x = case.make(), case.sample(30)
    assert_close(embedding(case.same(x)), embedding(x), atol=1e-9, rtol=0)


@cases("isometry")
def test_symmetries_of_the_space_keep_distances(case):
    embedding, x = case.make(), case.sample(30)
    assert_close(torch.pdist(embedding(case.isometry(x))), torch.pdist(embedding(x)), atol=1e-9, rtol=0)


@cases()
def test_different_points_stay_apart_and_rows_do_not_mix(case):
    embedding, x = case.make(), case.sample(6)
    points = embedding(x)
    assert points.shape == (6, case.width)
    assert embedding.intrinsic_dimension == case.dimension
    assert embedding.input_ndim == x.ndim - 1
    assert torch.pdist(points).min() > 1e-3
    assert_close(embedding(x.unflatten(0, (2, 3))), points.unflatten(0, (2, 3)))
    assert_close(embedding(x[4]), points[4])
    assert_close(embedding(x.numpy()), points)
    assert embedding(x[:0]).shape == (0, case.width)


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.dimension and name != "rotations"]
)
def test_the_intrinsic_dimension_is_the_rank_of_the_jacobian(name):
    case = CASES[name]
    jacobian = torch.func.jacrev(case.make())(case.sample(1)[0]).flatten(1)
    assert torch.linalg.matrix_rank(jacobian, rtol=1e-8) == case.dimension


@cases()
def test_precision_follows_the_input_even_under_autocast(case):
    embedding, x = case.make(), case.sample(20)
    assert embedding(x).dtype == torch.float64
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(embedding(x.float()), embedding(x).float(), atol=2e-5, rtol=1e-5)
    assert_close(embedding(x.half()), embedding(x).half(), atol=3e-2, rtol=1e-2)


@cases()
def test_gradients_match_differences(case):
    assert torch.autograd.gradcheck(case.make(), case.sample(2).requires_grad_(), fast_mode=True)


@cases()
def test_vmap_agrees(case):
    embedding, x = case.make(), case.sample(4)
    assert_close(torch.vmap(embedding)(x), embedding(x))


@cases()
def test_a_description_with_a_state_dict_restores_it(case):
    embedding, x = case.make(), case.sample(4)
    rebuilt = e.rebuild(json.loads(json.dumps(e.describe(embedding))))
    rebuilt.load_state_dict(embedding.state_dict())
    assert repr(rebuilt) == repr(embedding)
    assert rebuilt(x).equal(embedding(x))
    assert pickle.loads(pickle.dumps(embedding))(x).equal(embedding(x))


@cases()
def test_a_missing_value_is_refused_or_spoils_only_its_row(case):
    embedding, x = case.make(), case.sample(4)
    x[2].view(-1)[0] = math.nan
    assert torch.vmap(embedding)(x).isnan().any(1).tolist() == [False, False, True, False]
    with pytest.raises(ValueError, match="row 2"):
        tk.ExtrinsicSmoother(embedding).fit(x, torch.arange(4.0))


@cases()
def test_a_smoother_weighs_by_embedded_distance(case):
    embedding, x, query, y = case.make(), case.sample(20), case.sample(3), normal(20)
    expected = (-2 * torch.cdist(embedding(query), embedding(x)).square()).softmax(1) @ y
    model = tk.ExtrinsicSmoother(embedding, bandwidth=0.5)
    assert_close(model(query, x, y), expected)
    assert_close(model.fit(x, y).predict(query), expected)


def test_all_of_them_trace_into_one_graph():
    class All(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(case.make() for case in CASES.values())

        def forward(self, inputs):
            return [part(x) for part, x in zip(self.parts, inputs, strict=True)]

    module, inputs = All(), [case.sample(3) for case in CASES.values()]
    assert_close(torch.compile(module, backend="eager", fullgraph=True)(inputs), module(inputs))


@pytest.mark.gpu
@cases()
def test_cuda_agrees(case):
    embedding, x = case.make(), case.sample(20)
    expected = embedding(x)
    assert_close(embedding.cuda()(x.cuda()).cpu(), expected)
