"""Tunes torch_brain's POYO to decode a signal from spike times: python poyo.py cursor/vel day1.h5 day2.nwb"""

import sys
from copy import copy
from itertools import chain, islice, repeat

import numpy as np
import torch
from ray import tune
from sklearn.metrics import r2_score
from torch_brain import batching, samplers, transforms
from torch_brain.data import Data
from torch_brain.datasets import Dataset, SpikingDatasetMixin
from torch_brain.models import POYO
from torch_brain.utils.stitcher import stitch

import raytrain_neuro as rn

# A trial takes three or four minutes of one core. With a GPU, raise the sizes and the steps.
SPACE = {"lr": tune.loguniform(8e-4, 2.5e-3), "decay": tune.loguniform(0.01, 0.5), "dropout": tune.uniform(0, 0.2)}
SPACE |= {"dim": tune.choice([32, 64]), "depth": 1, "latents": 4, "batch_size": 16, "steps": 400, "epochs": 10}


class Sessions(SpikingDatasetMixin, Dataset):
    """The recordings in memory, with the exam's splits."""

    def __init__(self, files, target):
        self.target, self.whole, self.inputs = target, {}, {}
        for recording in rn.read(files, targets=target):
            data = self.whole[recording.id] = recording.to_torch_brain()
            data.units.id = np.char.add(f"{recording.id}/", data.units.id)
            data.target.values = data.target.values.reshape(len(data.target), -1)
            data.target.clock = data.target.timestamps.copy()  # A window's own timestamps start from 0.
            used = {key: getattr(data, key) for key in ("session", "units", "spikes", "target", "domain")}
            self.inputs[recording.id] = Data(**used)  # Slicing the rest would only take time.
        known = np.concatenate([one.target.select_by_interval(one.train_domain).values for one in self.whole.values()])
        self.mean, self.std = known.mean(0), known.std(0)

    @property
    def recording_ids(self):
        return sorted(self.whole)

    def get_recording(self, recording_id, _namespace=""):
        return self.inputs[recording_id]

    def get_sampling_intervals(self, split):
        return {name: getattr(one, f"{split}_domain") for name, one in self.whole.items()}


def batches(model, dataset, sampler, size, *augmentations):
    def tokenize(data):
        times, values, pad = data.target.timestamps, (data.target.values - dataset.mean) / dataset.std, batching.pad8
        inputs = model.tokenize(data) | {"output_timestamps": pad(times)}
        return inputs, pad(values), pad(data.target.clock), batching.track_mask8(times)

    dataset = copy(dataset)
    dataset.transform = transforms.Compose([*augmentations, tokenize])
    return torch.utils.data.DataLoader(dataset, size, sampler=sampler, collate_fn=batching.collate)


@torch.no_grad()
def predict(model, dataset, splits=("valid", "test")):
    """Each session's times, and values in the target's own units, as `rn.score` takes them."""
    model.eval()
    for name in (predictions := dict.fromkeys(dataset.recording_ids)):
        parts = []
        for split in splits:
            spans = {name: dataset.get_sampling_intervals(split)[name].dilate(0.5)}  # The splits are 2 s apart.
            sampler = samplers.SequentialFixedWindowSampler(sampling_intervals=spans, window_length=1.0, step=0.5)
            parts += [(clock[mask], model(**x)[mask]) for x, _, clock, mask in batches(model, dataset, sampler, 32)]
        times, values = stitch(*map(torch.cat, zip(*parts, strict=True)))
        predictions[name] = {"timestamps": times.numpy(), dataset.target: values.numpy() * dataset.std + dataset.mean}
    return predictions


def fit(config):
    dataset = Sessions(config["files"], config["target"])
    model = POYO(
        sequence_length=1.0, latent_step=0.125, num_latents_per_step=config["latents"], dim_out=len(dataset.mean),
        dim=config["dim"], depth=config["depth"], dim_head=16, self_heads=2, t_min=0.1, t_max=4.0,
        ffn_dropout=config["dropout"], lin_dropout=config["dropout"],
    )  # fmt: skip
    model.init_vocabs(dataset)
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"], weight_decay=config["decay"], fused=True)
    steps, spans = config["epochs"] * config["steps"], dataset.get_sampling_intervals("train")
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, config["lr"], total_steps=steps, pct_start=0.1)
    sampler = samplers.RandomFixedWindowSampler(sampling_intervals=spans, window_length=1.0)
    dropout = transforms.UnitDropout(min_units=30, seed=np.random.randint(2**31))
    loader = chain.from_iterable(repeat(batches(model, dataset, sampler, config["batch_size"], dropout)))
    for _ in range(rn.register_for_checkpointing(model, optimizer, scheduler), config["epochs"]):
        model.train()
        for inputs, values, _, mask in islice(loader, config["steps"]):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(**inputs)[mask], values[mask]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        made = predict(model, dataset, ["valid"])
        true = {name: one.target.select_by_interval(one.valid_domain).values for name, one in dataset.whole.items()}
        yield {"val_r2": float(np.mean([r2_score(true[name], made[name][dataset.target]) for name in made]))}


if __name__ == "__main__":
    target, *files = sys.argv[1:]
    space, overrides = SPACE | {"files": files, "target": target}, {"train.epochs": SPACE["epochs"]}
    run = rn.tune(space, trainer=fit, metric="val_r2", mode="max", trials=8, overrides=overrides)
    predictions = predict(run.best_model(), Sessions(files, target))
    print(rn.score(predictions, data=files, overrides={"data.targets": target}, out=run).result)
