"""Lets a run of an earlier format go on with the space and the data that it had."""

from collections.abc import Mapping
from typing import Any

from raytrain_neuro.config.load import load_space
from raytrain_neuro.config.own_code import possible_references, references, relocated
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.folders import GivenData
from raytrain_neuro.data.storage import PathLike
from raytrain_neuro.runs.run import Run


def resumed_space(run: Run, name: PathLike, settings: Mapping[str, Any]) -> Space:
    """What `--space` means for a run that is resumed. For one of an earlier format, it means what it did then."""
    space, stored = load_space(name, settings), run.stored_space
    same = run.record.migrated_from and (stored.name, stored.task) == (space.name, relocated(space).task)
    # The run's own code is imported only if the command names it too.
    if same and set(possible_references(stored, [])) <= set(references(relocated(space))):
        return load_space(name, settings, stored=stored)
    return space


def keeps_prepared_data(run: Run, data: GivenData | None) -> bool:
    """Whether a run of an earlier format goes on without reading its recordings, which may now give other data."""
    own = isinstance(data, list) and [str(path) for path in data] == run.record.data
    return bool(run.record.migrated_from and own and run.prepared())
