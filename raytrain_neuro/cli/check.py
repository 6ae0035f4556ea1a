"""Prints what `check` finds."""

import json
from typing import Any

import torch
from rich.console import Console

from raytrain_neuro.commands.check import check_tasks, chosen_device
from raytrain_neuro.messages import RunError, count, printable, size
from raytrain_neuro.tasks import BUILT_IN


def _lines(task: str, found: dict[str, Any]) -> list[str]:
    lines = [task]
    for precision, one in found["precisions"].items():
        speed = (
            f"{one['samples_per_second']:,.0f} samples/s, peak {size(one['peak_bytes'])}, " if "values" in one else ""
        )
        lines.append(f"  {precision}: {speed}{'; '.join(one['problems']) or 'agrees and resumes'}")
    rates = [f"{rate:,.0f} with {count(trials, 'trial')}" for trials, rate in found["together"].items()]
    return [*lines, f"  samples/s in all: {', '.join(rates)}"] if rates else lines


def run_check(device_name: str, console: Console, *, as_json: bool) -> None:
    device = chosen_device(device_name)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    tasks = {}
    if not as_json:
        console.print(f"Checking torch {torch.__version__} on {name}, which takes a few minutes.")
    for task, found in check_tasks(list(BUILT_IN), device):
        tasks[task] = found
        for line in [] if as_json else _lines(task, found):
            console.print(printable(line), soft_wrap=True)
    failed = [task for task, found in tasks.items() if any(one["problems"] for one in found["precisions"].values())]
    if as_json:
        print(json.dumps({"torch": torch.__version__, "device": name, "passed": not failed, "tasks": tasks}, indent=1))
    if failed:
        raise RunError(f"The check failed for {', '.join(failed)}.")
