import numpy as np
import pytest
import torch

from raytrain_neuro import InputError
from raytrain_neuro.commands.resolution import resolve
from tests.local_run import finish, local_run, new_run, open_trial, request_for, shared_weights, trained
from tests.loops import same_weights, tiny


def recording(seed, bins=10, units=9):
    return {"counts": np.random.default_rng(seed).poisson(0.5, (30, bins, units)), "bin_size": 0.02}


@pytest.fixture(scope="module")
def pretrained_run(tmp_path_factory):
    return local_run(
        tmp_path_factory.mktemp("pretrained_run"), tiny("mtm"), [{"train.base_lr": 2e-3}], data={"old": recording(0)}
    )


@pytest.mark.parametrize("frozen", [True, False])
def test_new_sessions_get_new_parts_and_the_rest_is_kept(pretrained_run, tmp_path, frozen):
    data = {"new": recording(1, units=5), "old": recording(0)}
    run = new_run(
        tmp_path,
        None,
        kind="train",
        init_from=pretrained_run.folder,
        data=data,
        overrides={"train.freeze_shared": frozen},
    )
    trial, (task, source) = open_trial(run), trained(pretrained_run)
    loop, place = trial.loop, {session.id: session.index for session in run.record.sessions}
    assert same_weights(shared_weights(loop.task, loop.model), shared_weights(task, source))
    assert same_weights(loop.model.parts(place["old"]).state_dict(), source.parts(0).state_dict())
    finish(run, trial)
    assert same_weights(shared_weights(loop.task, loop.model), shared_weights(task, source)) == frozen
    assert loop.model.parts(place["new"]).readout.weight.any()


def test_the_pretrained_shape_replaces_the_spaces_and_windows_may_differ(pretrained_run, tmp_path):
    run = new_run(tmp_path, "mtm", init_from=pretrained_run.folder, data={"new": recording(1, bins=6)})
    assert torch.equal(open_trial(run).loop.model.positions, pretrained_run.best_model().module.positions[:6])


def test_a_network_of_another_shape_is_refused(pretrained_run, tmp_path):
    with pytest.raises(InputError, match="same model settings"):
        new_run(tmp_path, tiny("mtm"), init_from=pretrained_run.folder, overrides={"model.width": 8})


def test_from_run_trains_the_winners_settings_on_other_data(pretrained_run, tmp_path):
    run = local_run(tmp_path, None, kind="train", from_run=pretrained_run.folder, data={"new": recording(2)})
    assert run.best_config == pretrained_run.best_config and run.best_model().sessions == ["new"]


@pytest.mark.parametrize(
    ("change", "settings", "kept"),
    [
        (lambda counts: counts.astype(np.float32), {}, True),
        (lambda counts: counts[5:], {}, True),
        (lambda counts: counts[..., ::-1], {}, False),
        (lambda counts: counts, {"data.window": 0.1}, False),
    ],
    ids=["saved again", "fewer trials", "units reordered", "another window"],
)
def test_a_sessions_parts_follow_its_content(pretrained_run, tmp_path, change, settings, kept):
    data = {"renamed": recording(0) | {"counts": change(recording(0)["counts"])}}
    model = open_trial(
        new_run(tmp_path, None, kind="train", init_from=pretrained_run.folder, data=data, overrides=settings)
    )
    old = trained(pretrained_run)[1].parts(0).readout.weight
    assert torch.equal(model.loop.model.parts(0).readout.weight, old) == kept


@pytest.mark.parametrize("flag", ["init_from", "from_run"])
def test_a_choice_of_sessions_and_freezing_stay_with_their_run(pretrained_run, tmp_path, flag):
    data, settings = {"a": recording(1), "b": recording(2)}, {"data.sessions": "a", "train.freeze_shared": True}
    first = local_run(
        tmp_path / "first", None, kind="train", init_from=pretrained_run.folder, data=data, overrides=settings
    )
    second = new_run(tmp_path / "second", None, kind="train", data=data, **{flag: first.folder})
    assert len(second.record.sessions) == 2 and not second.stored_space.values["train.freeze_shared"]
    with pytest.raises(InputError, match="was started from"):
        resolve(request_for(kind="train", init_from=first.folder), first)


@pytest.mark.parametrize("task", ["decode", "vision", "cells", "snn"])
def test_every_task_starts_from_another_runs_weights(tmp_path, task):
    first = local_run(tmp_path / "first", tiny(task))
    loop = open_trial(new_run(tmp_path / "second", None, kind="train", init_from=first.folder)).loop
    assert same_weights(loop.model.state_dict(), first.weights(first.winner()))
    if task == "snn":
        with pytest.raises(InputError, match="nothing to train"):
            new_run(tmp_path / "frozen", None, init_from=first.folder, overrides={"train.freeze_shared": True})


def test_an_objective_that_the_data_cannot_give_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="no session has two regions"):
        new_run(tmp_path, tiny("mtm"), data={"a": recording(0)}, overrides={"search.objective": "bps_inter_region"})
