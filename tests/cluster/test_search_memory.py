"""What a resumed search remembers. These import Ray's classes, but start no cluster."""

from optuna.trial import TrialState

from raytrain_neuro.cluster.pruning import RunASHA
from raytrain_neuro.cluster.searcher import RunSearcher
from tests.local_run import finish, local_run, open_trial
from tests.loops import TOY


def test_a_new_searcher_has_the_history_and_hands_out_unfinished_trials_first(tmp_path):
    run = local_run(tmp_path, TOY, trials=[{}], overrides={"search.trials": 5})
    finish(run, open_trial(run, {"train.base_lr": 1e-3}), prune_after=2)
    open_trial(run, {"train.base_lr": 2e-3}).advance()
    run.files.journal.write_text('{"torn')
    searcher = RunSearcher(run, [], lambda: False)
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
