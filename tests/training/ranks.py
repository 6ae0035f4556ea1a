"""One rank of test_workers.py: trains each case on three ranks, then on two."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.collective import ProcessGroup
from tests.loops import TESTS, TOY, make_loop, tiny
from tests.training.labs_tasks import DATA

EXACT = {
    "train.precision": "float64",
    "train.epochs": 100,
    "train.validate_every_steps": 50,
    "train.validate_untrained": False,
    "train.batch_size": 7,
}
# The toy has a session of two rows, and two validation batches for three ranks.
CASES = {
    "toy": (TOY, EXACT),
    "toy_rounds": (TOY, EXACT | {"train.batches_per_step": "round", "train.session_schedule": "round_robin"}),
    "mtm": (tiny("mtm"), EXACT | {"model.forecast_dropout": 0, "model.dropout": 0}),
    "toy_owned": (
        TOY,
        EXACT | {"train.batches_per_step": 3, "data.train_rows": [21, 19, 23, 20], "data.val_rows": [5, 3, 0, 9]},
    ),
    "mtm_owned": (
        tiny("mtm"),
        EXACT | {"model.forecast_dropout": 0, "model.dropout": 0, "train.batches_per_step": "round"},
    ),
    "vision": (tiny("vision"), EXACT | {"model.dropout": 0, "model.batch_norm": False}),
    "cells": (tiny("cells"), EXACT | {"model.dropout": 0, "model.batch_norm": False}),
    "gathered_metrics": (TESTS / "training/labs_tasks.yaml", EXACT, DATA),
    "snn": (tiny("snn"), EXACT),
}


def until(loop, step):
    while loop.step < step:
        loop.advance(pause=lambda: True)
    return loop


def main(folder, cache, rank):
    results = {}
    for ranks in (3, 2):
        if rank >= ranks:
            break
        dist.init_process_group("gloo", init_method=f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
        for name, case in CASES.items():
            loop = until(make_loop(cache, *case, collective=ProcessGroup()), 23)
            state = loop.state_dict()
            if rank == 0:
                (folder / f"{name}-{ranks}.safetensors").write_bytes(checkpoint.dumps(state))
            results[f"{name}-{ranks}"] = until(loop, 50).history[-1]
        settings = {"model.batch_norm": True, "data.train_rows": [24, 24, 24], "train.batch_size": 12}
        loop = make_loop(cache, TOY, settings, collective=ProcessGroup()).run()
        results[f"norm-{ranks}"] = loop.collective.gather(loop.model.core[1].running_mean.tolist())
        settings = {"train.precision": "fp16", "data.train_rows": [2], "data.val_rows": [2]}
        loop = make_loop(cache, TOY, settings, collective=ProcessGroup()).run()
        results[f"fp16-{ranks}"] = loop.collective.gather(loop.model.heads[0].weight.tolist())
        dist.destroy_process_group()
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
