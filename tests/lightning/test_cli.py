"""The command line, as users call it."""

import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback

import lightning_tasks
from lightning_tasks import KernelDataModule, PredictionWriter, SmootherClassifierTask, SmootherTask
from lightning_tasks.cli import KernelCLI, main
from tests.lightning import cases, make_checkpoints

CONFIGS = Path(lightning_tasks.__file__).parent / "configs"
QUIET = ["--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu", "--trainer.logger=false"]
FIT = "fit --data.train train.csv --data.targets y --save model.ckpt --trainer.enable_checkpointing=false"
PREDICT = "predict --ckpt_path model.ckpt --data.predict new.csv"


def run(command, *arguments):
    main([*command.split(), *arguments, *QUIET])


def write(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def predictions():
    with open("predictions.csv", newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.fixture
def tables():
    write("train.csv", [["a", "b", "y"], *([a, a % 3, 10 * a] for a in range(12))])
    write("new.csv", [["b", "id", "a"], *([a % 3, f"0{a}", a] for a in (7, 2, 9))])


def test_two_commands_lead_from_a_csv_to_predictions_in_its_order(tables):
    run(FIT, "--model.bandwidth=0.01")
    command = [sys.executable, *f"-m lightning_tasks {PREDICT} --keep=id --data.eval_batch_size=2".split()]
    environment = os.environ | {"PYTHONPATH": str(CONFIGS.parents[1])}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    assert predictions() == [["id", "predicted_y"], ["07", "70.0"], ["02", "20.0"], ["09", "90.0"]]
    assert sorted(os.listdir()) == ["model.ckpt", "new.csv", "predictions.csv", "train.csv"]


@pytest.mark.parametrize(
    ("name", "metric", "least"),
    [
        ("sphere", "r2", 0.85),
        ("hidden_sphere", "r2", 0.85),
        ("directions", "r2", 0.88),
        ("mixture", "accuracy", 0.8),
        ("digits", "accuracy", 0.98),
    ],
)
def test_the_examples_reach_their_scores(name, metric, least):
    config = f"--config={CONFIGS / name}.yaml"
    run("fit --save model.ckpt --trainer.enable_checkpointing=false", config)
    tested = KernelCLI(["test", config, "--ckpt_path=model.ckpt", "--verbose=false", *QUIET])
    assert tested.trainer.callback_metrics[f"test_{metric}"] >= least
    run("predict --ckpt_path model.ckpt", config)
    assert len(predictions()) == 1 + len(tested.datamodule.rows("predict", tested.model))


@pytest.mark.parametrize(("useful", "scaled"), [("small", True), ("large", False)])
def test_uneven_columns_get_one_unit_if_that_predicts_better(useful, scaled, capsys):
    small, large = torch.rand(2, 200, generator=torch.Generator().manual_seed(0))
    y = {"small": small, "large": large}[useful]
    for path in ("train.csv", "new.csv"):
        write(path, [["small", "large", "y"], *torch.stack([small, 1e4 * large, y], 1).tolist()])
    run(FIT)
    summary = capsys.readouterr().out
    assert "inputs: small, large" in summary
    assert ("Scale" in summary) == scaled
    run(PREDICT)
    assert (torch.tensor([float(cell) for (cell,) in predictions()[1:]]) - y).abs().mean() < 0.03


def test_a_checkpoint_knows_how_the_training_rows_were_taken():
    write("train.csv", [["a", "y", "g", "w"], *([a, a * a, a % 7, 1 + a % 2] for a in range(28))])
    run(FIT, "--data.group=g", "--data.weight=w", "--data.val=0.3", "--data.seed=5")
    before = torch.load("model.ckpt")["state_dict"]
    run(FIT, "--ckpt_path=model.ckpt", "--overwrite", "--trainer.max_epochs=2")
    torch.testing.assert_close(torch.load("model.ckpt")["state_dict"], before)
    cli = KernelCLI(
        ["validate", "--ckpt_path=model.ckpt", "--data.train=train.csv", "--verbose=false", *QUIET]
    )
    assert not torch.isin(cli.datamodule.rows("val", cli.model).x, before["layer.support_inputs"]).any()
    with pytest.raises(SystemExit, match="may have seen them"):
        run("validate --ckpt_path model.ckpt --data.train train.csv --data.val 0.6")
    with pytest.raises(SystemExit, match=r"bandwidth=None, which --model.bandwidth cannot change"):
        run(FIT, "--ckpt_path=model.ckpt", "--overwrite", "--model.bandwidth=3")


@pytest.mark.parametrize("model", [[], ["--model.embedding={type: Scale, features: 2}"]])
def test_a_checkpoint_and_a_file_are_enough_to_resume(tables, model, monkeypatch, capsys):
    monkeypatch.setattr("lightning_tasks.cli.command.DEFAULT_EPOCHS", 3)
    run(FIT, *model, *(["--trainer.max_epochs=2"] if model else []))
    write("more.csv", [["y", "id", "b", "a"], *([10 * a, f"r{a}", a % 3, a] for a in range(15))])
    resume = "fit --ckpt_path model.ckpt --data.train more.csv --save model.ckpt --overwrite"
    for steps in (3, 6) if model else (2, 3):
        capsys.readouterr()
        run(resume)
        assert "inputs: a, b\ntargets: y" in capsys.readouterr().out
        assert torch.load("model.ckpt")["global_step"] == steps
    assert len(SmootherTask.load_from_checkpoint("model.ckpt").layer.support_inputs) == 15


@pytest.mark.parametrize("name", make_checkpoints.NAMES)
def test_checkpoints_of_the_first_release_resume(name, monkeypatch):
    monkeypatch.setattr("lightning_tasks.cli.command.DEFAULT_EPOCHS", 3)
    x, y = cases.data(name, 24, dtype=torch.float32)
    y = y.reshape(24, -1).tolist()
    targets = [f"y{k}" for k in range(len(y[0]))]
    write("train.csv", [["a", "b", "c", *targets], *(a + b for a, b in zip(x.tolist(), y, strict=True))])
    path = make_checkpoints.FOLDER / f"{name}-1.ckpt"  # It was trained on tensors, and so knows no names.
    run("fit --data.train train.csv --save 3.ckpt", f"--ckpt_path={path}", f"--data.targets={targets}")
    run("fit --data.train train.csv --save 6.ckpt --ckpt_path 3.ckpt")
    assert [torch.load(f"{steps}.ckpt")["global_step"] for steps in (3, 6)] == [3, 6]


def test_any_file_that_is_no_checkpoint_gets_a_message(tables):
    whole = (make_checkpoints.FOLDER / "ridge-1.ckpt").read_bytes()
    np.savez("arrays.npz", x=np.ones(3))
    others = torch.ones(3), [1], {"task": "ours"}, torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).state_dict()
    for number, other in enumerate(others):
        torch.save(other, f"{number}.pt")
    for number, content in enumerate((b"", whole[: len(whole) // 2], whole[:100] + bytes(500) + whole[600:])):
        Path(f"{number}.ckpt").write_bytes(content)
    Path("folder").mkdir()
    for path in os.listdir():
        with pytest.raises(SystemExit, match=f"^error: {path} is not a checkpoint of a task"):
            run(f"predict --data.predict new.csv --ckpt_path {path}")


def test_weights_alone_cannot_be_resumed(tables):
    (trainer := cases.trainer(max_epochs=1)).fit(SmootherTask(), KernelDataModule("train.csv", targets="y"))
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    with pytest.raises(SystemExit, match="weights only, so it cannot be resumed"):
        run("fit --ckpt_path weights.ckpt --data.train train.csv")


def test_kept_cells_stay_beside_their_predictions(tables):
    run(FIT, "--model.bandwidth=0.01")
    Path("new.csv").write_text('Title\n\nid;a;b\n"x\ny" ;7,0;1\n;;\n\n; 2,0 ;2\n5";9,0;0\n')
    run(PREDICT, "--keep=[id,a]")
    assert predictions()[1:] == [["x\ny", "7,0", "70.0"], ["", "2,0", "20.0"], ['5"', "9,0", "90.0"]]


class Terminate(Callback):
    def on_train_batch_start(self, *_):
        signal.raise_signal(signal.SIGTERM)


def test_a_terminated_fit_is_no_success(tables):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="SIGTERM"):
        run(FIT, f"--trainer.callbacks={__name__}.Terminate")
    signal.signal(signal.SIGTERM, handler)
    assert not Path("model.ckpt").exists()


def test_text_never_becomes_a_formula():
    labels = ["=1+1", "@SUM(A1)", "-1", "-A1", 'a;=b,"c"\nd', "+x"]
    write("train.csv", [["a", "y"], *enumerate(labels)])
    write("new.csv", [["a", "=id"], *((row, "\t=2") for row in range(6))])
    run(FIT, "--model=SmootherClassifierTask", "--model.bandwidth=0.01")
    run(PREDICT, "--keep==id")
    header, *rows = predictions()
    assert header[:3] == ["'=id", "predicted_y", "probability_+x"]
    assert [row[1] for row in rows] == ["'=1+1", "'@SUM(A1)", "-1", "'-A1", labels[4], "'+x"]
    assert {row[0] for row in rows} == {"'\t=2"}


def test_no_file_is_lost(tables):
    run(FIT)
    Path("predictions.csv").write_text("mine")
    before = {path: path.read_bytes() for path in Path().glob("*.c*")}
    for command, message in (
        (FIT, "model.ckpt exists"),
        (f"{FIT} --save train.csv --overwrite", "train.csv is one of the inputs"),
        (PREDICT, "predictions.csv exists"),
        (f"{PREDICT} --output ./new.csv --overwrite", "new.csv is one of the inputs"),
        (f"{PREDICT} --output model.ckpt --overwrite", "model.ckpt is one of the inputs"),
        (f"{PREDICT} --overwrite --data.inputs a", "query has shape"),
    ):
        with pytest.raises(SystemExit, match=message):
            run(command)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    run(PREDICT, "--overwrite")
    assert len(predictions()) == 4


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit --data.train train.csv", "name the column of train.csv to predict, with --data.targets"),
        ("fit --data.train absent.csv --data.targets y", "absent.csv does not exist"),
        ("fit --data.train train.csv --data.targets z", "train.csv has no column 'z'"),
        ("fit --data.train train.csv --data.targets y --data.inputs a,b", r"write \[a,b\]$"),
        ("fit --model.embedding Lonlat", "describes no embedding"),
        ("fit --model.lr fast", "(?s:.*)Got value: fast$"),
        ("predict --data.predict new.csv", "pass --ckpt_path"),
        ("test --ckpt_path train.csv", "is not a checkpoint of a task"),
    ],
)
def test_mistakes_end_with_one_line(tables, command, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(command)


def test_a_custom_embedding_is_named_again_but_the_rest_comes_from_the_checkpoint(tables, capsys):
    cls, sizes = "tests.lightning.test_checkpoints.Square", "{in_features: 2, out_features: 2}"
    embedding = f"--model.embedding={{class_path: {cls}, init_args: {sizes}}}"
    run(FIT, "--model=RidgeTask", embedding, "--data.val=0.25", "--trainer.max_epochs=1")
    with pytest.raises(SystemExit, match="embedding is a Square"):
        run(PREDICT)
    run("validate --ckpt_path model.ckpt --data.val train.csv", embedding)
    assert "val_rmse" in capsys.readouterr().out


def test_a_checkpoint_from_python_serves_the_command_line_and_resumes(tables):
    x = torch.tensor([[7.0, 1], [2, 2], [9, 0]])
    task, trainer = (
        SmootherClassifierTask(torch.nn.BatchNorm1d(2), bandwidth=0.01),
        cases.trainer(max_epochs=1),
    )
    trainer.fit(task, KernelDataModule((x, [70, 20, 90])))
    trainer.save_checkpoint("model.ckpt")
    run(PREDICT, "--data.inputs=[a,b]")
    assert [row[0] for row in predictions()] == ["predicted_y", "70", "20", "90"]
    run(FIT, "--ckpt_path=model.ckpt", "--trainer.max_epochs=3", "--overwrite")
    assert torch.load("model.ckpt")["global_step"] == 3


def test_the_writer_serves_python_too():
    (x, y), task = cases.data("vector", 5, dtype=torch.float32), SmootherTask(bandwidth=1e-3)
    task.layer.fit(x, y)
    cases.trainer(callbacks=PredictionWriter("predictions.csv")).predict(task, KernelDataModule(predict=x))
    header, *rows = predictions()
    assert header == ["predicted_y_0", "predicted_y_1"]
    assert torch.tensor([[float(cell) for cell in row] for row in rows]).equal(y)


def test_one_column_of_angles_under_a_number_for_a_name():
    write("train.csv", [[2023, 2024], [0, 350], [1, 20]])
    write("new.csv", [[2023], [0.5]])
    run(FIT, "--data.inputs=[2023]", "--data.targets=2024", "--model.output={name: Torus, degrees: true}")
    run(PREDICT)
    (header,), (angle,) = predictions()
    assert (header, float(angle)) == ("predicted_2024", pytest.approx(5))
