from types import SimpleNamespace

import pytest

from raytrain_neuro import InputError
from raytrain_neuro.cluster import sizing
from raytrain_neuro.runs.spec import RunSpec
from tests.local_run import new_run


def test_a_model_that_cannot_fit_is_refused_without_being_built(tmp_path):
    size = sizing.measure(RunSpec.of(new_run(tmp_path, "mtm", overrides={"model.width": 1_000_000})))
    assert size.parameters > 1e12
    with pytest.raises(InputError, match=r"parameters.*largest node has 64 GB"):
        size.check_fits(64e9)


@pytest.mark.parametrize(("settings", "helps"), [({}, False), ({"model.width": 256, "model.layers": 2}, True)])
def test_only_a_large_step_gets_more_threads(tmp_path, settings, helps):
    run = new_run(tmp_path, "mtm", overrides=settings)
    assert (sizing.useful_threads(RunSpec.of(run), run.store()) > 1) == helps


@pytest.mark.parametrize(("training", "expected"), [(0.1e9, 16), (10e9, 4), (60e9, 1)])
def test_as_many_trials_share_a_gpu_as_fit_with_room_to_grow(training, expected):
    assert sizing.trials_that_fit(80e9, 0.6e9, training) == expected


def test_the_largest_trial_is_the_one_measured(tmp_path):
    largest = sizing.largest_trial(RunSpec.of(new_run(tmp_path, "decode")))
    assert (largest["model.width"], largest["model.layers"], largest["train.batch_size"]) == (128, 3, 48)


def test_a_nodes_memory_is_divided_among_its_gpus_within_slurms_limit(monkeypatch):
    monkeypatch.setattr(sizing.psutil, "virtual_memory", lambda: SimpleNamespace(available=2e9))
    assert sizing.host_memory(4) == 0.5e9
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    assert sizing.host_memory(2) == 0.9 * 1000 * 2**20 / 2
