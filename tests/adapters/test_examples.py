"""The examples of labs' models, each with one trial and without Ray."""

import runpy
from pathlib import Path

import lightning
import nbformat
import numpy as np
import pytest
import torch
from sklearn.pipeline import Pipeline

from tests.local_run import local_run
from tests.tasks.decode.behaviour import running

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    np.savez(path := tmp_path_factory.mktemp("data") / "day.npz", **running())
    return str(path)


def test_the_plain_loop_has_the_losses_that_it_has_alone(file, tmp_path):
    settings = {"file": file, "train.epochs": 3}
    run = local_run(tmp_path, EXAMPLES / "plain_loop.yaml", overrides=settings, seed=2)
    fit = runpy.run_path(EXAMPLES / "plain_loop.py")["fit"]
    torch.manual_seed(2)
    alone = [scores["val_loss"].item() for _, scores in zip(range(3), fit(run.best_config), strict=False)]
    assert run.history.val_loss.tolist() == alone and alone[2] < alone[0]
    assert run.best_model()(torch.ones(1, 5, 12)).shape == (1, 5, 2)


def test_the_lightning_module_has_the_loss_that_it_has_alone(file, tmp_path):
    settings = {"data.file": file, "data.target": "position", "units": 12, "train.epochs": 2}
    run = local_run(tmp_path, EXAMPLES / "lightning_decoder.yaml", overrides=settings, seed=2)
    example, best = runpy.run_path(EXAMPLES / "lightning_decoder.py"), run.best_config
    lightning.seed_everything(2)
    trainer = lightning.Trainer(max_epochs=2, gradient_clip_val=1.0, logger=False, enable_checkpointing=False)
    trainer.fit(example["LitDecoder"](12, width=best["width"], lr=best["lr"]), example["Windows"](file, "position", 8))
    assert run.history.val_loss.iloc[-1] == trainer.callback_metrics["val_loss"].item()
    assert type(run.best_model()).__name__ == "LitDecoder"


def test_ridge_from_its_space_file(file, tmp_path):
    run = local_run(tmp_path, EXAMPLES / "ridge.yaml", data=file, overrides={"data.targets": "position"})
    assert run.trials.objective[0] > 0.7 and run.best_model().alpha == 1


def test_the_notebooks_cebra(file, tmp_path):
    cells, names = nbformat.read(EXAMPLES / "cebra_knn.ipynb", 4).cells, {"STEPS": 20, "__name__": "__main__"}
    exec(next(cell.source for cell in cells if "def cebra_knn" in cell.source), names)
    options = {"model": names["cebra_knn"], "task": "decode", "data": file, "overrides": {"data.targets": "position"}}
    run = local_run(tmp_path, {"features.lags": 1, "features.smoothing": 0.05}, kind="train", **options)
    assert run.trials.objective[0] > 0.5 and isinstance(run.best_model(), Pipeline)
