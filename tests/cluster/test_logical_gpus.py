"""How trials share GPUs that only Ray believes in."""

import json
from itertools import groupby

import pytest

import raytrain_neuro
from tests.cluster.live import wait_for
from tests.cluster.servers import Cluster
from tests.loops import TESTS, TOY

pytestmark = pytest.mark.ray
SETTINGS = {"search.prune": False, "search.baselines": False, "model.step_seconds": 0.02}


def calling(name, **options):
    return SETTINGS | {"train.callbacks": [{"use": f"{TESTS}/cluster/gpu_callbacks.py:{name}", "options": options}]}


@pytest.fixture(scope="module")
def cluster():
    import ray

    with Cluster(cpus=2, gpus=1, second=False) as started:
        ray.init(started.address)
        started.ray = ray
        try:
            yield started
        finally:
            ray.shutdown()


@pytest.mark.drill
def test_trials_are_packed_on_a_gpu_and_one_that_lacked_memory_gets_it_alone(cluster, tmp_path, capsys):
    overrides = calling("Crowded", folder=str(tmp_path))
    run = raytrain_neuro.tune(TOY, out=tmp_path / "run", trials=6, overrides=overrides)
    assert "2 trials at a time, 1 worker a trial, 1 thread and 1/2 of a GPU" in capsys.readouterr().out
    assert (tmp_path / "failed").exists() and run.trials.status.tolist() == ["completed"] * 6
    steps = [json.loads(line) for line in (tmp_path / "steps.jsonl").read_text().splitlines()]
    assert {(*map(int, step["gpus"]), step["share"]) for step in steps} == {(0, 0.5)}
    assert [first for first, _ in groupby(step["first"] for step in steps)] == [False, True, False]


@pytest.mark.drill
def test_two_gpu_trials_run_side_by_side_and_idle_workers_give_their_gpus_back(cluster, tmp_path, capsys):
    cluster.add_second("--num-gpus=3", "--num-cpus=3")
    wait_for(lambda: cluster.ray.available_resources().get("GPU") == 4, "all the GPUs")
    run = raytrain_neuro.tune(TOY, out=tmp_path, trials=2, workers=2, overrides=calling("Last"))
    assert "2 trials at a time, 2 workers a trial, 1 thread and a GPU" in capsys.readouterr().out
    times = run.history.groupby("trial").time
    assert run.trials.status.tolist() == ["completed"] * 2 and times.max()[1] < times.min()[0]
