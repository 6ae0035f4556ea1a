"""Refuses, before anything starts, a space whose trials would fail or couldn't be compared."""

import itertools

from raytrain_neuro.errors import InputError, suggest
from raytrain_neuro.spaces.keys import dotted
from raytrain_neuro.spaces.own_code import references
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.training.objective import Objective
from raytrain_neuro.training.plugins import import_named
from raytrain_neuro.training.task import Task


def check_space(space: Space) -> None:
    extremes = {key: dimension.extremes() for key, dimension in space.searched.items()}
    for key, dimension in space.searched.items():
        for other in dimension.when:
            if other not in space.values:
                raise InputError(f"{key}: there is no key {other} for its `when`. {suggest(other, space.values)}")
            if other in space.searched and (space.searched[other].when or space.searched[other].choices is None):
                raise InputError(
                    f"{key}: its `when` needs {other} to be fixed, or choices with no `when` of their own."
                )
        for limit in dimension.limits or ():
            space.config({key: int(limit) if dimension.integer else limit})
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
    for key in {key for start in space.search.starts for key in start} - space.values.keys():
        raise InputError(f"search.starts: there is no key {key}. Write each in full. {suggest(key, space.values)}")
    task = space.task_class
    if space.search.ensemble is True and task.ensemble is Task.ensemble:
        raise InputError(f"search.ensemble: the models of the task {space.task} can't be averaged.")
    task.check_search(extremes, space.config())
    task.check_objective(space.objective.score_name, space.config())
    for monitor in filter(None, extremes.get("train.monitor", [space.values["train.monitor"]])):
        task.check_objective(Objective.of(task, monitor, key="train.monitor").score_name, space.config())
    for reference in references(space):
        import_named(reference)
