"""What a resumed search remembers. These import Ray's classes, but start no cluster."""

import pytest
from optuna.trial import TrialState

from raytrain_neuro.cluster.pruning import RunASHA, scheduler_for
from raytrain_neuro.cluster.searcher import RunSearcher
from raytrain_neuro.runner.resolution import resolve
from raytrain_neuro.runner.request import Request
from raytrain_neuro.spaces.load import load_space
from tests.local_run import finish, local_run, new_run, open_trial
from tests.loops import TOY, tiny


def test_a_new_searcher_has_the_history_and_hands_out_unfinished_trials_first(tmp_path):
    run = local_run(tmp_path, TOY, trials=[{}], overrides={"search.trials": 5})
    finish(run, open_trial(run, {"train.base_lr": 1e-3}), prune_after=2)
    open_trial(run, {"train.base_lr": 2e-3}).advance()
    run.files.journal.write_text('{"torn')
    searcher = RunSearcher(run, [], 5, lambda: False)
    remembered = searcher._ot_study.trials
    assert [trial.state for trial in remembered] == [TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING]
    assert remembered[0].value == run.trials.objective[0] and len(remembered[1].intermediate_values) == 2
    assert [searcher.suggest("") for _ in range(4)] == [{"number": 2}, {"number": 3}, {"number": 4}, "FINISHED"]
    assert run.trials["train.base_lr"].nunique() == 5


def test_asha_keeps_its_rungs_and_waits_for_the_first(tmp_path):
    run = local_run(tmp_path, TOY, overrides={"search.first_rung": 0.3})
    asha = RunASHA(run)

    def decision(number, progress, error):
        return asha.on_trial_result(None, None, {"number": number, "progress": progress, "objective": error})

    assert decision(1, 0.2, 99.0) == "CONTINUE"
    assert decision(1, 0.34, 99.0) == "STOP"
    assert decision(2, 0.34, 0.0) == "CONTINUE"
    assert decision(2, 0.5, 99.0) == "CONTINUE"


@pytest.mark.parametrize(("first", "factor", "later"), [(0.1, 3, 12 / 40), (0.07, 3, 63 / 100), (0.07, 10, 0.7)])
def test_a_validation_that_falls_on_a_rung_is_compared_there(tmp_path, first, factor, later):
    asha = RunASHA(new_run(tmp_path, TOY, overrides={"search.first_rung": first, "search.reduction_factor": factor}))

    def decision(number, progress, error):
        return asha.on_trial_result(None, None, {"number": number, "progress": progress, "objective": error})

    for number, last_error in ((1, 1.0), (2, 2.0)):
        assert {decision(number, step / 1000, 5.0) for step in range(1, round(later * 1000))} == {"CONTINUE"}
        assert decision(number, later, last_error) == ("CONTINUE" if number == 1 else "STOP")


def test_the_default_trial_is_never_pruned(tmp_path):
    asha = RunASHA(new_run(tmp_path, TOY), spared=1)
    results = [{"number": number, "progress": 0.5, "objective": error} for number, error in ((1, 0), (0, 9), (2, 9))]
    assert [asha.on_trial_result(None, None, result) for result in results] == ["CONTINUE", "CONTINUE", "STOP"]


@pytest.mark.parametrize(("status", "then"), [("pruned", {"number": 1}), ("failed", "FINISHED")])
def test_a_search_with_no_total_goes_on_only_once_a_trial_has_worked(tmp_path, status, then):
    run = new_run(tmp_path, TOY, trials=1)
    searcher = RunSearcher(run, [], None, lambda: False)
    assert [searcher.suggest("") for _ in range(2)] == [{"number": 0}, None]
    searcher.settle(run.files.trial(0).settle(status))
    assert searcher.suggest("") == then


def test_a_budget_replaces_only_a_built_in_spaces_number_of_trials():
    def total(space, **options):
        return resolve(Request(kind="tune", space=space, **options), None).trials

    assert total("mtm", time_budget=60) is None
    assert total("mtm") == load_space("mtm").search.trials
    assert total("mtm", time_budget=60, trials=3) == 3
    assert total(tiny("mtm"), time_budget=60) == 2


def test_the_sampler_hears_of_a_running_trials_scores(tmp_path):
    run = new_run(tmp_path, TOY)
    searcher = RunSearcher(run, [], 5, lambda: False)
    searcher.suggest("")
    running = open_trial(run, number=0)
    for validations in (1, 2):
        running.advance()
        searcher.suggest("")
        assert len(searcher._ot_study.trials[0].intermediate_values) == validations


@pytest.mark.parametrize(
    ("overrides", "rungs"),
    [({"search.first_rung": 0.1}, [0.1, 0.3]), ({"search.first_rung": 0.9}, [0.9]), ({"search.prune": False}, [])],
)
def test_no_rung_but_the_first_comes_near_a_trials_end(tmp_path, overrides, rungs):
    run = new_run(tmp_path, TOY, overrides=overrides)
    assert run.stored_space.rungs() == pytest.approx(rungs)
    brackets = getattr(scheduler_for(run), "_brackets", [])
    assert sorted(rung for bracket in brackets for rung, _ in bracket._rungs) == pytest.approx(rungs)
