import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.contour import ContourSet

import torchkreg as tk
from torchkreg import plot, select_embedding
from torchkreg.uncertainty import Conformal

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def figures_render_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


@pytest.fixture(scope="module")
def hori():
    x, y, mixture = tk.datasets.two_class_mixture()
    return tk.KernelRidgeDiscriminant(beta=0.72, penalty="hori", intercept=False).fit(x, y), mixture


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def contours(ax):
    return [c.get_paths()[0].vertices for c in ax.collections if isinstance(c, ContourSet) and not c.filled]


def test_the_bandwidth_curve_rings_the_chosen_one_on_the_given_axes():
    model, ax = tk.ExtrinsicSmoother().fit(*tk.datasets.holder_regression(200)[:2]), plt.subplots()[1]
    assert plot.bandwidth_curve(model, ax=ax) is ax
    assert len(plt.get_fignums()) == 1
    np.testing.assert_allclose(
        ax.lines[1].get_xydata(), [[model.bandwidth, model.leave_one_out_loss().item()]]
    )


def test_the_penalty_curve_passes_through_the_models_loss(hori):
    curve = plot.penalty_curve(hori[0]).lines[0].get_xydata()
    np.testing.assert_allclose(curve[24], [hori[0].penalty, hori[0].leave_one_out_loss().item()], rtol=1e-5)


def test_horis_pictures_show_the_rule_that_the_model_used(hori):
    rates = plot.hori_rates(hori[0]).lines[0].get_xydata()
    counts, edges, _ = plot.hori_histogram(hori[0]).patches[1].get_data()
    assert rates[np.abs(rates[:, 1] - edges.mean()).argmin(), 0] == pytest.approx(hori[0].penalty.item())
    assert counts[0] == ((edges[0] <= rates[:, 1]) & (rates[:, 1] < edges[1])).sum()


def test_boundaries_lie_where_the_surface_and_the_reference_cross(hori):
    model, mixture = hori
    ours, bayes = contours(plot.decision_surface(model, mixture.probability))
    assert model.decision_function(ours).abs().max() < 0.01
    assert (mixture.probability(bayes) - 0.5).abs().max() < 0.03


def test_many_classes_on_the_poincare_disc():
    angles = torch.rand(150) * 2 * torch.pi
    x = 0.9 * torch.stack([angles.cos(), angles.sin()], 1)
    labels = np.array(["a", "$b_$", "_c"])[(angles * 3 / (2 * torch.pi)).long()]
    model = tk.KernelRidgeDiscriminant(tk.embeddings.Hyperbolic(), bandwidth=2, penalty=0.1)
    ax = plot.decision_surface(model.fit(pd.DataFrame(x, columns=["$u_$", "v"]), labels), resolution=60)
    assert legend(ax) == ["$b_$", "_c", "a", "boundary"]
    assert all(0 < np.linalg.norm(line, axis=1).max() < 1.02 for line in contours(ax))  # room for rounding
    assert model.embedding.validate


def test_the_band_is_the_conformal_one_and_the_far_part_is_dotted():
    x = torch.rand(200).double()
    model = tk.ExtrinsicSmoother().fit(x, torch.stack([x, (6 * x).sin()], 1) + 0.1 * torch.randn(200, 2))
    ax = plot.fit_with_band(model, 0.8, limits=(0, 2), column=1)
    grid, near = ax.lines[0].get_data()
    fit, lower, upper = (part[:, 1].numpy() for part in Conformal(model).interval(grid, 0.8))
    np.testing.assert_allclose(near[grid < 1], fit[grid < 1])
    np.testing.assert_allclose(ax.lines[1].get_ydata()[grid > 1.2], fit[grid > 1.2])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {*lower, *upper}
    assert legend(ax) == ["80% band", "fit", "far from the data"]


@pytest.mark.parametrize("form", ["degrees", "radians", "vectors"])
def test_a_map_shows_the_model_whatever_its_inputs(form):
    x, y, _ = tk.datasets.sphere_regression(200)
    lonlat = tk.embeddings.LonLat
    embedding, inputs = {
        "degrees": (lonlat(), x),
        "radians": (lonlat(radians=True), x.deg2rad()),
        "vectors": (None, lonlat()(x)),
    }[form]
    mesh = plot.sphere_field(tk.ExtrinsicSmoother(embedding, bandwidth=0.2).fit(inputs, y), resolution=12)
    expected = (
        tk.ExtrinsicSmoother(lonlat(), bandwidth=0.2).fit(x, y).predict([[-135.0, -75.0], [165.0, 15.0]])
    )
    np.testing.assert_allclose(mesh.collections[0].get_array()[[0, 3], [1, 11]], expected)


def test_a_globe_has_east_to_the_right_and_hides_its_back():
    for column, step in (0, (0, 1)), (1, (1, 0)):
        ax = plot.sphere_field(lambda x, k=column: x[:, k], view=(40, 30), resolution=21, label=None)
        cells = ax.collections[0].get_array()
        assert cells[10, 10] == pytest.approx((40, 30)[column])
        assert cells[10 + step[0], 10 + step[1]] > cells[10, 10] + 5
        assert len(ax.figure.axes) == 1
    dots = plot.sphere_field(([[70, 0], [220, 0]], [1, 2]), view=(40, 0)).collections[0]
    np.testing.assert_allclose(np.ma.compress_rows(dots.get_offsets()), [[0.5, 0]], atol=1e-12)
    assert dots.get_clim() == (1, 2)


def test_dots_wrap_onto_plain_axes():
    ax = plot.sphere_field(([[350, 10]], [1]), ax=plt.subplots()[1])
    np.testing.assert_allclose(ax.collections[0].get_offsets(), [[-10, 10]])


def test_shapes_lose_their_position_size_and_rotation():
    shape = torch.randn(5, 2)
    first, second = (
        plot.shapes([shape, 3 * shape @ torch.tensor([[0.0, 1], [-1, 0]]) + 7]).collections[0].get_segments()
    )
    np.testing.assert_allclose(first, second, atol=1e-6)
    np.testing.assert_allclose(first[:5], tk.manifolds.preshape(shape), atol=1e-6)


def test_ellipses_are_level_sets():
    matrix = np.array([[2, 0.8], [0.8, 1]])
    rim = plot.ellipses([matrix], [[3, 4]], scale=2).collections[0].get_paths()[0].vertices - [3, 4]
    np.testing.assert_allclose((rim @ np.linalg.inv(matrix) * rim).sum(1), 4)
    left, right = plot.ellipses(1e-25 * np.stack([matrix, matrix])).collections[0].get_paths()
    assert 0.3 < left.vertices[:, 0].max() < right.vertices[:, 0].min()


def test_error_against_n():
    sizes = np.array([100, 1000, 10_000])
    ax = plot.error_against_n(sizes, sizes[:, None] ** -0.4 * [1, 3], -0.5, label="ours")
    assert legend(ax) == ["ours: slope -0.40 (theory -0.50)"]
    np.testing.assert_allclose(ax.lines[1].get_ydata(), 2 * 1000**-0.4 * (sizes / 1000) ** -0.5)


def test_embedding_losses_list_the_best_first():
    x, y, _ = tk.datasets.sphere_regression(200)
    candidates = {"$raw_$": tk.embeddings.Angles(period=7), "sphere": tk.embeddings.LonLat()}
    table = select_embedding(tk.ExtrinsicSmoother(), candidates, x, y)[1]
    ax = plot.embedding_losses(table)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["sphere", "$raw_$"]
    assert list(ax.containers[0][0].get_xdata()) == [score.loss for score in table]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (plot.bandwidth_curve, "whose fit chose the bandwidth"),
        (plot.penalty_curve, "must be a ridge"),
        (plot.fit_with_band, r"needs inputs of shape \(n, 1\)"),
        (plot.decision_surface, "must be a KernelRidgeDiscriminant"),
        (plot.sphere_field, "one number for each"),
        (lambda _: plot.shapes(np.ones((4, 2))), r"shape \(m, k, 2\)"),
        (lambda _: plot.ellipses([[[1, 0], [0, -1]]]), "row 0 is not on"),
        (lambda _: plot.error_against_n([1, 2], [1, 0]), "must be positive"),
    ],
)
def test_bad_input_opens_no_figure(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw(tk.ExtrinsicSmoother(bandwidth=1).fit(torch.rand(30, 2), torch.rand(30, 2)))
    assert not plt.get_fignums()
