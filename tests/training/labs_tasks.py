"""Tasks as a lab would write them, with nothing beyond the required methods."""

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler

from raytrain_neuro import Loss, Phase, Section, Source, Task, TaskConfig

SCHEDULERS = {
    "none": lambda optimiser, task: None,
    "wrong_way": lambda optimiser, task: lr_scheduler.ReduceLROnPlateau(optimiser),
    "cosine": lambda optimiser, task: lr_scheduler.CosineAnnealingLR(optimiser, task.total_steps),
    "onecycle": lambda optimiser, task: lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=task.total_steps),
    "milestones": lambda optimiser, task: lr_scheduler.MultiStepLR(optimiser, [1, 3]),
    "plateau": lambda optimiser, task: lr_scheduler.ReduceLROnPlateau(optimiser, "max", patience=0, threshold=9),
    "sequential": lambda optimiser, task: lr_scheduler.SequentialLR(
        optimiser, [lr_scheduler.LinearLR(optimiser), lr_scheduler.LambdaLR(optimiser, lambda step: 0.9**step)], [4]
    ),
}


class Model(Section):
    width: int = 4
    scheduler: str = "none"


class Labels(Task):
    """Its network has no `forward`, keeps its sessions' layers by name, and has as many shared layers as sessions."""

    class Config(TaskConfig):
        model: Model = Model()

    objectives = {"auroc": "max", "pearson": "max", "spearman": "max"}  # noqa: RUF012

    @classmethod
    def sources(cls, data, config):
        return [Source(name, arrays={"x": one["x"], "label": one["label"]}) for name, one in data.items()]

    @classmethod
    def read(cls, source, config, writer):
        for split, rows in {"train": slice(120), "val": slice(120, 160), "test": slice(160, None)}.items():
            writer.add(split, **{name: values[rows] for name, values in source.arrays.items()})

    def build_model(self):
        width = self.config.model.width
        inputs = nn.ModuleDict({one.id: nn.Linear(*one.columns["x"].shape, width) for one in self.sessions})
        return nn.ModuleDict(
            {"inputs": inputs, "shared": nn.ModuleList([nn.Linear(width, width), nn.Linear(width, 1)])}
        )

    def predict(self, model, batch):
        hidden = model.shared[0](model.inputs[batch.session.id](batch["x"].to(batch.dtype))).tanh()
        return {"label": model.shared[1](hidden).sigmoid()[:, 0], "embedding": hidden}

    def phases(self, model):
        def loss(batch):
            return Loss((self.predict(model, batch)["label"] - batch["label"]).square().sum(), len(batch))

        optimiser, name = torch.optim.Adam(model.parameters(), self.config.train.base_lr), self.config.model.scheduler
        interval = "epoch" if name == "milestones" else "step"
        return [Phase(optimiser, loss, scheduler=SCHEDULERS[name](optimiser, self), interval=interval)]

    def metrics(self, session):
        return {
            "auroc": torchmetrics.AUROC("binary"),
            "pearson": torchmetrics.PearsonCorrCoef(),
            "spearman": torchmetrics.SpearmanCorrCoef(),
        }


class ThroughAHelper(Labels):
    def examine(self, model, batch, metrics):
        super().examine(model, batch, metrics)


class ReachingIn(Labels):
    def examine(self, model, batch, metrics):
        guesses = Labels.predict(self, model, batch)["label"]
        for name, metric in metrics.items():
            metric.update(guesses, batch["label"].long() if name == "auroc" else batch["label"])


class OwnAuroc(torchmetrics.classification.MulticlassAUROC):
    pass


class Words(Labels):
    classes = ("no", "yes")

    @classmethod
    def read(cls, source, config, writer):
        words = np.array(cls.classes)[source.arrays["label"].astype(int)]
        super().read(Source(source.id, arrays={**source.arrays, "word": words}), config, writer)

    def predict(self, model, batch):
        chance = super().predict(model, batch)["label"]
        return {"word": torch.stack([1 - chance, chance], 1)}

    def phases(self, model):
        def loss(batch):
            logs = self.predict(model, batch)["word"].log()
            return Loss(nn.functional.nll_loss(logs, batch.labels("word", self.classes), reduction="sum"), len(batch))

        groups = [{"params": model.inputs.parameters(), "lr": 0.05}, {"params": model.shared.parameters(), "lr": 0.02}]
        return [Phase(torch.optim.Adam(groups), loss)]

    def metrics(self, session):
        return {"auroc": OwnAuroc(2)}


def labelled(seed, features, strength=2.0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(200, features)).astype(np.float32)
    return {"x": x, "label": (strength * x[:, 0] + random.normal(size=200) > 0).astype(np.float32)}


DATA = {"a": labelled(0, 12), "b": labelled(1, 9)}
