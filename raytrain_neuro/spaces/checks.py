"""Refuses, before anything starts, a space whose trials would fail or couldn't be compared."""

import itertools

from raytrain_neuro.errors import InputError
from raytrain_neuro.spaces.keys import dotted
from raytrain_neuro.spaces.own_code import references
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.training.objective import Objective
from raytrain_neuro.training.plugins import import_named


def check_space(space: Space) -> None:
    extremes = {key: dimension.extremes() for key, dimension in space.searched.items()}
    for key in extremes:
        if key.startswith(("data.", "exam.")):
            raise InputError(
                f"{key} can't be searched: it changes the validation exam, so the trials' scores couldn't be "
                "compared. Give it one value, and compare values in separate runs."
            )
        if any(isinstance(dotted(space.config({key: value}))[key], dict) for value in extremes[key]):
            raise InputError(f"{key} can't be searched: it names your own code. Compare classes in separate runs.")
    # Pairs catch settings that constrain each other, such as a width and a number of heads.
    for size in (1, 2):
        for chosen in itertools.combinations(extremes, size):
            for values in itertools.islice(itertools.product(*(extremes[key] for key in chosen)), 200):
                space.config(dict(zip(chosen, values, strict=True)))
    task = space.task_class
    task.check_search(extremes, space.config())
    task.check_objective(space.objective.score_name, space.config())
    for monitor in filter(None, extremes.get("train.monitor", [space.values["train.monitor"]])):
        task.check_objective(Objective.of(task, monitor, key="train.monitor").score_name, space.config())
    for reference in references(space):
        import_named(reference)
