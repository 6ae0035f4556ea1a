"""Searches on one real cluster: two raylets, each with a core and a logical GPU. The last test kills one."""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import raytrain_neuro
from raytrain_neuro import InputError, RunError, load_run
from raytrain_neuro.cli.main import main
from raytrain_neuro.cluster.environment import environment, private_environment
from raytrain_neuro.runner.evaluation import Evaluation
from raytrain_neuro.runner.stopping import Stop
from tests.cluster.live import RAY, alive, family, free_port, is_mid_trial, kill, records, running, wait_for
from tests.local_run import local_run
from tests.loops import TESTS, TOY, same_weights, tiny
from tests.spike_files import write_every_format

pytestmark = pytest.mark.ray
SLOW = {"model.step_seconds": 0.05, "train.epochs": 12, "train.checkpoint_every_steps": 4, "search.prune": False}


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        port, dashboard = free_port(), free_port()
        private = private_environment(os.environ, home) | {"RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
        ray_home = {"HOME": private.pop("HOME")}
        stack.enter_context(environment(private))
        import ray

        def node(*options, **variables):
            ports = [f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"]
            command = [RAY, "start", "--block", "--num-cpus=1", "--num-gpus=1", "--object-store-memory=300000000"]
            log = stack.enter_context((home / "start.log").open("a"))
            return stack.enter_context(
                running([*command, *ports, *options], env=os.environ | ray_home | variables, stdout=log, stderr=log)
            )

        def started(count):
            return (home / "start.log").read_text().count("Ray runtime started") == count

        system = '--system-config={"preload_python_modules": ["raytrain_neuro.collector"]}'
        head = node("--head", f"--port={port}", f"--dashboard-port={dashboard}", f"--temp-dir={home}", system)
        wait_for(lambda: started(1), "the head")
        second = node(
            f"--address=127.0.0.1:{port}", "--node-ip-address=127.0.0.2", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1"
        )
        wait_for(lambda: started(2), "the second node")
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
        ray.init(f"127.0.0.1:{port}", log_to_driver=False)
        stack.callback(ray.shutdown)
        yield SimpleNamespace(ray=ray, head=head, second=second, jobs=f"http://127.0.0.1:{dashboard}")


def workers(*nodes):
    return alive([process for node in nodes for process in family(node)], "ray::RayTrainWorker")


def assert_nothing_is_left(cluster):
    def all_back():
        free = cluster.ray.available_resources()
        return all(free.get(name) == cluster.ray.cluster_resources()[name] for name in ("CPU", "GPU", "memory"))

    wait_for(all_back, "the resources to come back", 30)
    ours = ("RayTrainWorker", "TrainController", "Switchboard", "LockStepTrial", "SynchronizationActor")
    everything = family(cluster.head) + family(cluster.second)
    wait_for(lambda: not any(alive(everything, f"ray::{name}") for name in ours), "our processes to end", 30)


@contextmanager
def meanwhile(condition, action):
    done = []
    thread = threading.Thread(target=lambda: done.append((wait_for(condition, "the moment"), action())), daemon=True)
    thread.start()
    yield
    thread.join(5)
    assert done, "the run ended before it could be disturbed"


def test_a_search_prunes_extends_and_is_evaluated(cluster, tmp_path, capsys):
    run = raytrain_neuro.tune(TESTS.parent / "examples/own_task.yaml", out=tmp_path, trials=9)
    assert "2 trials at a time, 1 worker a trial, 1 thread and a GPU" in capsys.readouterr().out
    trials = run.trials
    assert set(trials.status) == {"completed", "pruned"} and trials.objective.min() < 0.4
    assert trials.loc[0, ["model.width", "train.base_lr"]].tolist() == [32, 3e-3]
    assert (trials.epochs[trials.status == "pruned"] < 12).all()
    assert_nothing_is_left(cluster)

    raytrain_neuro.tune(out=tmp_path, trials=11, resume=True, trusted=True, concurrent=1)
    assert run.trials[:9].equals(trials) and run.trials["train.base_lr"].nunique() == 11

    moved = tmp_path.rename(tmp_path.with_name("moved"))
    assert main(["evaluate", str(moved), "--seeds", "2", "--runner-up", "--concurrent", "1", "--trust"]) == 0
    scores = Evaluation(moved / "evaluation/summary.json").scores
    assert scores.trial.tolist() == [record.number for record in load_run(moved).ranking()[:2]]
    assert (scores["mean"] < 0.4).all() and (scores.sd > 0).all()
    assert f"{scores['mean'][0]:.4f} ± " in capsys.readouterr().out


def test_a_deadline_interrupts_a_trial_which_still_wins(cluster, tmp_path, monkeypatch):
    out, cache = tmp_path / "run", tmp_path / "cache"
    stops = []
    monkeypatch.setattr("raytrain_neuro.cluster.launch.Stop", lambda at: stops.append(Stop(at)) or stops[0])
    # The deadline is brought forward once there is a score, so that the test doesn't depend on the machine's speed.
    with meanwhile(lambda: any(r.objective for r in records(out)), lambda: setattr(stops[0], "deadline", 0)):
        settings = SLOW | {"train.epochs": 200}
        run = raytrain_neuro.tune(TOY, out=out, time_budget=900, overrides=settings, concurrent=1, cache_dir=cache)
    assert run.trials.status.tolist() == ["interrupted"] and run.best_model()
    assert run.prepared()[0].parent == cache and not run.files.cache.exists()
    assert_nothing_is_left(cluster)


@pytest.mark.parametrize("task", ["mtm", "vision", "cells", "snn"])
def test_each_built_in_task_searches_on_two_workers(cluster, tmp_path, task):
    options = {}
    if task == "mtm":
        files = write_every_format(tmp_path)
        np.savez(tmp_path / "normalised.npz", counts=np.full((20, 10, 3), 0.5), bin_size=0.02)
        settings = {"data.file_bin_size": 0.02, "search.baselines": True, "data.skip_bad_files": True}
        options = {"data": [*files, tmp_path / "normalised.npz"], "overrides": settings}
    run = raytrain_neuro.tune(tiny(task), out=tmp_path / "run", trials=2, workers=2, **options)
    assert run.trials.status.isin(["completed", "pruned"]).all() and np.isfinite(run.trials.objective).sum() == 2
    assert run.best_model().module and run.files.report.exists()
    if task == "mtm":
        assert len(run.record.sessions) >= len(files) and "smoothing + GLM" in run.baselines
        assert "normalised" not in run.best_model().sessions


def test_faults_are_recorded_with_their_cause_and_the_search_goes_on(cluster, tmp_path, monkeypatch):
    faults = ["raise", "nan", "memory", "die", "none"]
    starts = [{"model.fault": fault} for fault in faults]
    monkeypatch.setattr("raytrain_neuro.cluster.launch.first_trials", lambda run: starts)
    settings = {"model.fault": {"choices": faults}, "model.fault_epoch": 1, "search.prune": False}
    run = raytrain_neuro.tune(TOY, out=tmp_path, trials=5, overrides=settings, concurrent=1)
    assert run.trials.status.tolist() == ["failed", "diverged", "failed", "failed", "completed"]
    for cause, part in zip(
        run.trials.cause, ["the toy broke", "not finite", "out of memory", "worker died"], strict=False
    ):
        assert part in cause
    assert run.winner().number == 4


def test_one_ranks_error_leaves_no_rank_waiting_and_is_the_cause_shown(cluster, tmp_path):
    with pytest.raises(RunError, match="Trial 0 failed: RuntimeError: the toy broke"):
        raytrain_neuro.train(TOY, out=tmp_path, workers=2, overrides={"model.fault": "raise_on_one_rank"})
    assert_nothing_is_left(cluster)


def test_a_killed_worker_changes_no_bit(cluster, tmp_path):
    settings = SLOW | {"model.dropout": 0.3}
    out = tmp_path / "killed"
    with meanwhile(lambda: is_mid_trial(out), lambda: kill(workers(cluster.head, cluster.second))):
        run = raytrain_neuro.train(TOY, out=out, overrides=settings)
    unbroken = local_run(tmp_path / "unbroken", TOY, kind="train", overrides=settings | {"model.step_seconds": 0})
    assert "ended" in (run.files.logs / "ray.log").read_text()
    assert same_weights(run.weights(run.winner()), unbroken.weights(unbroken.winner()))
    assert run.history["train/loss"].tolist() == unbroken.history["train/loss"].tolist()


def test_refusals_that_need_the_cluster_leave_no_folder(cluster, tmp_path):
    with pytest.raises(InputError, match="need 3 GPUs, and there are 2"):
        raytrain_neuro.tune(TOY, out=tmp_path / "run", workers=3)
    np.savez(tmp_path / "normalised.npz", counts=np.full((20, 10, 3), 0.5), bin_size=0.02)
    with pytest.raises(InputError, match=r"normalised\.npz"):
        raytrain_neuro.tune("mtm", data=tmp_path / "normalised.npz", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_budget_also_ends_the_preparation(cluster, tmp_path):
    with pytest.raises(RunError, match="1 of 4 sessions"):
        raytrain_neuro.tune("mtm", out=tmp_path, time_budget=0.01)


def test_a_path_that_another_node_cannot_see_is_caught(cluster):
    from raytrain_neuro.cluster.nodes import check_shared

    only_ours = Path(f"/proc/self/task/{os.getpid()}")
    with pytest.raises(InputError, match=f"can't see {only_ours}"):
        check_shared([], [only_ours])


def test_a_submitted_job_spans_both_nodes_with_a_labs_own_file(cluster, tmp_path):
    space = TESTS / "tiny/mtm.yaml"
    command = [RAY, "job", "submit", "--address", cluster.jobs, "--working-dir", ".", "--", sys.executable, "tune.py"]
    command += ["--space", space.relative_to(TESTS.parent), "--workers", "2", "--out", tmp_path / "run"]
    command += ["--set", "model.network=tests/training/plugins.py:LinearSpikes"]
    with (
        meanwhile(lambda: workers(cluster.head) and workers(cluster.second), lambda: None),
        running(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job,
    ):
        output = job.communicate(timeout=400)[0]
    assert job.returncode == 0 and "on 2 nodes" in output, output
    assert load_run(tmp_path / "run").trials.objective.notna().sum() == 2
    assert_nothing_is_left(cluster)


def test_a_search_outlives_a_raylet_with_the_same_result(cluster, tmp_path):
    settings, out = SLOW | {"train.precision": "float64"}, tmp_path / "run"
    before = []

    def lose_a_node():
        before.extend(record for record in records(out) if record.finished)
        kill(alive(family(cluster.second), "raylet/raylet"))

    with meanwhile(lambda: is_mid_trial(out, finished=1), lose_a_node):
        run = raytrain_neuro.tune(TOY, out=out, trials=3, workers=3, device="cpu", overrides=settings)
    assert run.trials.status.tolist() == ["completed"] * 3 and records(out)[: len(before)] == before
    params = [record.params for record in records(out)]
    alone = local_run(tmp_path / "alone", TOY, params, overrides=settings | {"model.step_seconds": 0})
    assert run.history["val/error"].tolist() == pytest.approx(alone.history["val/error"].tolist(), abs=1e-9)
