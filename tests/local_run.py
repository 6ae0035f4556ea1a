"""Makes real run folders in this process, without Ray."""

from raytrain_neuro.runner.baselines import write_baselines
from raytrain_neuro.runner.creation import create_run
from raytrain_neuro.results.folder import RunFolder
from raytrain_neuro.runner.resolution import resolve
from raytrain_neuro.runner.trial import RecordedTrial
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.runner.request import Request
from raytrain_neuro.results.source_copy import own_files, save_files
from raytrain_neuro.training.local import local_store


def new_run(out, space, **options):
    request = Request(**{"kind": "tune", "space": space, "out": out, **options})
    resolved, folder = resolve(request, None), RunFolder(out)
    save_files(own_files(resolved.space), folder.source)
    store = local_store(resolved.space.task_class, resolved.space.config(), resolved.data, folder.cache)
    return create_run(folder, request, resolved, store.folders)


def open_trial(run, params=None, number=None):
    if number is None:
        number = len(run.files.trial_records())
        run.files.trial(number).write(TrialRecord(number=number, params=run.stored_space.defaults() | (params or {})))
    return RecordedTrial(run, number, run.store())


def finish(run, trial, prune_after=None):
    validations = 0
    while trial.record.status == "running" and validations != prune_after:
        trial.advance()
        validations += 1
    status = "pruned" if trial.record.status == "running" else trial.record.status
    return run.files.trial(trial.record.number).settle(status, trial.record.cause)


def local_run(out, space, trials=({},), *, baselines=False, **options):
    """A run with one finished trial for each dict of searched values."""
    run = new_run(out, space, **options)
    for params in trials:
        finish(run, open_trial(run, params))
    if baselines:
        write_baselines(run)
    return run
