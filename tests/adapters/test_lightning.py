import threading
from functools import partial

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, LearningRateMonitor
from ray import tune
from torch import nn
from torch.utils.data import DataLoader

from raytrain_neuro import InputError
from raytrain_neuro.commands.resolution import resolve
from tests.adapters.labs import SCORED, Net, datasets, started, tuned
from tests.local_run import finish, new_run, open_trial, request_for

pytestmark = pytest.mark.filterwarnings("ignore")
LR = {"lr": tune.loguniform(1e-3, 1e-1)}


class Lit(lightning.LightningModule):
    def __init__(self, lr=0.02, width=8, offset=(0,)):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(width)

    def forward(self, inputs):
        return self.net(inputs) + self.hparams.offset[0]

    def training_step(self, batch):
        self.log("rows", float(len(batch[0])), on_step=False, on_epoch=True)
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer, steps = torch.optim.Adam(self.parameters()), self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size=16):
        super().__init__()
        self.batch_size, (self.train, self.val) = batch_size, datasets()

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 32)


@pytest.fixture(scope="module")
def alone():
    losses = []

    class Note(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            losses.append(trainer.callback_metrics["val_loss"].item())

    lightning.seed_everything(5)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=4, callbacks=[Note()], **options).fit(Lit(), Data())
    return losses


def test_the_losses_are_those_without_us(alone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = tuned("run", LR, model=Lit, data=Data(), seed=5, **SCORED)
    assert run.history.val_loss.tolist() == alone and run.history.progress.tolist() == [0.25, 0.5, 0.75, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    model, (inputs, targets) = run.best_model(), datasets()[1].tensors
    assert type(model) is Lit and nn.functional.mse_loss(model(inputs), targets).item() == min(alone)


def test_an_interrupted_trial_goes_on_exactly_and_leaves_no_thread(alone, tmp_path):
    run = started(tmp_path, LR, model=Lit, data=Data(), seed=5, **SCORED)
    trial = open_trial(run)
    trial.advance()
    trial.advance(lambda: True)
    assert trial.loop.thread not in threading.enumerate()
    resumed = open_trial(run, number=0)
    resumed.advance()
    assert resumed.record.epochs == 3
    finish(run, resumed)
    assert run.history.val_loss.tolist() == alone


@pytest.mark.parametrize("key", ["batch_size", "data.batch_size", "train.batch_size"])
@pytest.mark.parametrize("data", [Data(), Data, datasets(), [DataLoader(one, 4) for one in datasets()]], ids=range(4))
def test_the_batch_size_can_be_searched(tmp_path, key, data):
    run = tuned(tmp_path, {key: tune.choice([48, 8])}, model=Lit, data=data, epochs=1, **SCORED)
    assert run.history.rows.tolist() == [48]


def test_a_batch_size_that_has_no_effect_is_refused(tmp_path):
    class Early(Data):
        def train_dataloader(self):
            return DataLoader(self.train, 16)

    with pytest.raises(InputError, match="was set to 48, and the training DataLoader has 16"):
        tuned(tmp_path, {"batch_size": tune.choice([48, 8])}, model=Lit, data=Early(), **SCORED)


def test_the_trainer_takes_its_own_arguments_and_the_module_arrays(tmp_path):
    callbacks = [EarlyStopping("val_loss", min_delta=100, patience=1), LearningRateMonitor()]
    space, options = LR | {"offset": np.full(3, 0.5)}, {"callbacks": callbacks, "val_check_interval": 0.5}
    run = tuned(
        tmp_path, space, [{}, {}], model=Lit, data=datasets(), trainer=options | {"log_every_n_steps": 1}, **SCORED
    )
    first, second = (run.history.query(f"trial == {number}").val_loss.dropna().tolist() for number in (0, 1))
    assert first == second and 2 <= len(first) <= 3 and "lr-Adam" in run.history
    assert run.best_model().hparams.offset.tolist() == [0.5] * 3


def test_a_score_of_earlier_weights_isnt_reported_again(tmp_path):
    run = tuned(tmp_path, LR, model=Lit, data=Data(), trainer={"check_val_every_n_epoch": 2}, **SCORED)
    assert run.history.val_loss.notna().tolist() == [False, True, False, True]


def test_steps_can_end_a_trial(tmp_path):
    run = tuned(tmp_path, LR, model=Lit, data=Data(), epochs=None, overrides={"trainer.max_steps": 12}, **SCORED)
    assert run.history.progress.tolist() == [0.5, 1]


def test_the_older_package_works_too(tmp_path):
    import pytorch_lightning

    class Older(pytorch_lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.net, self.lr = Net(), lr

        def training_step(self, batch):
            self.log("val_loss", loss := nn.functional.mse_loss(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    run = tuned(tmp_path, LR, model=Older, data=datasets()[0], **SCORED)
    assert type(run.best_model()) is Older and len(run.history) == 4


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"widht": tune.choice([1, 2])}, {}, "Lit takes no `widht`.* Did you mean width"),
        (LR, {"metric": "val/loss"}, "val/loss was never reported. These were: .*val_loss"),
        (LR, {"epochs": None}, "train.epochs"),
        (LR, {"mode": None}, "mode="),
        (LR, {"data": "recordings/"}, "data is a DataModule"),
        (LR, {"model": Lit()}, "give the class: model=Lit"),
        (LR, {"task": "decode"}, "takes no task"),
        (LR, {"trainer": {"devices": 2}}, "trainer.devices is set by the runner"),
        (LR | {"data.size": 3}, {}, "Data, as an attribute or among its hparams, has no `size`"),
    ],
)
def test_mistakes_are_named(tmp_path, space, options, message):
    with pytest.raises(InputError, match=message):
        tuned(tmp_path, space, **{"model": Lit, "data": Data(), **SCORED, **options})


def test_a_part_that_is_handed_in_starts_the_same_in_each_trial(tmp_path):
    def build(lr, net):
        (module := Lit(lr)).net = net
        return module

    run = tuned(tmp_path, LR, [{}, {}], model=partial(build, net=Net()), data=Data(), epochs=1, **SCORED)
    assert run.trials.objective[0] == run.trials.objective[1]


class Late(Lit):
    def setup(self, stage):
        self.net = nn.Sequential(nn.Linear(self.trainer.datamodule.train[0][0].numel(), 1))


@pytest.mark.parametrize(("model", "callbacks"), [(Late, []), (Lit, [EMAWeightAveraging(decay=0.9)])])
def test_the_best_model_is_the_one_that_was_scored(tmp_path, model, callbacks):
    options = {"callbacks": callbacks, "enable_checkpointing": False}
    run, (inputs, targets) = (
        tuned(tmp_path, LR, model=model, data=Data(), trainer=options, **SCORED),
        datasets()[1].tensors,
    )
    assert type(run.best_model()) is model
    assert nn.functional.mse_loss(run.best_model()(inputs), targets).item() == run.trials.objective[0]


def test_a_checkpoint_that_falls_due_within_an_epoch_is_made_at_its_end(tmp_path):
    run = started(tmp_path, LR, model=Lit, data=Data(), trainer={"val_check_interval": 0.5}, **SCORED)
    trial = open_trial(run)
    trial._saved_at -= 1000
    trial.advance()
    trial.advance()
    trial.advance(lambda: True)
    assert open_trial(run, number=0).loop.epoch == 1


def test_a_module_with_its_own_loaders_and_several_for_validation(tmp_path):
    class Whole(Lit):
        def __init__(self, **settings):
            super().__init__()
            self.size = settings["batch_size"]

        def train_dataloader(self):
            return DataLoader(datasets()[0], self.size)

        def val_dataloader(self):
            return DataLoader(datasets()[1], 32)

    class Twice(Lit):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch)

    assert (
        tuned(tmp_path / "a", {"batch_size": tune.choice([48, 8])}, model=Whole, epochs=1, **SCORED).history.rows[0]
        == 48
    )
    train, val = datasets()
    run = tuned(
        tmp_path / "b", LR, model=Twice, data=(train, [val, train]), metric="val_loss/dataloader_idx_1", mode="min"
    )
    assert run.trials.status[0] == "completed"


def test_resuming_refuses_another_fixed_object(tmp_path):
    options = {"model": Lit, "data": datasets(), "overrides": {"train.epochs": 4}, **SCORED}
    run = new_run(tmp_path, LR | {"offset": nn.Tanh}, **options)
    assert resolve(request_for(LR | {"offset": nn.Tanh}, **options), run).space.own.name == "Lit"
    with pytest.raises(InputError, match="was edited"):
        resolve(request_for(LR | {"offset": nn.ReLU}, **options), run)
