"""A small regression task that exercises the whole loop in milliseconds."""

import os
import time

import numpy as np
import torch
from torch import nn

from raytrain_neuro import Loss, Mean, Phase, Section, Source, Task, TaskConfig
from raytrain_neuro.data.config import DataConfig


class ToyData(DataConfig):
    train_rows: list[int] = [21, 13, 2]  # noqa: RUF012
    val_rows: list[int] = [5, 3, 0]  # noqa: RUF012


class ToyModel(Section):
    width: int = 8
    dropout: float = 0.0
    batch_norm: bool = False
    penalty: float = 1e-3
    step_seconds: float = 0.0
    fault: str = "none"
    fault_epoch: int = 0


class ToyConfig(TaskConfig):
    data: ToyData = ToyData()
    model: ToyModel = ToyModel()


class Network(nn.Module):
    def __init__(self, config, sessions):
        super().__init__()
        norm = nn.BatchNorm1d(config.width) if config.batch_norm else nn.Identity()
        self.core = nn.Sequential(nn.Linear(4, config.width), norm, nn.Tanh(), nn.Dropout(config.dropout))
        self.heads = nn.ModuleList(nn.Linear(config.width, 1) for _ in sessions)

    def forward(self, batch):
        return self.heads[batch.session.index](self.core(batch["x"].to(batch.dtype))).squeeze(1)


class ToyTask(Task):
    Config = ToyConfig
    objectives = {"error": "min", "fit": "max"}  # noqa: RUF012

    @classmethod
    def sources(cls, data, config):
        return [Source(f"s{number}", options={"number": number}) for number in range(len(config.data.train_rows))]

    @classmethod
    def read(cls, source, config, writer):
        number = source.options["number"]
        random = np.random.default_rng(number)
        held = config.data.val_rows[number]
        for split, rows in (("train", config.data.train_rows[number]), ("val", held), ("test", held)):
            x = random.normal(size=(rows, 4))
            writer.add(split, x=x, y=x[:, 0] - x[:, 1] * (number + 1) / 2)

    def build_model(self):
        return Network(self.config.model, self.sessions)

    def phases(self, model):
        settings = self.config.model

        def loss(batch):
            time.sleep(settings.step_seconds)
            kept = torch.from_numpy(batch.uniform("kept") < 0.8).to(batch.device)
            total = ((model(batch) - batch["y"].to(batch.dtype)).square() * kept).sum()
            if batch.epoch >= settings.fault_epoch:
                total = misbehave(settings.fault, total, batch)
            return Loss(total, int(kept.sum()))

        def penalty(sessions):
            return {"size": settings.penalty * model.core[0].weight.square().sum()}

        train = self.config.train
        return [Phase(torch.optim.AdamW(model.parameters(), lr=train.base_lr, weight_decay=0.01), loss, penalty)]

    def metrics(self, session):
        return {"error": Mean(), "fit": Mean()}

    def examine(self, model, batch, metrics):
        error = (model(batch) - batch["y"]).square()
        metrics["error"].update(error)
        metrics["fit"].update(1 - error)

    def baselines(self, data):
        return {"zero": lambda batch: torch.zeros_like(batch["y"])}

    def session_modules(self, model, session):
        return [model.heads[session.index]]

    def predict(self, model, batch):
        return {"y": model(batch)}


def misbehave(fault, total, batch):
    if fault == "raise" or (fault == "raise_on_one_rank" and batch.indices.start > 0):
        raise RuntimeError("the toy broke")
    if fault == "memory":
        torch.empty(2**50)
    if fault == "die":
        os._exit(1)
    return total * float("nan") if fault == "nan" else total
