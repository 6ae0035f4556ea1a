"""Callbacks that hold a search's first trial back, so that what runs beside it can be seen."""

import json
import time
from pathlib import Path

import ray
import torch

from raytrain_neuro import Callback


def until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_first(loop):
    return loop.config.train.base_lr == 0.02


class Crowded(Callback):
    """Logs each step. The first trial runs out of memory once, when another has taken a step."""

    def __init__(self, folder):
        self.log, self.started, self.failed = (Path(folder) / name for name in ("steps.jsonl", "started", "failed"))

    def on_start(self, loop):
        if is_first(loop):
            self.started.touch()
        until(self.started.exists)

    def on_step(self, loop):
        if is_first(loop) and not self.failed.exists():
            until(self.log.exists)
            self.failed.touch()
            raise torch.OutOfMemoryError("CUDA out of memory")
        share = ray.util.placement_group_table(ray.util.get_current_placement_group())["bundles"][0]["GPU"]
        with self.log.open("a") as file:
            print(json.dumps({"first": is_first(loop), "gpus": ray.get_gpu_ids(), "share": share}), file=file)


class Last(Callback):
    """The first trial goes on only when the other's two GPUs have been taken and given back."""

    def on_start(self, loop):
        if is_first(loop) and loop.is_main:
            until(lambda: not ray.available_resources().get("GPU"))
            until(lambda: ray.available_resources().get("GPU") == 2)
