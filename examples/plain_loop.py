"""Tunes a plain GRU and its augmenting Dataset: python plain_loop.py position day1.nwb"""

import sys

import torch
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, Dataset

import raytrain_neuro as rn


class DroppedUnits(Dataset):
    """Silences some units of each window."""

    def __init__(self, windows, share):
        self.windows, self.share = windows, share

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        counts, target = self.windows[index]
        return counts * (torch.rand(counts.shape[1]) > self.share), target


class Decoder(nn.Module):
    def __init__(self, units, width, mean, std):
        super().__init__()
        self.gru = nn.GRU(units, width, batch_first=True, bidirectional=True)
        self.readout = nn.Linear(2 * width, len(mean))
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, counts):
        return self.readout(self.gru(counts.sqrt())[0]) * self.std + self.mean


def fit(config):
    train, val, _ = rn.read(config["file"], targets=config["target"])[0].datasets()
    counts, targets = next(iter(DataLoader(train, len(train))))
    model = Decoder(counts.shape[2], config["width"], targets.mean((0, 1)), targets.std((0, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    loader = DataLoader(DroppedUnits(train, config["dropped"]), config["batch_size"], shuffle=True)
    for _ in range(rn.register_for_checkpointing(model, optimizer), 20):  # Added. Without it, this is range(20).
        model.train()
        for counts, target in loader:
            optimizer.zero_grad()
            ((model(counts) - target) / model.std).square().mean().backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            counts, target = next(iter(DataLoader(val, len(val))))
            loss = ((model(counts) - target) / model.std).square().mean()
        yield {"val_loss": loss}  # Added.


if __name__ == "__main__":
    space = {"lr": tune.loguniform(1e-3, 3e-2), "width": tune.choice([32, 64]), "dropped": tune.uniform(0, 0.4)}
    space |= {"batch_size": tune.choice([8, 16]), "target": sys.argv[1], "file": sys.argv[2]}
    run = rn.tune(space, trainer=fit, metric="val_loss", mode="min", trials=12, overrides={"train.epochs": 20})
    print(run.best_config, run.best_model())
