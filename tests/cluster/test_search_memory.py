"""What a resumed search remembers. These import Ray's classes, but start no cluster."""

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from raytrain_neuro.cluster.tuning import RunASHA, RunSearcher
from raytrain_neuro.commands.resolution import resolve
from raytrain_neuro.config.load import load_space
from raytrain_neuro.search.study import Study
from tests.local_run import finish, local_run, new_run, open_trial, request_for
from tests.loops import TOY, tiny


def remembered(run):
    records = run.files.trial_records()
    curves = {number: [row for row in rows if "best" in row] for number, rows in run.files.histories(records).items()}
    return records, curves, Study(run.stored_space, run.objective, {one.number: one for one in records}, curves)


def asha(run):
    scheduler = RunASHA(run.stored_space, run.objective.direction, remembered(run)[1], {})
    return lambda number, progress, error: scheduler.decide(number, {"progress": progress, "best": error})


def test_a_new_searcher_has_the_history_and_hands_out_unfinished_trials_first(tmp_path):
    run = local_run(tmp_path, TOY, trials=[{}], overrides={"search.trials": 5})
    finish(run, open_trial(run, {"train.base_lr": 1e-3}), prune_after=2)
    open_trial(run, {"train.base_lr": 2e-3}).advance()
    study = remembered(run)[2]
    trials = study.optuna.trials
    assert [trial.state for trial in trials] == [TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING]
    assert trials[0].value == run.trials.objective[0] and len(trials[1].intermediate_values) == 2
    searcher = RunSearcher(study, [], 5, lambda: False)
    first, *others, last = (searcher.suggest(name) for name in "abcd")
    assert (first, last) == ({"train.base_lr": 2e-3}, "FINISHED") and others[0] != others[1]
    assert [searcher.record_of(name).number for name in "abc"] == [2, 3, 4]

    (tmp_path / "optuna.log").write_bytes(study.journal())
    stored = optuna.load_study(
        study_name=None, storage=JournalStorage(JournalFileBackend(str(tmp_path / "optuna.log")))
    )
    assert [trial.params for trial in stored.trials] == [trial.params for trial in study.optuna.trials]


def test_a_number_whose_record_never_reached_the_store_is_used_again(tmp_path):
    run = local_run(tmp_path, TOY, trials=[{}] * 3)
    run.files.trial(1).path.delete()
    run.files.open_for_writing()
    study = remembered(run)[2]
    searcher = RunSearcher(study, [], 4, lambda: False)
    assert [searcher.suggest(name) for name in "abc"][-1] == "FINISHED"
    assert [searcher.record_of(name).number for name in "ab"] == [1, 3]


def test_asha_keeps_its_rungs_and_waits_for_the_first(tmp_path):
    decision = asha(local_run(tmp_path, TOY, overrides={"search.first_rung": 0.3}))
    assert decision(1, 0.2, 99.0) == "CONTINUE"
    assert decision(1, 0.34, 99.0) == "STOP"
    assert decision(2, 0.34, 0.0) == "CONTINUE"
    assert decision(2, 0.5, 99.0) == "CONTINUE"


@pytest.mark.parametrize(("first", "factor", "later"), [(0.1, 3, 12 / 40), (0.07, 3, 63 / 100), (0.07, 10, 0.7)])
def test_a_validation_that_falls_on_a_rung_is_compared_there(tmp_path, first, factor, later):
    decision = asha(new_run(tmp_path, TOY, overrides={"search.first_rung": first, "search.reduction_factor": factor}))
    for number, last_error in ((1, 1.0), (2, 2.0)):
        assert {decision(number, step / 1000, 5.0) for step in range(1, round(later * 1000))} == {"CONTINUE"}
        assert decision(number, later, last_error) == ("CONTINUE" if number == 1 else "STOP")


def test_the_default_trial_is_never_pruned(tmp_path):
    decision = asha(new_run(tmp_path, TOY))
    assert [decision(n, 0.5, error) for n, error in ((1, 0), (0, 9), (2, 9))] == ["CONTINUE", "CONTINUE", "STOP"]


@pytest.mark.parametrize(("status", "goes_on"), [("pruned", True), ("failed", False)])
def test_a_search_with_no_total_goes_on_only_once_a_trial_has_worked(tmp_path, status, goes_on):
    searcher = RunSearcher(remembered(new_run(tmp_path, TOY))[2], [], 1, lambda: False, open_ended=True)
    assert searcher.suggest("a") and searcher.suggest("b") is None
    searcher.study.tell(searcher.record_of("a").model_copy(update={"status": status}))
    searcher.on_trial_complete("a")
    assert (searcher.suggest("b") != "FINISHED") == goes_on


def test_a_budget_replaces_only_a_built_in_spaces_number_of_trials():
    def total(space, **options):
        return resolve(request_for(space=space, **options), None).trials

    assert total("mtm", time_budget=60) is None
    assert total("mtm") == load_space("mtm").search.trials
    assert total("mtm", time_budget=60, trials=3) == 3
    assert total(tiny("mtm"), time_budget=60) == 2


def test_the_sampler_hears_of_a_running_trials_scores(tmp_path):
    study = remembered(new_run(tmp_path, TOY))[2]
    searcher = RunSearcher(study, [], 5, lambda: False)
    searcher.suggest("a")
    study.report(searcher.record_of("a").number, [{"progress": 0.2}, {"progress": 0.25, "best": 3.0}])
    assert study.optuna.trials[0].intermediate_values == {250: 3.0}


@pytest.mark.parametrize(
    ("overrides", "rungs"),
    [({"search.first_rung": 0.1}, [0.1, 0.3]), ({"search.first_rung": 0.9}, [0.9]), ({"search.prune": False}, [])],
)
def test_no_rung_but_the_first_comes_near_a_trials_end(tmp_path, overrides, rungs):
    run = new_run(tmp_path, TOY, overrides=overrides)
    assert run.stored_space.rungs() == pytest.approx(rungs)
    decision, points = asha(run), [step / 10 for step in range(1, 11)]
    stops = [point for point in points if (decision(0, point, 0.0), decision(1, point, 9.0))[1] == "STOP"]
    assert stops == pytest.approx(rungs)


def test_a_result_that_passes_several_rungs_is_compared_at_the_last_and_none_during_the_warm_up():
    space = load_space(TOY, {"search.first_rung": 0.1, "train.warmup_steps": 5})
    decide = RunASHA(space, "min", {}, {}).decide
    assert decide(1, {"progress": 0.35, "step": 9, "best": 1.0}) == "CONTINUE"
    assert decide(2, {"progress": 0.35, "step": 4, "best": 9.0}) == "CONTINUE"
    assert decide(3, {"progress": 0.35, "step": 9, "best": 9.0}) == "STOP"
    # Its later and better score doesn't count at the first rung, where trial 4 is the best.
    assert decide(1, {"progress": 0.4, "step": 10, "best": 0.1}) == "CONTINUE"
    assert decide(4, {"progress": 0.1, "step": 9, "best": 0.9}) == "CONTINUE"
