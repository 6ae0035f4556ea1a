"""A lab's script, with its classes in `__main__`: labs_search.py loop|lightning|estimator OUT [WORKERS]

Its trials are slow for as long as OUT.slow exists, so that there is time to kill it.
"""

import sys
import time
from pathlib import Path

import ray.train.torch
import torch
from ray import tune
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrain_neuro as rn

KIND, OUT, WORKERS = sys.argv[1], sys.argv[2], int([*sys.argv, 1][3])
INPUTS = torch.randn(1024, 4, generator=torch.Generator().manual_seed(0))
TRAIN, VAL = (TensorDataset(part, part.sum(1, keepdim=True)) for part in INPUTS.split(768))


def linger(seconds=0.5):
    time.sleep(seconds * Path(f"{OUT}.slow").exists())


class Net(nn.Linear):
    pass


def fit(config):
    model = ray.train.torch.prepare_model(Net(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    loader = ray.train.torch.prepare_data_loader(DataLoader(TRAIN, 64, shuffle=True, num_workers=1))
    for _ in range(rn.register_for_checkpointing(model, optimizer), 6):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
        linger()
        with torch.no_grad():
            loss = nn.functional.mse_loss(model(VAL.tensors[0]), VAL.tensors[1])
        yield {"val_loss": loss, "batches": len(loader)}


class SlowRidge(Ridge):
    def fit(self, features, truths):
        linger(2)
        return super().fit(features, truths)


def lightning_module():
    import lightning

    class Lit(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.net, self.lr = Net(4, 1), lr

        def forward(self, inputs):
            return self.net(inputs)

        def training_step(self, batch):
            return nn.functional.mse_loss(self(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]))

        def on_train_epoch_end(self):
            self.log("batches", float(self.trainer.num_training_batches))
            linger()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    return Lit


if __name__ == "__main__":
    options = {"out": OUT, "resume": True, "trials": 3, "workers": WORKERS, "concurrent": 1, "device": "cpu"}
    if KIND == "estimator":
        overrides = {"data.targets": "velocity", "features.smoothing": 0.1, "search.baselines": False}
        run = rn.tune(
            {"alpha": tune.loguniform(1, 100)}, model=SlowRidge, task="decode", overrides=overrides, **options
        )
        assert all(type(one) is SlowRidge for one in run.best_model().values())
    else:
        wanted = Net if KIND == "loop" else lightning_module()
        code = (
            {"trainer": fit}
            if KIND == "loop"
            else {"model": wanted, "data": (DataLoader(TRAIN, 64, shuffle=True), VAL)}
        )
        overrides = {"train.epochs": 6, "train.checkpoint_every_seconds": 0, "search.prune": False}
        space = {"lr": tune.loguniform(0.02, 0.1)}
        run = rn.tune(space, metric="val_loss", mode="min", overrides=overrides, **code, **options)
        model = run.best_model()
        assert type(model) is wanted
        loss = nn.functional.mse_loss(model(VAL.tensors[0]), VAL.tensors[1]).item()
        assert abs(loss - run.trials.objective.min()) < 1e-5 and (run.history.batches == 12 / WORKERS).all()
