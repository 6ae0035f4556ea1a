"""Makes real run folders in this process, without Ray."""

from raytrain_neuro.results.folder import RunFolder, write_json
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.run import built_model
from raytrain_neuro.results.writer import RunWriter
from raytrain_neuro.runner import evaluation
from raytrain_neuro.runner.baselines import validation_baselines
from raytrain_neuro.runner.creation import new_spec, write_run
from raytrain_neuro.runner.lineage import lineage_for_folds, lineage_of
from raytrain_neuro.runner.request import Request, local_data
from raytrain_neuro.runner.resolution import resolve
from raytrain_neuro.runner.sessions import without_duplicates
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.runner.summary import summarise, write_summary
from raytrain_neuro.runner.trial import Trial, last_checkpoint
from raytrain_neuro.storage import Storage
from raytrain_neuro.training.exam import CPU, Exam
from raytrain_neuro.training.local import local_store
from raytrain_neuro.training.precision import weight_type


def prepare_entries(resolved, cache):
    store = local_store(
        resolved.space.task_class,
        resolved.space.config(),
        local_data(resolved.data),
        cache.local,
        lineage=lineage_of(resolved.space),
    )
    cache.upload()
    return without_duplicates([cache / folder.name for folder in store.folders], print)


def new_run(out, space, **options):
    request = Request(**{"kind": "tune", "space": space, "out": out, **options})
    resolved, folder = resolve(request, None), RunFolder(Storage.of(out))
    return write_run(folder, new_spec(folder, request, resolved, prepare_entries(resolved, folder.cache)))


def open_trial(run, params=None, number=None, *, keep_all=True):
    """A trial whose every update is stored at once, by its `writer`."""
    writer = RunWriter(run, keep_all=keep_all)
    if number is None:
        record, state = (
            TrialRecord(number=len(writer.records), params=run.stored_space.defaults() | (params or {})),
            None,
        )
        run.files.trial(record.number).write(record)
    else:
        record, state = writer.records[number], last_checkpoint(run.files.trial(number))

    def send(update, last):
        writer.update(update)
        if update.record.status == "interrupted":
            writer.finish(record.number, "interrupted")
        writer.flush()

    trial = Trial(RunSpec.of(run), record, state, run.store(), send)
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
    child = evaluation.seed_run(run, trial, seeds, entries, folds)
    for seed in evaluation.fresh_seeds(run, trial, seeds, folds):
        finish(child, open_trial(child, seed))
    spec, store = RunSpec.of(child), child.store()

    def scored(_, models):
        return [evaluation.score_on_test(spec, store, members, CPU) for members in models]

    document = summarise(run, [(trial, child)], seeds, evaluation.score_baselines_on_test(spec, store), scored)
    return child, write_summary(run, document)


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
    task, model = built_model([(run.task(one), run.weights(one)) for one in run.ranking()])
    exam = Exam(task, run.store(), "val", dtype=weight_type(task.config.train.precision))
    return exam.score(model).overall, task.fitted(model)
