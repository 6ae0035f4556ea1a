"""Works out a request's space and data, from its own options and the runs that it names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raytrain_neuro.commands.ensembling import ensembling_space
from raytrain_neuro.commands.request import Request
from raytrain_neuro.commands.resuming import changed_settings, check_same_space
from raytrain_neuro.config import built_in_spaces
from raytrain_neuro.config.keys import dotted
from raytrain_neuro.config.load import load_space, with_overrides
from raytrain_neuro.config.own_code import relocated
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.folders import GivenData, as_list, normalised_data
from raytrain_neuro.data.lineage import Lineage
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import InputError
from raytrain_neuro.runs.ancestors import inherited_leak, new_lineage, stored_lineage
from raytrain_neuro.runs.migration.prepared import resumed_space
from raytrain_neuro.runs.run import Run, load_run

WARM_STARTS = 3


@dataclass(frozen=True)
class ResolvedRequest:
    """What a command will do.

    Attributes:
        lineage: The splits of the runs that it starts from.
        data: None where an earlier run's prepared sessions are to be used as they are.
        trials: The run's total, or None for as many as the time budget allows.
    """

    space: Space
    lineage: Lineage | None
    data: GivenData | None
    earlier: Run | None
    pretrained_run: Run | None
    trials: int | None


def resolve(request: Request, resumed: Run | None) -> ResolvedRequest:
    named = request.earlier
    template = load_run(named.from_run, trusted=named.trusted) if named.from_run else None
    pretrained_run = load_run(named.init_from, trusted=named.trusted) if named.init_from else None
    space = _space(request, template, pretrained_run, resumed)
    searches = [] if resumed else [load_run(run) for run in as_list(named.warm_start)]
    if resumed:
        if resumed.record.kind != request.kind:
            raise InputError(f"{resumed.folder} was made by `{resumed.record.kind}`, so resume it with that.")
        if pretrained_run and str(pretrained_run.folder) != resumed.record.init_from:
            start = resumed.record.init_from or "no other run"
            raise InputError(f"--init-from: {resumed.folder} was started from {start}. Undo that, or start a new run.")
        check_same_space(resumed, space)
        kept = resumed.stored_space.search.model_dump(
            include={"starts"} if "search.trials" in request.settings() else {"starts", "trials"}
        )
        space = replace(space, search=space.search.model_copy(update=kept))
    elif space.values.get("train.freeze_shared") and not pretrained_run:
        raise InputError("train.freeze_shared needs --init-from, or the frozen weights would be random ones.")
    elif searches:
        space = _warm_started(space, searches)
    earlier, data = resumed or template, None
    if space.has_task:
        data = (
            normalised_data(request.data) if request.data is not None or not earlier else earlier_data(earlier, space)
        )
    if resumed:
        lineage = stored_lineage(resumed)
    else:
        if data is None and template and pretrained_run:
            _check_split_for(template, pretrained_run)
        lineage = new_lineage(pretrained_run, [*([template] if template else []), *searches])
    trials = None if _spends_budget(request, space) else space.search.trials
    return ResolvedRequest(
        ensembling_space(space, resumed, request.settings()), lineage, data, earlier, pretrained_run, trials
    )


def _check_split_for(template: Run, pretrained_run: Run) -> None:
    """Prepared sessions can't be split again, so they must have been split with these weights in mind."""
    if str(pretrained_run.folder) not in (str(template.folder), template.record.init_from) or inherited_leak(template):
        raise InputError(
            f"--init-from needs the recordings of {template.folder}, to hold out only what the starting weights "
            "haven't seen. They are no longer where they were, so give them with --data."
        )


def _warm_started(space: Space, runs: Sequence[Run]) -> Space:
    """The runs' best settings follow the defaults: each run's best, then each one's second, and so on."""
    starts = []
    for run in runs:
        if run.stored_space.task != relocated(space).task:
            raise InputError(f"--warm-start: {run.folder} is a {run.stored_space.task} run, not {space.task}.")
        if not (ranking := run.ranking()):
            raise InputError(f"--warm-start: no trial of {run.folder} has a score.")
        best = list({one.original: one for one in ranking}.values())[:WARM_STARTS]
        starts += [(place, space.completed(run.stored_space.values | one.params)) for place, one in enumerate(best)]
    ordered = [values for _, values in sorted(starts, key=lambda start: start[0])]
    return replace(space, search=space.search.model_copy(update={"starts": [*ordered, *space.search.starts]}))


def _spends_budget(request: Request, space: Space) -> bool:
    """A built-in space's number of trials is only a guess, so a budget that the user gives replaces it."""
    unstated = isinstance(request.space, Mapping) or str(request.space) in built_in_spaces()
    guessed = unstated and "search.trials" not in request.settings()
    return request.kind == "tune" and guessed and space.search.time_budget is not None


def _space(request: Request, template: Run | None, pretrained_run: Run | None, resumed: Run | None) -> Space:
    settings = request.settings()
    if (request.space or request.code) and template:
        raise InputError("Give --space or --from-run, not both: the run already has its space.")
    if request.space or request.code:
        given = {**request.code, **({} if request.data is None else {"data": request.data})}
        if resumed and resumed.record.migrated_from and not request.needs_python:
            space = resumed_space(resumed, str(request.space), settings)
        else:
            space = load_space(request.space or {}, settings, given=given, budgeted=_budgeted(request, resumed, given))
    elif base := template or resumed or pretrained_run:
        space = replace(base.space, inputs=base.inputs())
        if not space.has_task and request.data is not None:
            raise InputError(f"{base.folder} has its own data. To use other data, give the space and the model too.")
        if base is not resumed:
            space = replace(space, values=space.values | base.winner().params, searched=base.searched_space().searched)
        # A budget belongs to the command that gave it.
        dropped: dict[str, Any] = {"search.time_budget": None}
        if base is not resumed:
            # So do a choice of sessions, once the data is another, and the freezing of its starting weights.
            if "data.sessions" in space.values and (request.data is not None or base is pretrained_run):
                dropped["data.sessions"] = None
            if "train.freeze_shared" in space.values and not (template and pretrained_run):
                dropped["train.freeze_shared"] = False
        space = with_overrides(space, dropped | settings)
    else:
        raise InputError(f"Give --space: a YAML file, or one of {', '.join(built_in_spaces())}.")
    if pretrained_run and (space.own or pretrained_run.stored_space.own):
        raise InputError("--init-from is for our models and for a `Task`. Have your own model load its weights.")
    if pretrained_run and not template:
        space = _shaped_like(pretrained_run, space, settings)
    if request.kind == "train":
        if request.trials not in (None, 1):
            raise InputError("`train` runs one configuration. For more seeds use `evaluate`, and to search use `tune`.")
        return replace(space.pinned(), search=space.search.model_copy(update={"trials": 1, "prune": False}))
    if not space.searched and not (space.own and request.trials == 1):
        raise InputError(f"The space {space.name} has nothing left to search. Use `train` for one configuration.")
    return space


def _budgeted(request: Request, resumed: Run | None, given: Mapping[str, Any]) -> bool | None:
    """A resumed run keeps the settings that it started with, whether or not it has a budget now."""
    if not resumed:
        return None

    def changes(budgeted: bool) -> int:
        space = load_space(request.space or {}, request.settings(), given=given, budgeted=budgeted)
        return len(changed_settings(resumed, space))

    return min((False, True), key=changes)


def _shaped_like(pretrained_run: Run, space: Space, settings: Mapping[str, Any]) -> Space:
    """The pretrained weights fit only their own network, so its model settings replace the space's."""
    task = pretrained_run.task(pretrained_run.winner().params)
    shape = space.task_class.pretrained_settings(task)
    if pretrained_run.stored_space.task == relocated(space).task:
        values = dotted(task.config).items()
        shape = {key: one for key, one in values if key.startswith("model.") and not key.endswith("dropout")} | shape
    elif not shape:
        kind = pretrained_run.stored_space.task
        raise InputError(f"--init-from: {pretrained_run.folder} is a {kind} run, which {space.task} can't use.")
    return with_overrides(space, {key: value for key, value in shape.items() if key not in settings})


def earlier_data(run: Run, space: Space) -> list[Storage] | None:
    """The run's own paths, to be read and checked again. If they are gone, its prepared sessions will do."""
    paths = None if run.record.data is None else [Storage.of(path) for path in run.record.data]
    if paths is not None and all(path.glob() for path in paths):
        return paths
    same = all(space.values[key] == value for key, value in run.stored_space.values.items() if key.startswith("data."))
    if same and run.prepared():
        return None
    raise InputError(f"The recordings of {run.folder} are no longer where they were. Give them with --data.")
