"""Finds a task's class by the name in a space file."""

from raytrain_neuro.messages import InputError, suggest
from raytrain_neuro.training.plugins import import_named
from raytrain_neuro.training.task import Task, can_predict

BUILT_IN = {
    "mtm": "raytrain_neuro.tasks.mtm.task:MtmTask",
    "decode": "raytrain_neuro.tasks.decode.task:DecodeTask",
    "vision": "raytrain_neuro.tasks.vision.task:VisionTask",
    "cells": "raytrain_neuro.tasks.cells.task:CellsTask",
    "snn": "raytrain_neuro.tasks.snn.task:SnnTask",
}
# The same tasks, with a lab's model in place of ours.
WITH_OWN_MODEL = {
    ("decode", "network"): "raytrain_neuro.tasks.decode.own_network:NetworkTask",
    ("decode", "estimator"): "raytrain_neuro.tasks.decode.own_estimator:EstimatorTask",
    ("mtm", "network"): "raytrain_neuro.tasks.mtm.own_network:NetworkTask",
    ("mtm", "estimator"): "raytrain_neuro.tasks.mtm.own_estimator:EstimatorTask",
}


def task_class(name: str, own_model: str | None = None) -> type[Task]:
    if name not in BUILT_IN and ":" not in name:
        raise InputError(f"task: there is no task {name!r}. {suggest(name, BUILT_IN)} Name your own as file.py:Class.")
    task = import_named(WITH_OWN_MODEL.get((name, own_model or "")) or BUILT_IN.get(name, name))
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise InputError(f"task: {name} is not a subclass of raytrain_neuro.Task.")
    unscored = {"predict or examine"} if task.examine is Task.examine and not can_predict(task) else set()
    if missing := sorted(task.__abstractmethods__ | ({"objectives"} - set(dir(task))) | unscored):
        raise InputError(f"task: {name} still needs {', '.join(missing)}.")
    return task
