import threading

from raytrain_neuro.cluster.worker import Trial
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import StorageError
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.runs.spec import RunSpec
from raytrain_neuro.runs.writer import RunWriter
from tests.local_run import new_run
from tests.loops import TOY


def train(run, writer):
    record = TrialRecord(number=0, params=run.stored_space.defaults())
    trial = Trial(RunSpec.of(run), record, None, run.store())
    while trial.record.status == "running":
        writer.update(trial.advance(writer.update))
    writer.finish(0, "completed")


def test_a_store_that_hangs_holds_up_no_training_and_is_spared_the_old_checkpoints(place, monkeypatch):
    run = new_run(str(place), TOY, overrides={"train.checkpoint_every_steps": 1})
    stored, written, answering, write = [], [], threading.Event(), Storage.write_bytes
    RunSpec.of(run).task()  # This writes the task's source, to import it.
    writer = RunWriter(run, on_stored=stored.append)
    monkeypatch.setattr(
        Storage,
        "write_bytes",
        lambda file, content: (answering.wait(), written.append(file.name), write(file, content)),
    )
    train(run, writer)
    assert not stored and not writer.flush(0.1)
    answering.set()
    assert writer.flush() and not writer.error
    assert stored == run.files.trial_records() and len(run.history) == 6 and run.weights(run.winner())
    assert sum(name.startswith("state-") for name in written) <= 1 and not run.files.trial(0).states()


def test_a_write_that_lands_late_does_not_undo_a_finished_trial(s3):
    run = new_run(f"{s3.url}/late", TOY)
    train(run, writer := RunWriter(run))
    writer.flush()
    run.files.trial(0).write(TrialRecord(number=0, params={}))
    run.files.trial(0).history_file.write_bytes(b"{}\n")
    assert run.trials.status.tolist() == ["completed"] and len(run.history) == 6


def test_an_object_store_is_tried_again(s3, monkeypatch):
    run, write = new_run(f"{s3.url}/flaky", TOY), Storage.write_bytes
    failures = [StorageError(f"{run.folder} can't be written: 503")] * 2

    def flaky(file, content):
        if failures:
            raise failures.pop()
        write(file, content)

    writer = RunWriter(run)
    monkeypatch.setattr(Storage, "write_bytes", flaky)
    train(run, writer)
    assert writer.flush() and not writer.error and run.trials.status.tolist() == ["completed"]
