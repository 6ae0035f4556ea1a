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


class Diary(Callback):
    def __init__(self):
        self.events = []

    def on_start(self, loop):
        self.events.append(("start", loop.step))

    def on_end(self, loop):
        self.events.append(("end", loop.step))

    def on_exception(self, loop, error):
        self.events.append((type(error).__name__, loop.step))


class RandomEntries:
    def __init__(self, config, mode="neuron"):
        self.ratio, self.mode = config.ratio, mode

    def __call__(self, batch):
        return batch.uniform("mask", *batch["counts"].shape[1:]) < self.ratio, self.mode


class RateNeurons(nn.Module):
    def __init__(self, inputs, classes, config):
        super().__init__()
        self.linear = nn.Linear(inputs, classes)

    def forward(self, frames):
        return sum(self.linear(frame).sigmoid() for frame in frames)
