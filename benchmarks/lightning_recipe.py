"""A search of one LightningModule, here and by Ray's documented recipe: a TorchTrainer a trial, under a Tuner.

    python benchmarks/lightning_recipe.py [TRIALS]

Both try the same learning rates, with one worker a trial, as many trials at a time as there are cores, and no pruning.
Both times include starting Python and Ray.
"""

import os
import subprocess
import sys
import tempfile
import time

import lightning
import numpy as np
import ray
import ray.train.lightning as ray_lightning
import ray.train.torch
import torch
from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrain_neuro as rn

EPOCHS, CORES = 5, len(os.sched_getaffinity(0))


class Lit(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.net = (
            lr,
            nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1)),
        )

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def loaders():
    inputs = torch.randn(25_000, 64, generator=torch.Generator().manual_seed(0))
    train, val = (TensorDataset(part, part.sin().sum(1, keepdim=True)) for part in inputs.split(24_000))
    return DataLoader(train, 64, shuffle=True), DataLoader(val, 500)


def train_function(config):
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        strategy=ray_lightning.RayDDPStrategy(),
        plugins=[ray_lightning.RayLightningEnvironment()],
        callbacks=[ray_lightning.RayTrainReportCallback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    ray_lightning.prepare_trainer(trainer).fit(Lit(config["lr"]), *loaders())


def with_the_recipe(rates: list[float], folder: str) -> None:
    def trial(config):
        name = f"train-{tune.get_context().get_trial_id()}"
        ray.train.torch.TorchTrainer(
            train_function,
            train_loop_config=config,
            scaling_config=ray.train.ScalingConfig(num_workers=1),
            run_config=ray.train.RunConfig(name=name, storage_path=folder, callbacks=[TuneReportCallback()]),
        ).fit()

    ray.init(num_cpus=CORES, include_dashboard=False, log_to_driver=False)
    try:
        results = tune.Tuner(
            tune.with_resources(
                trial, {"cpu": 0, "memory": 1 << 20}
            ),  # With its usual CPU, a trial starves its own worker.
            param_space={"lr": tune.grid_search(rates)},
            tune_config=tune.TuneConfig(max_concurrent_trials=CORES),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
    finally:
        ray.shutdown()
    assert sum("val_loss" in result.metrics for result in results) == len(rates)


def with_ours(rates: list[float], folder: str) -> None:
    overrides = {"train.epochs": EPOCHS, "search.prune": False, "search.starts": [{"lr": one} for one in rates]}
    options = {"trials": len(rates), "concurrent": CORES, "progress": False, "out": folder, "overrides": overrides}
    trials = rn.tune(
        {"lr": tune.choice(rates)}, model=Lit, data=loaders(), metric="val_loss", mode="min", **options
    ).trials
    assert sorted(trials.lr[trials.status == "completed"]) == rates
    print(f"{len(rates)} trials of {trials.seconds.median():.1f} s")


def main(trials: str = "20", way: str = "") -> None:
    ways, seconds = {"ours": with_ours, "recipe": with_the_recipe}, {}
    if way:
        with tempfile.TemporaryDirectory() as folder:
            return ways[way](np.geomspace(1e-4, 1e-2, int(trials)).tolist(), folder)
    for name in ways:  # Each in a process of its own, so that neither finds the other's imports.
        started = time.monotonic()
        subprocess.run([sys.executable, __file__, trials, name], check=True)
        seconds[name] = time.monotonic() - started
        print(f"{name}: {seconds[name]:.0f} s", flush=True)
    print(f"ratio: {seconds['ours'] / seconds['recipe']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
