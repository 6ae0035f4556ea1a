from torch import nn

from raytrain_neuro import Callback


class StopAfter(Callback):
    def __init__(self, steps):
        self.steps, self.seen = steps, 0

    def on_step(self, loop):
        self.seen += 1
        if self.seen == self.steps:
            loop.request_stop()

    def on_report(self, loop, row):
        row["seen"] = self.seen

    def state_dict(self):
        return {"seen": self.seen}


class Silence:
    def __call__(self, batch):
        batch["y"] = batch["y"] * 0


class LinearSpikes(nn.Module):
    def __init__(self, units, config):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(count, count) for count in units)

    def forward(self, counts, hidden, session, mode):
        assert not (counts * hidden).any()
        return self.maps[session](counts * 0.1)
