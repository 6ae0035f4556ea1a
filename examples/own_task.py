"""A lab's own task: decode a signal from spike counts, with one input layer a session."""

import torch
from torch import nn
from torchmetrics import MeanSquaredError, R2Score

from raytrain_neuro import Loss, Phase, Section, SpikeTask, SpikeTaskConfig


class ModelConfig(Section):
    width: int = 32


class Decoder(nn.Module):
    def __init__(self, units: list[int], width: int, outputs: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(nn.Conv1d(count, width, 9, padding="same") for count in units)
        self.shared = nn.Sequential(nn.GELU(), nn.Linear(width, outputs))

    def forward(self, counts: torch.Tensor, session: int) -> torch.Tensor:
        return self.shared(self.inputs[session](counts.sqrt().mT).mT)


class DecoderTask(SpikeTask):
    class Config(SpikeTaskConfig):
        model: ModelConfig = ModelConfig()

    objectives = {"error": "min", "r2": "max"}

    def build_model(self):
        (outputs,) = self.sessions[0].columns[self.config.data.signals[0]].shape or (1,)
        return Decoder([len(session.unit_ids) for session in self.sessions], self.config.model.width, outputs)

    def predict(self, model, batch):
        # The output is scored against the column of the same name.
        return {self.config.data.signals[0]: model(batch["counts"].to(batch.dtype), batch.session.index)}

    def phases(self, model):
        def loss(batch):
            ((signal, guess),) = self.predict(model, batch).items()
            truth = batch[signal].view_as(guess)
            errors = (guess - truth)[~truth.isnan()]  # A signal is NaN where it wasn't measured.
            return Loss(errors.square().sum(), len(errors))

        return [Phase(torch.optim.AdamW(model.parameters(), lr=self.config.train.base_lr), loss)]

    def metrics(self, session):
        return {"error": MeanSquaredError(), "r2": R2Score()}
