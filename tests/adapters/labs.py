"""What a lab might bring: its data, a loop, and a way to run either without Ray."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrain_neuro as rn
from tests.local_run import local_run, new_run

SCORED = {"metric": "val_loss", "mode": "min"}


def datasets(rows=96):
    inputs = torch.randn(rows + 32, 4, generator=torch.Generator().manual_seed(1))
    targets = inputs.sum(1, keepdim=True)
    return TensorDataset(inputs[:rows], targets[:rows]), TensorDataset(inputs[rows:], targets[rows:])


class Net(nn.Sequential):
    def __init__(self, width=8):
        super().__init__(nn.Linear(4, width), nn.Dropout(0.1), nn.Tanh(), nn.Linear(width, 1))


def fit(config):
    (train, val), model = datasets(), Net()
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    for _ in range(rn.register_for_checkpointing(model, optimizer), 4):
        model.train()
        for inputs, targets in DataLoader(train, 16, shuffle=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
        yield {"val_loss": nn.functional.mse_loss(model.eval()(val.tensors[0]), val.tensors[1])}


def started(out, space, *, epochs=4, overrides=None, **options):
    return new_run(out, space, overrides=({"train.epochs": epochs} if epochs else {}) | (overrides or {}), **options)


def tuned(out, space, trials=({},), *, epochs=4, overrides=None, **options):
    overrides = ({"train.epochs": epochs} if epochs else {}) | (overrides or {})
    return local_run(out, space, trials, overrides=overrides, **options)
