"""A lab's own trainer: decode a hand's velocity from spike counts, with one input layer a session.

raytrain-neuro tune --space examples/own_task.yaml [--data FILE.npz ...]
"""

import numpy as np
import torch
from torch import nn

from raytrain_neuro import Loss, Mean, Phase, Section, Source, Task, TaskConfig


class ModelConfig(Section):
    width: int = 32


class DecoderConfig(TaskConfig):
    model: ModelConfig = ModelConfig()


class Decoder(nn.Module):
    def __init__(self, units: list[int], width: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(nn.Linear(count, width) for count in units)
        self.shared = nn.Sequential(nn.GELU(), nn.Linear(width, 2))

    def forward(self, counts: torch.Tensor, session: int) -> torch.Tensor:
        return self.shared(self.inputs[session](counts.sqrt()))


def simulate(seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    velocity, tuning = random.normal(size=(600, 2)), random.normal(size=(2, 30 + 10 * seed))
    return {"counts": random.poisson(np.exp(0.4 * velocity @ tuning)), "velocity": velocity}


class DecoderTask(Task):
    Config = DecoderConfig
    objectives = {"error": "min"}

    @classmethod
    def sources(cls, data, config):
        files = [Source(path.stem, files=(path,)) for path in data]
        return files or [Source(f"simulated-{seed}", options={"seed": seed}) for seed in range(3)]

    @classmethod
    def read(cls, source, config, writer):
        arrays = np.load(source.files[0]) if source.files else simulate(source.options["seed"])
        counts, velocity = arrays["counts"], arrays["velocity"]
        writer.info["units"] = counts.shape[1]
        held = np.array([config.data.val_fraction + config.data.test_fraction, config.data.test_fraction])
        parts = np.split(np.arange(len(counts)), np.round((1 - held) * len(counts)).astype(int))
        for split, rows in zip(("train", "val", "test"), parts, strict=True):
            writer.add(split, counts=counts[rows], velocity=velocity[rows])

    def build_model(self):
        return Decoder([session.info["units"] for session in self.sessions], self.config.model.width)

    def errors(self, model, batch):
        guess = model(batch["counts"].to(batch.dtype), batch.session.index)
        return (guess - batch["velocity"].to(batch.dtype)).square()

    def phases(self, model):
        optimiser = torch.optim.AdamW(model.parameters(), lr=self.config.train.base_lr)
        return [Phase(optimiser, lambda batch: Loss(self.errors(model, batch).sum(), 2 * len(batch)))]

    def metrics(self, session):
        return {"error": Mean()}

    def examine(self, model, batch, metrics):
        metrics["error"].update(self.errors(model, batch))
