"""The toy task with ensembles that always beat a single model."""

import os

from tests.toy import ToyTask

# A signal that the process sends itself while it chooses an ensemble.
SIGNAL_VARIABLE = "TOY_SIGNAL_WHILE_CHOOSING"


class AveragedToyTask(ToyTask):
    def examine(self, model, batch, metrics):
        members = len(getattr(model, "members", [model]))
        if members > 1 and (number := os.environ.get(SIGNAL_VARIABLE)):
            os.kill(os.getpid(), int(number))
        super().examine(lambda batch: batch["y"] + (model(batch) - batch["y"]) / members**2, batch, metrics)
