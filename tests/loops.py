"""Builds Ray-free loops from space files."""

from pathlib import Path

import torch

from raytrain_neuro.config.load import load_space
from raytrain_neuro.training.loop import local_loop

TESTS = Path(__file__).parent
TOY = TESTS / "toy.yaml"


def tiny(task):
    return TESTS / "tiny" / f"{task}.yaml"


def make_loop(cache, space=TOY, settings=None, data=(), **options):
    space = load_space(space, settings)
    data = data if isinstance(data, dict) else list(data)
    return local_loop(space.task_class, space.config(), data, cache, objective=space.search.objective, **options)


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
