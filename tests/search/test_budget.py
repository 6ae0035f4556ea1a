"""How a search spends its time, widens its ranges and starts from what is known."""

import time

import pytest

from raytrain_neuro import InputError
from raytrain_neuro.commands.resolution import resolve
from raytrain_neuro.config.load import load_space
from raytrain_neuro.runs.ranking import ranked
from raytrain_neuro.runs.records import BestCheckpoint, TrialRecord
from raytrain_neuro.search.study import Budget, Study
from raytrain_neuro.training.config import Objective
from tests.local_run import local_run, new_run, request_for
from tests.loops import TOY, tiny

HIGHER = Objective("val/score", "max")
WEIGHTS = [BestCheckpoint(file="weights", step=1, merit=0, objective=0)]


def search(space, score, trials, seconds=lambda params: 1.0, longest=float("inf")):
    study = Study(space, HIGHER, {}, {})
    study.longest_trial = longest
    for number in range(trials):
        record = study.ask(number)
        outcome = {"objective": score(record.params), "seconds": seconds(record.params), "progress": 1.0}
        study.tell(record.model_copy(update=outcome | {"status": "completed"}))
    return study


def ended(number, objective, seconds=10.0, **fields):
    fields = {"status": "completed", "checkpoints": WEIGHTS, "params": {"rate": number}} | fields
    return TrialRecord(number=number, objective=objective, seconds=seconds, progress=1, **fields)


@pytest.mark.parametrize("limits", [None, [1e-5, 0.05]])
def test_a_winning_edge_widens_only_within_limits_that_the_space_gives(limits):
    space = load_space(TOY, {"train.base_lr": {"low": 1e-4, "high": 1e-2, "log": True, "limits": limits}})
    study = search(space, lambda params: params["train.base_lr"], 25)
    assert study.space.searched["train.base_lr"].extremes() == [1e-4, 0.05 if limits else 1e-2]
    assert (max(one.params["train.base_lr"] for one in study.records.values()) > 0.03) == bool(limits)
    resumed = Study(space, HIGHER, dict(study.records), dict.fromkeys(study.records, ()))
    assert resumed.space == study.space


def test_a_range_that_the_user_writes_over_a_built_in_one_has_no_limits():
    assert load_space("decode").searched["train.base_lr"].limits
    assert not load_space("decode", {"train.base_lr": {"low": 1e-3, "high": 1e-2}}).searched["train.base_lr"].limits


@pytest.mark.parametrize("sampler", ["tpe", "gp", "random"])
def test_a_conditional_key_is_searched_only_where_it_applies(sampler):
    searched = {"train.warmup": {"default": 0.2, "low": 0, "high": 0.5, "when": {"train.lr_schedule": "onecycle"}}}
    searched["train.lr_schedule"] = {"choices": ["constant", "onecycle"]}
    trials = search(
        load_space(TOY, searched | {"search.sampler": sampler}), lambda params: params["train.base_lr"], 7
    ).records
    assert {(one.params["train.lr_schedule"], one.params["train.warmup"] == 0.2) for one in trials.values()} == {
        ("constant", True),
        ("onecycle", False),
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.warmup": {"low": 0, "high": 0.5, "when": {"train.schedule": "a"}}}, "no key train.schedule"),
        ({"train.warmup": {"low": 0, "high": 0.5, "when": {"train.base_lr": 1}}}, "to be fixed, or choices"),
        ({"train.warmup": {"low": 0, "high": 0.5, "limits": [0, 2]}}, "train.warmup: must be less than 1"),
        ({"train.warmup": {"low": 0, "high": 0.5, "limits": [0.1, 0.6]}}, "limits must hold the range"),
        ({"search.starts": [{"base_lr": 1}]}, "search.starts: there is no key base_lr"),
    ],
)
def test_mistakes_in_conditions_limits_and_starts_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        load_space(TOY, settings)


def test_a_trial_that_would_take_too_long_gets_fewer_epochs():
    space = load_space(TOY, {"train.epochs": {"low": 2, "high": 200}, "train.batch_size": {"choices": [4, 40]}})

    def seconds(params):
        return params["train.epochs"] * (1 if params["train.batch_size"] == 4 else 0.5)

    study = search(space, lambda params: params["train.epochs"], 14, seconds, longest=20)
    assert 15 < max(one.seconds for one in list(study.records.values())[8:]) < 23


def test_trials_start_small_and_grow_with_the_time_spent():
    now, records = time.monotonic(), [ended(0, 1, seconds=5)]
    early, middle, late = (
        Budget(now - spent, now - spent + 600, 0.3).longest_trial(records) for spent in (10, 200, 560)
    )
    assert (early, middle, late) == pytest.approx((15, 70, 20), abs=1)


def test_the_leaders_that_fit_are_retrained_in_turn_on_fresh_seeds():
    now, space = time.monotonic(), load_space(TOY)
    budget = Budget(now - 540, now + 60, 0.3)
    records = [
        ended(0, 9, seconds=100),
        ended(1, 8),
        ended(2, 7),
        ended(3, 8.5, status="pruned"),
        ended(4, 6),
        ended(5, 5),
    ]
    for number in range(6, 10):
        records.append(budget.repeat(number, records, space, HIGHER))
    assert budget.in_final_part() and [one.repeats for one in records[6:]] == [1, 2, 1, 2]  # Trial 4 trails too far.
    assert len({one.params["train.seed"] for one in records[6:]}) == 4


def test_trials_have_seeds_of_their_own_only_for_an_ensemble():
    def seeds(**settings):
        space = load_space(TOY, {key.replace("__", "."): value for key, value in settings.items()})
        return [space.config(one.params).train.seed for one in search(space, lambda _: 1, 4).records.values()]

    assert seeds(train__seed=7) == [7] * 4
    first, second = (seeds(train__seed=seed, search__ensemble=True) for seed in (7, 8))
    assert first[0] == 7 and len({*first, *second}) == 8
    assert first == seeds(train__seed=7, search__ensemble=True)
    assert set(seeds(train__seed={"choices": [1, 2]}, search__ensemble=True)) <= {1, 2}


def test_a_lucky_seed_does_not_win():
    records = [
        ended(0, 9),
        ended(1, 8),
        ended(2, 5, repeats=0),
        ended(3, 8.2, repeats=1),
        ended(4, 1, repeats=1, status="interrupted"),
    ]
    assert [one.number for one in ranked(records, HIGHER)] == [3, 1, 0, 2, 4]
    assert [ranked([*records, ended(5, score)], HIGHER)[0].number for score in (8.5, 9.5)] == [3, 5]
    assert ranked([*records, ended(5, 9.5, checkpoints=[])], HIGHER)[0].number == 3


def test_a_warm_start_tries_earlier_winners_first_within_the_new_ranges(tmp_path):
    earlier = local_run(tmp_path, TOY, [{"train.base_lr": rate} for rate in (1e-4, 0.03, 0.004)])
    settings = {"train.base_lr": {"default": 1e-3, "low": 1e-3, "high": 0.02}}
    space = resolve(request_for(space=TOY, overrides=settings, warm_start=tmp_path), None).space
    assert [start["train.base_lr"] for start in space.first_trials()] == [1e-3, 0.02, 0.004]
    with pytest.raises(InputError, match="--warm-start"):
        resolve(request_for(space=tiny("mtm"), warm_start=[earlier.folder]), None)


def test_values_that_fail_are_avoided():
    space = load_space(TOY, {"model.dropout": {"low": 0, "high": 0.9}})
    study, failed = Study(space, HIGHER, {}, {}), []
    for number in range(40):
        record = study.ask(number)
        failed.append(record.params["model.dropout"] > 0.45)
        outcome = {"status": "failed"} if failed[-1] else {"status": "completed", "objective": 1.0}
        study.tell(record.model_copy(update=outcome))
    assert sum(failed[10:]) <= 10  # Chance would give 15.


def test_settings_for_a_time_budget_apply_under_one_and_give_way_to_the_users(tmp_path):
    (own := tmp_path / "own.yaml").write_text("extends: mtm\ntrain: {epochs: 7}\nsearch: {time_budget: 60}")
    budget = {"search.time_budget": 60}
    spaces = [load_space("mtm"), load_space("mtm", budget), load_space("mtm", budget | {"train.epochs": 9})]
    spaces += [load_space(own), load_space(own, {"search.time_budget": None})]
    found = [(one.values["train.epochs"], one.search.first_rung) for one in spaces]
    assert found == [(30, 0.1), (300, 0.2), (9, 0.2), (7, 0.2), (7, 0.1)]


@pytest.mark.parametrize(("first", "then", "epochs"), [(None, 60, 30), (60, None, 300)])
def test_a_resumed_run_keeps_its_trials_length_whatever_its_budget(tmp_path, first, then, epochs):
    run = new_run(tmp_path, "mtm", time_budget=first)
    assert resolve(request_for("mtm", time_budget=then), run).space.values["train.epochs"] == epochs
