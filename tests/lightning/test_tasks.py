"""Training and evaluation in one process."""

from copy import deepcopy

import geoopt
import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_tasks import (
    DiscriminantTask,
    KernelDataModule,
    RidgeTask,
    SmootherClassifierTask,
    SmootherTask,
)
from tests import reference
from tests.lightning import cases
from tests.lightning.cases import trainer
from torchkreg import ExtrinsicSmoother, KernelRidge, KernelRidgeDiscriminant, datasets
from torchkreg.embeddings import Scale


class Losses(Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, trainer, task, outputs, *_):
        self.losses.append(outputs["loss"].item() * task._unit)


@pytest.mark.parametrize("name", cases.NAMES)
def test_training_lowers_the_held_out_loss_and_moves_every_parameter(name):
    data = KernelDataModule(cases.data(name, 150), cases.data(name, 100, seed=1), batch_size=75)
    losses, states = [], []
    for epochs, lr in ((1, 1e-9), (10, 0.03)):
        task = cases.task(name, cases.network(), lr=lr, scale_lr=lr)
        (run := trainer(max_epochs=epochs, check_val_every_n_epoch=epochs)).fit(task, data)
        losses.append(run.callback_metrics["val_loss"])
        states.append(list(task.parameters()))
    assert losses[1] < 0.7 * losses[0]
    assert not any(torch.allclose(before, after) for before, after in zip(*states, strict=True))


@pytest.mark.parametrize("grouped", [False, True])
def test_a_step_is_the_weighted_leave_one_out_loss(grouped):
    (x, y), weights, record = cases.data("scalar", 30), torch.rand(30).double(), Losses()
    groups = torch.arange(30) // (3 if grouped else 1)
    data = KernelDataModule((x, y, groups if grouped else None, weights))
    trainer(max_steps=1, callbacks=record).fit(SmootherTask(cases.network(), bandwidth=0.1), data)
    points, options = cases.network()(x), {"query_groups": groups, "point_groups": groups}
    left_out = reference.kernel_average(points, points, y[:, None], 0.1, weights=weights, **options)[0][:, 0]
    assert record.losses == [pytest.approx(((left_out - y) ** 2 @ weights / weights.sum()).item(), rel=1e-9)]


@pytest.mark.parametrize("cls", [SmootherTask, RidgeTask])
def test_no_row_sees_its_copies_in_training_or_validation(cls):
    x, y = (noise.repeat_interleave(4, 0) for noise in (torch.randn(60, 3), torch.randn(60).sign()))
    task, record = cls(Scale(), bandwidth=0.02, support_size=120), Losses()
    (run := trainer(max_epochs=1, callbacks=record)).fit(task, KernelDataModule((x, y), 0.3, batch_size=100))
    assert min(*record.losses, run.callback_metrics["val_loss"]) > 0.6


@pytest.mark.parametrize("cls", [SmootherTask, RidgeTask])
def test_no_row_sees_its_group_in_a_sampled_support(cls):
    x, y = (noise.repeat_interleave(4, 0) for noise in (torch.randn(40, 3), torch.randn(40).sign()))
    x, losses = x + 1e-4 * torch.randn_like(x), []
    for groups in (None, torch.arange(160) // 4):
        task, record = cls(Scale(3), bandwidth=0.02, support_size=120), Losses()
        data = KernelDataModule((x, y, groups), batch_size=80)
        trainer(max_epochs=1, callbacks=record).fit(task, data)
        losses.append(sum(record.losses) / 2)
    assert losses[0] < 0.2 and losses[1] > 0.8  # noqa: PT018


def test_a_sample_always_has_a_second_group():
    groups, record = (torch.arange(200) == 77).long(), Losses()
    data = KernelDataModule((*cases.data("scalar", 200), groups), batch_size=50)
    trainer(max_epochs=1, callbacks=record).fit(SmootherTask(Scale(3), support_size=4), data)
    assert torch.tensor(record.losses).isfinite().all()


@pytest.mark.parametrize("name", ["vector", "ridge"])
def test_validation_scores_the_current_weights_on_the_whole_support(name):
    (x, y), (query, truth), seen = cases.data(name, 90), cases.data(name, 25, seed=1), []

    class Compare(Callback):
        def on_validation_end(self, trainer, task):
            layer = task.layer
            options = {"penalty": layer.penalty} if name == "ridge" else {}
            with torch.inference_mode(False):
                fresh = type(layer)(layer.embedding, bandwidth=layer.bandwidth, **options).fit(x, y)
            seen.append(
                (fresh.errors(fresh.predict(query), truth).mean(), trainer.callback_metrics["val_loss"])
            )

    task = cases.task(name, cases.network(), support_size=30, lr=0.03)
    data = KernelDataModule((x, y), (query, truth), batch_size=45, eval_batch_size=7)
    trainer(max_epochs=3, callbacks=Compare()).fit(task, data)
    expected, logged = torch.tensor(seen, dtype=torch.float64).T
    assert len(expected.unique()) == 3
    torch.testing.assert_close(logged, expected)


def test_evaluation_embeds_the_support_once_and_in_chunks():
    task, lengths = SmootherTask(cases.network(), bandwidth=0.3), []
    task.layer.fit(*cases.data("scalar", 10_000))
    task.layer.embedding.register_forward_hook(lambda _, __, points: lengths.append(len(points)))
    trainer().test(task, KernelDataModule(test=cases.data("scalar", 50), eval_batch_size=5), verbose=False)
    assert max(lengths) < 10_000 < sum(lengths) < 10_200


@pytest.mark.parametrize("stop", ["max_epochs", "early"])
def test_a_bandwidth_trained_on_samples_ends_tuned_to_the_whole_support(stop):
    x, y = cases.data("scalar", 400)
    task, early = (
        SmootherTask(Scale(3), support_size=20),
        EarlyStopping("train_loss", min_delta=9, patience=1),
    )
    options = {"max_epochs": 2} if stop == "max_epochs" else {"max_epochs": 9, "callbacks": early}
    trainer(**options).fit(task, KernelDataModule((x, y)))
    assert task.layer.bandwidth == ExtrinsicSmoother(task.layer.embedding).fit(x, y).bandwidth


@pytest.mark.parametrize(("optimizer", "unit"), [("adam", 1e-9), ("sgd", 1e6)])
def test_training_does_not_depend_on_the_targets_unit(optimizer, unit):
    (x, y), scales = cases.data("scalar", 60), []
    for factor in (1, unit):
        task = SmootherTask(Scale(3), bandwidth=0.5, optimizer=optimizer)
        trainer(max_epochs=5).fit(task, KernelDataModule((x, factor * y)))
        scales.append(task.layer.embedding.log_scale)
    assert scales[0].abs().max() > 0.01
    torch.testing.assert_close(*scales)


@pytest.mark.parametrize("trained", [False, True])
def test_a_fit_on_unsuitable_rows_leaves_the_task_as_it_was(trained):
    (x, y), task = cases.data("classes", 30), SmootherClassifierTask(Scale(3))
    if trained:
        trainer(max_epochs=1).fit(task, KernelDataModule((x, y)))
    before = deepcopy(task.state_dict())
    with pytest.raises(ValueError, match="takes inputs"):
        trainer(max_epochs=1).fit(task, KernelDataModule((x[:, :2], y == "low")))
    torch.testing.assert_close(task.state_dict(), before, atol=0, rtol=0)


def test_given_numbers_stay_fixed():
    task = RidgeTask(cases.network(), bandwidth=0.5, penalty=0.25, support_size=20)
    trainer(max_epochs=2).fit(task, KernelDataModule(cases.data("ridge", 40)))
    assert (task.layer.bandwidth.item(), task.layer.penalty.item()) == pytest.approx((0.5, 0.25))


@pytest.mark.parametrize(
    ("name", "cls", "options"),
    [
        ("scalar", ExtrinsicSmoother, {"degree": 1}),
        ("ridge", KernelRidge, {"penalty": "gcv"}),
        ("discriminant", KernelRidgeDiscriminant, {"class_weight": "balanced"}),
    ],
)
def test_with_nothing_to_train_a_task_is_the_fitted_layer_and_still_steps(name, cls, options):
    (x, y), task, best = (
        cases.data(name, 60),
        cases.task(name, None, **options),
        ModelCheckpoint(monitor="val_loss"),
    )
    run = trainer(max_steps=3, callbacks=best, enable_checkpointing=True)
    run.fit(task, KernelDataModule((x, y), cases.data(name, 20, seed=1)))
    assert run.global_step == 3
    restored = type(task).load_from_checkpoint(best.best_model_path)
    torch.testing.assert_close(cases.outputs(restored, x), cls(**options).fit(x, y)(x))


def test_a_frozen_network_keeps_its_batch_statistics():
    frozen = nn.BatchNorm1d(3).requires_grad_(False)
    trainer(max_epochs=1).fit(SmootherTask(frozen), KernelDataModule(cases.data("scalar", 30)))
    assert frozen.num_batches_tracked == 0


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_manifold_parameters_stay_on_their_manifold(optimizer):
    frame, start = nn.Linear(3, 1), torch.full((1, 3), 3**-0.5)
    frame.weight = geoopt.ManifoldParameter(start.clone(), manifold=geoopt.Sphere())
    frame.bias.requires_grad_(False)
    task, data = SmootherTask(frame, optimizer=optimizer, lr=0.1), KernelDataModule(cases.data("scalar", 60))
    (run := trainer(max_epochs=4)).fit(task, data)
    run.save_checkpoint("frame.ckpt")
    restored = SmootherTask.load_from_checkpoint("frame.ckpt")
    trainer(max_epochs=2).fit(restored, data)
    for embedding in (frame, restored.layer.embedding):
        assert embedding.weight[0, 0] > start[0, 0] + 0.05
        assert embedding.weight.norm().item() == pytest.approx(1)
        assert embedding.bias.equal(frame.bias)


@pytest.mark.parametrize("options", [{"mean": "frechet"}, {"degree": 1}])
def test_estimates_that_solve_train_and_then_validate_under_inference_mode(options):
    task, rows = cases.task("sphere", cases.network(), **options), cases.data("sphere", 40)
    data = KernelDataModule(rows, cases.data("sphere", 20, seed=1))
    trainer(max_epochs=1).fit(task, data)
    scores = trainer(inference_mode=True).validate(task, data, verbose=False)[0]
    assert scores["val_rmse"] ** 2 == pytest.approx(scores["val_loss"])
    task.layer.embedding.requires_grad_(False)  # What validation cached must now serve a graph.
    query = rows[0][:3].clone().requires_grad_()
    assert torch.autograd.grad(task.eval()(query)[:, 0].sum(), query)[0].abs().sum() > 0


@pytest.mark.parametrize("name", ["scalar", "ridge"])
def test_mixed_precision_reaches_the_embedding_but_not_the_sums(name):
    (x, y), seen = cases.data(name, 80, dtype=torch.float32), set()
    options = {"penalty": 0.1} if name == "ridge" else {}
    task = cases.task(name, cases.network(torch.float32), bandwidth=0.05, **options)
    task.layer.embedding.register_forward_hook(
        lambda _, __, out: seen.add(out.dtype) if out.requires_grad else None
    )
    data = KernelDataModule((x, y), predict=x)
    (run := trainer(max_epochs=2, precision="bf16-mixed")).fit(task, data)
    assert seen == {torch.bfloat16}
    with torch.no_grad(), torch.autocast("cpu"):
        points = task.layer.embedding(x).double()
    expected = type(task.layer)(bandwidth=0.05, **options).fit(points, y.double()).predict(points)
    torch.testing.assert_close(run.predict(task, data)[0], expected.float(), atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="would round the support"):
        trainer(precision="bf16-true").predict(task, data)


def test_accuracy_takes_signed_labels_and_counts_unknown_ones_as_errors():
    x, task = torch.tensor([0.0, 1, 4, 5]), DiscriminantTask(beta=1, penalty=0.1)
    data = KernelDataModule((x, [-1, -1, 1, 1]), test=(x, [-1, 1, 1, 7]), predict=x, eval_batch_size=1)
    (run := trainer(max_epochs=1)).fit(task, data)
    with pytest.warns(UserWarning, match=r"no training row has the labels \[7\]"):
        assert run.test(task, data, verbose=False)[0]["test_accuracy"] == 0.5
    assert [part.labels.item() for part in run.predict(task, data)] == [-1, -1, 1, 1]


def test_measurements_are_not_taken_for_classes():
    x, y = cases.data("scalar", 50)
    with pytest.raises(ValueError, match="50 different labels"):
        trainer(max_epochs=1).fit(SmootherClassifierTask(), KernelDataModule((x, y.numpy().astype(str))))


def test_r2_is_right_for_float32_targets_with_a_large_offset():
    (x, y), (query, truth) = (cases.data("scalar", 200, seed, torch.float32) for seed in (0, 1))
    task, data = SmootherTask(bandwidth=0.7), KernelDataModule((x, y + 1e4), test=(query, truth + 1e4))
    (run := trainer(max_epochs=1)).fit(task, data)
    expected = 1 - (task.predict(query) - 1e4 - truth).square().mean() / truth.var(correction=0)
    assert run.test(task, data, verbose=False)[0]["test_r2"] == pytest.approx(expected.item(), abs=1e-3)


def test_a_dataset_is_read_afresh_for_each_training_batch():
    (x, y), reads = cases.data("scalar", 20), []

    class Items(Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, row):
            reads.append(row)
            return x[row], "ab"[int(y[row] > 0)]

    task = SmootherClassifierTask(cases.network())
    trainer(max_epochs=2).fit(task, KernelDataModule(Items(), val=0.25, batch_size=4))
    assert len(reads) == 20 + 2 * 15
    torch.testing.assert_close(task.layer.support_inputs, x[sorted(set(reads[20:]))])
    assert task.classes == ["a", "b"]


def test_plain_loaders_serve_evaluation_but_not_training():
    (x, y), task = cases.data("classes", 30), SmootherClassifierTask(bandwidth=1e-3)
    loader = DataLoader(TensorDataset(x, y := torch.from_numpy(y == "low")), batch_size=8)
    with pytest.raises(TypeError, match="KernelDataModule"):
        trainer(max_epochs=1).fit(task, loader)
    trainer(max_epochs=1).fit(task, KernelDataModule(loader.dataset))
    assert trainer().test(task, loader, verbose=False)[0]["test_accuracy"] == 1
    assert torch.cat([part.labels for part in trainer().predict(task, loader)]).equal(y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0}, "lr must be positive"),
        ({"support_size": 1}, "support_size must be"),
        ({"optimizer": "lbfgs"}, "optimizer must be"),
        ({"embedding": "Lonlat"}, "describes no embedding"),
        ({"output": "Ball"}, "is none of"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        SmootherTask(**options)


def test_training_finds_a_sphere_among_thirty_noise_columns():
    (x, y, _), (query, _, truth) = (datasets.hidden_sphere(2000, noise_columns=30, seed=k) for k in (0, 1))
    task = SmootherTask(Scale(33), support_size=1024, scale_lr=0.1, schedule="cosine")
    trainer(max_epochs=15).fit(task, KernelDataModule((x, y), dtype="float32"))
    trained, untrained = (model.predict(query) - truth for model in (task, ExtrinsicSmoother().fit(x, y)))
    assert untrained.square().mean().sqrt() >= 5 * trained.square().mean().sqrt()


@pytest.mark.parametrize("name", cases.NAMES)
def test_a_step_reads_no_value_from_the_device(name, monkeypatch):
    """Tensors on the meta device have no values, so anything that would wait for a GPU raises."""
    x, y = cases.data(name, 40)
    task, data = (
        cases.task(name, cases.network(), support_size=20),
        KernelDataModule((x, y, None, x[:, 0].abs())),
    )

    trainer(max_epochs=1).fit(task, data)
    task.on_fit_start()
    monkeypatch.setattr(task, "log", lambda *_, **__: None)
    batch = task.transfer_batch_to_device(next(iter(data.train_dataloader())), torch.device("meta"), 0)
    task.to("meta").zero_grad()
    task.training_step(batch, 0).backward()
    assert all(parameter.grad.is_meta for parameter in task.parameters())
