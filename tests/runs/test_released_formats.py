"""Run folders as each released format stored them. Each has a finished trial, and an interrupted one."""

import shutil
import sys

import pytest

from raytrain_neuro import InputError, load_run, predict, report
from raytrain_neuro.commands.creation import resumed_spec
from raytrain_neuro.commands.resolution import resolve
from raytrain_neuro.commands.resuming import in_run_order
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.runs.spec import write_run
from raytrain_neuro.training.exam import Exam
from tests.local_run import finish, open_trial, prepare_entries, request_for, trained
from tests.loops import TESTS

STORED = sorted(f"{run.parent.name}/{run.name}" for run in (TESTS / "fixtures").glob("format-*/*"))


@pytest.fixture(params=STORED)
def run(request, tmp_path):
    return load_run(shutil.copytree(TESTS / "fixtures" / request.param, tmp_path / "run"))


def test_it_opens_reports_and_predicts(run):
    assert run.trials.status.tolist() == ["completed", "interrupted"]
    assert run.history[run.objective.name].notna().sum() >= 3 and run.baselines
    assert run.best_config["train.epochs"] == 2 and run.best_model().module
    assert next(iter(run.baselines)) in report(run).read_text(encoding="utf-8")
    assert len(predict(run)) == 2 * len(run.record.sessions)


def test_its_weights_still_get_their_score_and_its_checkpoint_resumes(run, cache):
    resolved = resolve(request_for(), run)
    entries = prepare_entries(resolved, Storage.of(cache))
    if run.record.migrated_from and run.stored_space.task == "decode":  # Its splits can't be made again.
        with pytest.raises(InputError, match=r"other.* splits.*prepared data is gone.*train --from-run"):
            in_run_order(run, entries)
        return
    entries = in_run_order(run, entries)
    run = write_run(run.files, resumed_spec(run, resolved, entries))
    store = run.store()
    whole, interrupted = run.files.trial_records()
    task, model = trained(run, whole)
    score = Exam(task, store, "val").score(model).overall[run.objective.score_name]
    assert score == pytest.approx(whole.objective, abs=1e-4)

    trial = open_trial(run, number=1)
    assert 0 < trial.loop.step == interrupted.steps < whole.steps
    # Both trials have the same settings. Another processor may round differently.
    assert finish(run, trial).objective == pytest.approx(whole.objective, abs=0.02)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a notebook's code is pickled for one version of Python")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stored", sorted((TESTS / "fixtures/own-models").glob("*/*")), ids=lambda path: path.name)
def test_a_labs_own_model_still_loads_scores_and_resumes(stored, tmp_path):
    run = load_run(shutil.copytree(stored, tmp_path / "run"), trusted=True)
    whole = run.files.trial_records()[0]
    assert type(run.best_model()).__name__ in ("Net", "Lit", "Ridge") and report(run).exists()
    if run.stored_space.has_task:
        scores = (predictor := run.predictor()).exam(run.store(), "val").score(predictor.module)
        assert scores.overall["d2"] == pytest.approx(whole.objective, abs=1e-4)
    else:
        assert (trial := open_trial(run, number=1)).loop.epoch == 1
        assert finish(run, trial).objective == pytest.approx(whole.objective, rel=1e-4)
