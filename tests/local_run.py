"""Makes real run folders in this process, without starting Ray."""

from raytrain_neuro.cluster.compute import Compute
from raytrain_neuro.cluster.sessions import without_duplicates
from raytrain_neuro.cluster.worker import Trial
from raytrain_neuro.commands.breakdown import BreakdownCommand, fit_subset
from raytrain_neuro.commands.creation import new_spec
from raytrain_neuro.commands.request import EarlierRuns, Request
from raytrain_neuro.commands.resolution import resolve
from raytrain_neuro.commands.scoring import (
    evaluation_document,
    fresh_seeds,
    score_baselines_on_test,
    score_on_test,
    seed_run,
    validation_baselines,
    write_summary,
)
from raytrain_neuro.data.folders import local_data
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import Store
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.runs.ancestors import lineage_for_folds
from raytrain_neuro.runs.folder import RunFolder, write_json
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.runs.run import last_checkpoint
from raytrain_neuro.runs.spec import RunSpec, write_run
from raytrain_neuro.runs.writer import RunWriter
from raytrain_neuro.search.progress import Progress
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.preparation import local_store


def request_for(space=None, *, kind="tune", **options):
    """From the arguments of `tune`."""
    earlier = {
        name: options.pop(name) for name in ("from_run", "init_from", "warm_start", "trusted") if name in options
    }
    code = {name: options.pop(name, None) for name in ("trainer", "model", "task", "metric", "mode")}
    code = {name: value for name, value in code.items() if value is not None}
    return Request(kind, space, earlier=EarlierRuns(**earlier), code=code, **options)


def prepare_entries(resolved, cache):
    if not resolved.space.has_task:
        return []
    task, config = resolved.space.task_class, resolved.space.config()
    store = local_store(task, config, local_data(resolved.data), cache.local, lineage=resolved.lineage)
    cache.upload()
    return without_duplicates([cache / folder.name for folder in store.folders], print)


def new_run(out, space, **options):
    request, folder = request_for(space, **options), RunFolder(Storage.of(out))
    resolved, command = resolve(request, None), request.command(folder.path, Compute())
    return write_run(folder, new_spec(folder, request, resolved, prepare_entries(resolved, folder.cache), command))


class StoredTrial(Trial):
    """A trial whose every update is stored at once, by its `writer`."""

    def advance(self, interrupted=lambda: False):
        self._store(super().advance(self._store, interrupted))

    def _store(self, update):
        self.writer.update(update)
        if update.record.status == "interrupted":
            self.writer.finish(self.record.number, "interrupted")
        self.writer.flush()


def open_trial(run, params=None, number=None, *, keep_all=True):
    writer, state = RunWriter(run, keep_all=keep_all), None
    if number is None:
        record = TrialRecord(number=len(writer.records), params=run.stored_space.defaults() | (params or {}))
        run.files.trial(record.number).write(record)
    else:
        record, state = writer.records[number], last_checkpoint(run.files.trial(number))
    trial = StoredTrial(RunSpec.of(run), record, state, run.store())
    trial.writer = writer
    return trial


def finish(run, trial, prune_after=None):
    validations = 0
    while trial.record.status == "running" and validations != prune_after:
        trial.advance()
        validations += 1
    status = "pruned" if trial.record.status == "running" else trial.record.status
    record = trial.writer.finish(trial.record.number, status, trial.record.cause)
    trial.writer.flush()
    trial.writer.close()
    assert not trial.writer.error
    return record


def end_at_once(run, status, cause):
    record = open_trial(run).record
    run.files.trial(record.number).write(record.model_copy(update={"status": status, "cause": cause}))


def local_evaluation(run, trial, seeds, folds=None, data=()):
    """What `evaluate` does."""
    entries = [] if folds else run.cache_entries()
    for fold in range(folds or 0):
        config = run.space.config({"data.folds": folds, "data.fold": fold})
        entries += map(
            Storage.of,
            local_store(
                run.space.task_class, config, data, run.files.cache.local, lineage=lineage_for_folds(run)
            ).folders,
        )
    child = seed_run(run, trial, seeds, entries, folds)
    for seed in fresh_seeds(run, trial, seeds, folds):
        finish(child, open_trial(child, seed))
    spec, store = RunSpec.of(child), child.store()

    def scored(_, models):
        return [score_on_test(spec, store, CPU, members) for members in models]

    document = evaluation_document(run, [(trial, child)], seeds, score_baselines_on_test(spec, store), scored)
    return child, write_summary(run, document)


def local_breakdown(run, by, data, *, folds=5, draws=2, window=None, units=None, fitted=None):
    """What `evaluate --by` does. `fitted` gets each job that wasn't stored."""
    command = BreakdownCommand(run, draws, folds, False, False, data, {}, Compute(), Progress(), [by], window, units)
    command._check()
    entries, sessions = [], len(run.record.sessions)
    for fold in range(folds):
        config = run.space.config({"data.folds": folds, "data.fold": fold} | command.settings(by))
        store = local_store(run.space.task_class, config, data, run.files.cache.local, lineage=lineage_for_folds(run))
        entries += store.folders

    def fit(jobs, *arguments):
        for number, (place, subset) in enumerate(jobs):
            yield number, fit_subset(spec, Store(entries[place::sessions]), CPU, subset, *arguments)
            if fitted is not None:
                fitted.append(subset)

    spec = RunSpec.of(run)
    return command.document(by, list(map(Storage.of, entries)), fit)


def local_run(out, space, trials=({},), *, baselines=False, keep_all=True, **options):
    """A run with one finished trial for each dict of searched values."""
    run = new_run(out, space, **options)
    for params in trials:
        finish(run, open_trial(run, params, keep_all=keep_all))
    if baselines:
        write_json(run.files.baselines, validation_baselines(RunSpec.of(run), run.store()))
    return run


def ensemble_of_all(run):
    """The validation scores of the mean of all its trials, and that model as `best_model` would give it."""
    predictor = Predictor.of([(run.task(one.params), run.weights(one)) for one in run.ranking()])
    return predictor.exam(run.store(), "val").score(predictor.module).overall, predictor.task.fitted(predictor.module)


def trained(run, trial=None):
    """A trial's task and network, by default the winner's."""
    trial = trial or run.winner()
    predictor = Predictor.of([(run.task(trial.params), run.weights(trial))])
    return predictor.task, predictor.module


def shared_weights(task, model):
    own = {
        id(one)
        for session in task.sessions
        for part in task.session_modules(model, session)
        for one in part.parameters()
    }
    return {name: one.detach() for name, one in model.named_parameters() if id(one) not in own}
