"""A lab's own task: decode a signal from spike counts, with one input layer a session.

raytrain-neuro tune --space examples/own_task.yaml [--data RECORDINGS --set data.signals=cursor/vel]
"""

import torch
from torch import nn

from raytrain_neuro import Loss, Mean, Phase, Section, SpikeTask, SpikeTaskConfig


class ModelConfig(Section):
    width: int = 32


class DecoderConfig(SpikeTaskConfig):
    model: ModelConfig = ModelConfig()


class Decoder(nn.Module):
    def __init__(self, units: list[int], width: int, outputs: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(nn.Conv1d(count, width, 9, padding="same") for count in units)
        self.shared = nn.Sequential(nn.GELU(), nn.Linear(width, outputs))

    def forward(self, counts: torch.Tensor, session: int) -> torch.Tensor:
        return self.shared(self.inputs[session](counts.sqrt().mT).mT)


class DecoderTask(SpikeTask):
    Config = DecoderConfig
    objectives = {"error": "min"}

    def build_model(self):
        units = [len(session.info["unit_ids"]) for session in self.sessions]
        (outputs,) = self.sessions[0].columns[self.config.data.signals[0]].shape or (1,)
        return Decoder(units, self.config.model.width, outputs)

    def errors(self, model, batch):
        guess = model(batch["counts"].to(batch.dtype), batch.session.index)
        difference = guess - batch[self.config.data.signals[0]].view_as(guess)
        return difference[~difference.isnan()].square()  # A signal is NaN where it wasn't measured.

    def phases(self, model):
        def loss(batch):
            errors = self.errors(model, batch)
            return Loss(errors.sum(), len(errors))

        return [Phase(torch.optim.AdamW(model.parameters(), lr=self.config.train.base_lr), loss)]

    def metrics(self, session):
        return {"error": Mean()}

    def examine(self, model, batch, metrics):
        metrics["error"].update(self.errors(model, batch))
