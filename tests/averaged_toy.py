"""The toy task with ensembles, which always beat a single model."""

import os

import torch
from torch import nn

from tests.toy import ToyTask

# A signal that the process sends itself while it chooses an ensemble.
SIGNAL_VARIABLE = "TOY_SIGNAL_WHILE_CHOOSING"


class Average(nn.ModuleList):
    def forward(self, batch):
        return batch["y"] + (torch.stack([one(batch) for one in self]).mean(0) - batch["y"]) / len(self) ** 2


class AveragedToyTask(ToyTask):
    def ensemble(self, models):
        if number := os.environ.get(SIGNAL_VARIABLE):
            os.kill(os.getpid(), int(number))
        return Average(models)
