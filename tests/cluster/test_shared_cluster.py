"""Searches on one real cluster of two nodes, each with a core and a logical GPU.

As root in a network of its own, the second node sees neither the data nor the run folders.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from ray.job_submission import JobSubmissionClient

import raytrain_neuro
from raytrain_neuro import InputError, RunError, load_run
from raytrain_neuro.cli.main import main
from raytrain_neuro.cluster.environment import WORKER, installed
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import InterruptedRun
from raytrain_neuro.runs.evaluation import Evaluation
from raytrain_neuro.search.stopping import Stop
from scripts.fault_drill import run_drill, send
from tests import simulated
from tests.averaged_toy import SIGNAL_VARIABLE
from tests.cluster.live import alive, family, is_mid_trial, kill, records, running, wait_for, without_cluster
from tests.cluster.servers import SECRET, Cluster
from tests.cluster.wandb_server import wandb_server
from tests.local_run import local_run
from tests.loops import TESTS, TOY, same_weights, tiny
from tests.spike_files import write_every_format
from tests.tasks.decode import behaviour

pytestmark = pytest.mark.ray
SLOW = {"model.step_seconds": 0.05, "train.epochs": 12, "train.checkpoint_every_steps": 4, "search.prune": False}


@pytest.fixture(scope="module")
def cluster(s3):
    import ray

    with Cluster() as started:
        ray.init(started.address, log_to_driver=True)
        started.ray = ray
        try:
            yield started
        finally:
            ray.shutdown()


def workers(*nodes):
    return alive([process for node in nodes for process in family(node)], "ray::RayTrainWorker")


def assert_nothing_is_left(cluster):
    def all_back():
        free = cluster.ray.available_resources()
        return all(free.get(name) == cluster.ray.cluster_resources()[name] for name in ("CPU", "GPU", "memory"))

    wait_for(all_back, "the resources to come back", 30)
    ours = ("RayTrainWorker", "TrainController", "WorkerPool", "Trainable", "SynchronizationActor")
    everything = family(cluster.head) + family(cluster.second)
    wait_for(lambda: not any(alive(everything, name) for name in ours), "our processes to end", 30)


@contextmanager
def meanwhile(condition, action):
    done = []
    thread = threading.Thread(target=lambda: done.append((wait_for(condition, "the moment"), action())), daemon=True)
    thread.start()
    yield
    thread.join(5)
    assert done, "the run ended before it could be disturbed"


def test_a_node_without_the_package_is_named(cluster, tmp_path):
    if not cluster.isolated:
        pytest.skip("needs a node with mounts of its own")
    package = TESTS.parent / "raytrain_neuro/cluster"
    subprocess.run([*cluster.inside, "mount", "-t", "tmpfs", "none", package], check=True)
    try:
        with pytest.raises(InputError, match=r"Node second \(10.77.0.2\).*raytrain-neuro is missing"):
            raytrain_neuro.tune(TOY, out=tmp_path)
    finally:
        subprocess.run([*cluster.inside, "umount", package], check=True)


def test_a_search_prunes_is_logged_and_is_evaluated(cluster, tmp_path, capsys, monkeypatch):
    from mlflow import MlflowClient
    from ray import tune
    from ray.tune.logger import CSVLoggerCallback

    class Spy(tune.Callback):
        seen = ()

        def on_trial_result(self, iteration, trials, trial, result):
            self.seen += ((trial.config, result),)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    out, spy = tmp_path / "run", Spy()
    options = {"callbacks": [spy, CSVLoggerCallback()], "log_to": "mlflow", "overrides": {"train.epochs": 4}}
    run = raytrain_neuro.tune(TESTS.parent / "examples/own_task.yaml", out=out, trials=7, **options)
    assert "2 trials at a time, 1 worker a trial, 1 thread and a GPU" in capsys.readouterr().out
    trials, name = run.trials, run.objective.name
    assert set(trials.status) == {"completed", "pruned"} and trials.objective.min() < 0.4
    assert trials.loc[0, ["model.width", "train.base_lr"]].tolist() == [32, 3e-3]
    assert (trials.epochs[trials.status == "pruned"] < 4).all()
    curve = run.history.query("trial == 0")[name].tolist()
    assert [row[name] for config, row in spy.seen if config == {"model.width": 32, "train.base_lr": 3e-3}] == curve
    assert name in (out / "logs/tune/0000/progress.csv").read_text()
    client = MlflowClient()
    (logged,) = client.search_runs(client.get_experiment_by_name("run").experiment_id, "run_name = 'trial_0000'")
    assert logged.data.params["model.width"] == "32"
    assert [point.value for point in client.get_metric_history(logged.info.run_id, name)] == curve
    assert_nothing_is_left(cluster)

    moved = out.rename(tmp_path / "moved")
    assert main(["evaluate", str(moved), "--seeds", "2", "--concurrent", "1", "--trust"]) == 0
    scores = Evaluation(moved / "evaluation/summary.json").scores.query("score == 'error'")
    assert (scores["mean"] < 0.4).all() and (scores.sd > 0).all()
    assert f"{scores['mean'][0]:.4f} ± " in capsys.readouterr().out


@pytest.mark.drill
def test_a_search_is_extended_with_a_private_wandb_and_its_runner_up_evaluated(cluster, tmp_path):
    before = local_run(tmp_path, TOY).trials
    command = [sys.executable, "tune.py", "--out", tmp_path, "--trials", 2, "--resume", "--trust", "--log-to", "wandb"]
    # The cluster was started without any of these.
    with wandb_server() as (url, requests):
        settings = {"BASE_URL": url, "API_KEY": "k" * 40, "ENTITY": "lab", "TAGS": "a-tag", "ERROR_REPORTING": "false"}
        env = os.environ | {f"WANDB_{name}": value for name, value in settings.items()}
        with running([*command, "--address", cluster.address], env=env) as driver:
            assert driver.wait(300) == 0
    assert {key for key, _ in requests} == {"api:" + "k" * 40}
    sent = "".join(body for _, body in requests)
    assert all(text in sent for text in ("trial_0001", "train.base_lr", "val/error", "a-tag", '"lab"'))
    run = load_run(tmp_path, trusted=True)
    assert run.trials[:1].equals(before) and run.trials["train.base_lr"].nunique() == 2
    scores = raytrain_neuro.evaluate(run, seeds=1, runner_up=True).scores
    assert scores.trial.unique().tolist() == [record.number for record in run.ranking()]
    for record in run.ranking():  # The same workers trained both.
        (history,) = tmp_path.glob(f"evaluation/trial-{record.number:04}/trials/*/history.jsonl")
        assert set(pd.read_json(history, lines=True, precise_float=True)["train/lr"]) == {
            record.params["train.base_lr"]
        }


@pytest.mark.drill
def test_a_deadline_holds_although_a_worker_is_frozen(cluster, tmp_path, monkeypatch):
    out, cache = tmp_path / "run", tmp_path / "cache"
    stops = []
    monkeypatch.setattr("raytrain_neuro.commands.tune.Stop", lambda *given: stops.append(Stop(*given)) or stops[0])

    def freeze_and_run_out():
        send(workers(cluster.second), signal.SIGSTOP)
        stops[0].deadline = 0  # Brought forward, so that the test doesn't depend on the machine's speed.

    with meanwhile(lambda: sum(bool(r.objective) for r in records(out)) == 2, freeze_and_run_out):
        settings = SLOW | {"train.epochs": 900}
        run = raytrain_neuro.tune(TOY, out=out, time_budget=900, overrides=settings, cache_dir=cache)
    assert run.trials.status.tolist() == ["interrupted"] * 2 and run.best_model()
    assert run.prepared()[0].parent == cache and not run.files.cache.exists()
    assert_nothing_is_left(cluster)


@pytest.mark.parametrize(
    "task", ["mtm", *(pytest.param(t, marks=pytest.mark.drill) for t in ("vision", "cells", "snn"))]
)
def test_each_built_in_task_searches_on_two_workers(cluster, tmp_path, task, monkeypatch):
    options = {}
    if task == "mtm":
        files = write_every_format(tmp_path)
        np.savez(tmp_path / "normalised.npz", counts=np.full((20, 10, 3), 0.5), bin_size=0.02)
        settings = {"data.file_bin_size": 0.02, "search.baselines": True, "data.skip_bad_files": True}
        settings["data.keep_duplicates"] = True  # Every format has the same spikes.
        options = {"data": [*files, tmp_path / "normalised.npz"], "overrides": settings}
        monkeypatch.setattr("raytrain_neuro.cluster.datasets.SESSIONS_FOR_A_PROCESS", len(files))
    if task != "vision":  # As if the data were too large for the object store.
        monkeypatch.setattr("raytrain_neuro.cluster.shared_data.OBJECT_STORE_SHARE", 0)
    run = raytrain_neuro.tune(tiny(task), out=tmp_path / "run", trials=2, workers=2, **options)
    assert run.trials.status.isin(["completed", "pruned"]).all() and np.isfinite(run.trials.objective).sum() == 2
    assert run.best_model().module and run.files.report.exists()
    if task == "mtm":
        assert len(run.record.sessions) >= len(files) and "smoothing + GLM" in run.baselines
        assert "normalised" not in run.best_model().sessions
    if cluster.isolated:
        assert not subprocess.check_output([*cluster.inside, "find", "/tmp", "-name", "*.arrow"])


@pytest.mark.drill
def test_a_decoder_is_searched_under_a_budget_and_evaluated_by_seeds_and_folds(cluster, tmp_path):
    data, settings = {"a": behaviour.running()}, {"data.targets": "position", "train.max_steps": 100, "model.width": 16}
    run = raytrain_neuro.tune("decode", data=data, out=tmp_path, time_budget=90, overrides=settings)
    assert run.trials.repeats.notna().any() and run.ensemble
    assert raytrain_neuro.evaluate(run, seeds=1).document["ensemble"]["scores"]["r2"]["mean"] > 0.7
    folds = raytrain_neuro.evaluate(run, folds=3, data=data)
    assert (folds.gains.query("baseline == 'chance'").low > 0).all()
    assert folds.document["ensemble"]["scores"]["r2"]["mean"] > folds.scores.set_index("score")["mean"]["r2"]


@pytest.mark.drill
def test_four_workers_each_fetch_their_own_sessions_and_get_the_result_of_one(cluster, tmp_path):
    from ray.tune.logger import JsonLoggerCallback

    rows = [40, 90, 55, 70, 30, 65, 80, 45, 60, 75]
    settings = {"data.train_rows": rows, "data.val_rows": [9] * 10, "train.batches_per_step": "round"}
    options = {"overrides": settings | {"train.precision": "float64"}}
    run = raytrain_neuro.train(TOY, out=tmp_path, workers=4, device="cpu", callbacks=[JsonLoggerCallback()], **options)
    fetched = pd.read_json(tmp_path / "logs/tune/0000/result.json", lines=True).fetched_bytes.max()
    assert 0.25 <= fetched / sum(data.bytes["train"] + data.bytes["val"] for data in run.store()) <= 0.35
    alone = local_run(tmp_path / "alone", TOY, kind="train", **options)
    assert run.history["val/error"].tolist() == pytest.approx(alone.history["val/error"].tolist(), abs=1e-9)


@pytest.mark.drill
def test_faults_are_recorded_with_their_cause_and_the_search_goes_on(cluster, tmp_path):
    faults = ["raise", "nan", "memory", "none"]
    starts = [{"model.fault": fault} for fault in faults]
    settings = {"model.fault": {"default": "raise", "choices": faults}, "model.fault_epoch": 1, "search.prune": False}
    settings["search.starts"] = starts
    run = raytrain_neuro.tune(TOY, out=tmp_path, trials=4, overrides=settings, concurrent=1)
    assert run.trials.status.tolist() == ["failed", "diverged", "failed", "completed"]
    for cause, part in zip(run.trials.cause, ["the toy broke", "not finite", "out of memory"], strict=False):
        assert part in cause
    assert run.winner().number == 3


@pytest.mark.drill
def test_one_ranks_error_leaves_no_rank_waiting_and_is_the_cause_shown(cluster, tmp_path):
    with pytest.raises(RunError, match="Trial 0 failed: RuntimeError: the toy broke"):
        raytrain_neuro.train(TOY, out=tmp_path, workers=2, overrides={"model.fault": "raise_on_one_rank"})
    assert_nothing_is_left(cluster)


@pytest.mark.drill
def test_a_frozen_worker_is_replaced_and_changes_no_bit(cluster, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S", "10")
    settings, out = SLOW | {"model.dropout": 0.3}, tmp_path / "frozen"
    with meanwhile(lambda: is_mid_trial(out), lambda: send(workers(cluster.head, cluster.second), signal.SIGSTOP)):
        run = raytrain_neuro.train(TOY, out=out, overrides=settings)
    unbroken = local_run(tmp_path / "unbroken", TOY, kind="train", overrides=settings | {"model.step_seconds": 0})
    assert "because a worker was silent" in capsys.readouterr().out
    assert same_weights(run.weights(run.winner()), unbroken.weights(unbroken.winner()))
    assert run.history["train/loss"].tolist() == unbroken.history["train/loss"].tolist()
    assert_nothing_is_left(cluster)


@pytest.mark.drill
def test_ranks_that_cannot_meet_stop_the_search_and_blame_no_trial(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_neuro.cluster.groups.MOST_FAILED_STARTS", 1)
    monkeypatch.setitem(WORKER, "GLOO_SOCKET_IFNAME", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if cluster.isolated else "absent0")
    with pytest.raises(RunError, match=r"ranks can't meet.*GLOO_SOCKET_IFNAME.*To go on"):
        raytrain_neuro.train(TOY, out=tmp_path, workers=2)
    assert [record.status for record in records(tmp_path)] == ["interrupted"]


def test_a_group_that_is_ended_while_it_starts_gives_its_cores_back(cluster, tmp_path, monkeypatch):
    stops = []
    monkeypatch.setattr("raytrain_neuro.commands.tune.Stop", lambda *given: stops.append(Stop(*given)) or stops[0])

    def stop_now():
        stops[0].error = "Enough"

    with meanwhile(lambda: cluster.ray.available_resources().get("CPU", 0) < 2, stop_now), pytest.raises(RunError):
        raytrain_neuro.train(TOY, out=tmp_path)
    assert_nothing_is_left(cluster)


def test_refusals_that_need_the_cluster_leave_no_folder(cluster, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="need 3 GPUs, and there are 2"):
        raytrain_neuro.tune(TOY, out=tmp_path / "run", workers=3)
    np.savez(tmp_path / "normalised.npz", counts=np.full((20, 10, 3), 0.5), bin_size=0.02)
    with pytest.raises(InputError, match=r"normalised\.npz"):
        raytrain_neuro.tune("mtm", data=tmp_path / "normalised.npz", out=tmp_path / "run")
    with pytest.raises(InputError, match="Make the model smaller"):
        raytrain_neuro.tune("mtm", out=tmp_path / "run", overrides={"model.width": 1_000_000})
    with monkeypatch.context() as patch:
        patch.setattr("raytrain_neuro.cluster.nodes.unusable_gpu", lambda: "torch can't use the V100.")
        with pytest.raises(InputError, match=r"On node \S+, torch can't use the V100"):
            raytrain_neuro.tune(TOY, out=tmp_path / "run")
        patch.setenv("RAY_TRAIN_V2_ENABLED", "0")
        with pytest.raises(InputError, match="asks for the older Ray Train"):
            raytrain_neuro.tune(TOY, out=tmp_path / "run")
    monkeypatch.setattr("raytrain_neuro.cluster.nodes.installed", lambda: installed() | {"torch": "1.0"})
    with pytest.raises(InputError, match=r"Node .* torch is 2\.\d+ there and 1\.0 here"):
        raytrain_neuro.tune(TOY, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_budget_also_ends_the_preparation(cluster, tmp_path):
    with pytest.raises(RunError, match=r"before any training.*To go on: raytrain-neuro tune"):
        raytrain_neuro.tune("mtm", out=tmp_path, time_budget=0.01)


@pytest.mark.drill
def test_a_job_on_s3_with_a_labs_own_file_is_stopped_in_time_and_resumed(cluster, s3, tmp_path):
    np.savez(tmp_path / "a.npz", counts=np.random.default_rng(0).poisson(1, (60, 10, 4)), bin_size=0.02)
    Storage.of(f"{s3.url}/job/data/a.npz").write_bytes((tmp_path / "a.npz").read_bytes())
    out = Storage.of(f"{s3.url}/job/run")
    command = cluster.submit("--space", "tests/tiny/mtm.yaml", "--workers", 2, "--trials", 1, "--resume", "--trust")
    command += ["--out", out, "--data", f"{s3.url}/job/data", "--cache-dir", f"{s3.url}/job/cache", "--set"]
    command += ["model.network=tests/training/plugins.py:LinearSpikes", "train.epochs=150", "train.patience=null"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with running([*command[:3], "--submission-id=first", *command[3:]], **pipes) as job:
        wait_for(lambda: job.poll() is not None or any(record.objective for record in records(out)), "a score")
        assert workers(cluster.head) and workers(cluster.second), job.communicate()[0]
        JobSubmissionClient(cluster.jobs).stop_job("first")
        output = job.communicate(timeout=100)[0]
    (stopped,) = records(out)
    assert stopped.status == "interrupted" and load_run(str(out)).files.trial(0).states() and "To go on" in output

    with running(command, **pipes) as job:
        output += job.communicate(timeout=400)[0]
    assert job.returncode == 0 and "on 2 nodes" in output and SECRET not in output, output
    run = load_run(str(out))
    assert run.trials.status.tolist() == ["completed"] and run.history.epoch.is_unique
    assert {"report.html", "logs/ray.log"} <= set(out.files()) and not run.files.cache.exists()
    assert not any(SECRET.encode() in (out / name).read_bytes() for name in out.files())
    assert_nothing_is_left(cluster)


def test_the_fault_drill_at_its_smallest(cluster, s3, tmp_path):
    assert run_drill(cluster, s3, tmp_path, ["freeze S3", "kill worker"]) > 2


@pytest.mark.drill
def test_a_search_outlives_a_raylet_with_the_same_result(cluster, tmp_path):
    settings, out = SLOW | {"train.precision": "float64"}, tmp_path / "run"
    before = []

    def lose_a_node():
        before.extend(record for record in records(out) if record.finished)
        kill(alive(family(cluster.second), "raylet/raylet"))

    with meanwhile(lambda: is_mid_trial(out, finished=1), lose_a_node):
        run = raytrain_neuro.tune(TOY, out=out, trials=3, workers=2, device="cpu", overrides=settings)
    assert run.trials.status.tolist() == ["completed"] * 3 and records(out)[: len(before)] == before
    params = [record.params for record in records(out)]
    alone = local_run(tmp_path / "alone", TOY, params, overrides=settings | {"model.step_seconds": 0})
    assert run.history["val/error"].tolist() == pytest.approx(alone.history["val/error"].tolist(), abs=1e-9)


@pytest.mark.drill
def test_a_search_outlasts_its_cache_and_ctrl_c_while_its_ensemble_is_chosen(cluster, tmp_path, monkeypatch):
    from ray import tune

    class DeleteTheCache(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **_):
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)

    options = {"out": tmp_path, "resume": True, "trusted": True}
    local_run(tmp_path, TESTS / "averaged_toy.yaml", time_budget=600)
    run = raytrain_neuro.tune(trials=3, callbacks=[DeleteTheCache()], **options)
    assert run.trials.status.tolist() == ["completed"] * 3 and run.prepared() and run.baselines
    assert run.files.report.exists() and len((before := run.ensemble)["trials"]) == 3
    monkeypatch.setenv(SIGNAL_VARIABLE, str(int(signal.SIGINT)))
    with pytest.raises(InterruptedRun):
        raytrain_neuro.tune(**options)
    monkeypatch.delenv(SIGNAL_VARIABLE)
    assert run.ensemble == before and len(run.best_model().members) == 3


def test_a_labs_project_runs_on_two_nodes_and_a_stall_shows_its_stack(cluster, tmp_path, monkeypatch, capsys):
    from ray import tune
    from ray.train.torch import prepare_data_loader, prepare_model

    (tmp_path / "lab_layers.py").write_text("from torch import nn\n\nclass Layer(nn.Linear):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    inputs = torch.randn(64, 4)

    def fit(config):
        from lab_layers import Layer

        model, loader = prepare_model(Layer(4, 1), torch.device("cpu")), torch.utils.data.DataLoader(inputs, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(raytrain_neuro.register_for_checkpointing(model, optimizer), 2):
            for batch in (ours := prepare_data_loader(loader, move_to_device=False)):
                optimizer.zero_grad()
                (loss := model(batch).square().mean()).backward()
                optimizer.step()
            if config["stalls"] and epoch and os.environ["RANK"] == "1":
                threading.Event().wait()
            yield {"loss": loss, "batches": len(ours), "rank": int(os.environ["RANK"])}

    overrides = {"train.epochs": 2, "search.stall_seconds": 5, "search.starts": [{"stalls": True}]}
    options = {"trials": 2, "workers": 2, "device": "cpu", "out": tmp_path / "run", "overrides": overrides}
    run = raytrain_neuro.tune({"stalls": tune.choice([False, True])}, trainer=fit, metric="loss", mode="min", **options)
    assert run.trials.status.tolist() == ["completed", "failed"] and "it stalled" in run.trials.cause[1]
    assert run.history[["batches", "rank"]].drop_duplicates().to_numpy().tolist() == [[4, 0.5]]
    assert capsys.readouterr().out.count("threading.Event().wait()") == 1
    assert type(run.best_model()).__name__ == "Layer"
    assert_nothing_is_left(cluster)


@pytest.mark.drill
@pytest.mark.parametrize(
    ("kind", "ranks"), [("loop", 1), ("loop", 2), ("lightning", 1), ("lightning", 2), ("estimator", 1)]
)
def test_a_labs_killed_search_resumes(tmp_path, kind, ranks):
    out, slow = tmp_path / "run", tmp_path / "run.slow"
    command, env = [sys.executable, TESTS / "cluster/labs_search.py", kind, out, ranks], without_cluster()
    slow.touch()
    with running(command, env=env) as driver:
        started = lambda: len(found := records(out)) > 1 and found[0].finished  # noqa: E731
        wait_for(lambda: driver.poll() or (started() if kind == "estimator" else is_mid_trial(out, 1)), "a trial")
    slow.unlink()
    before = records(out)
    with running(command, env=env) as driver:
        assert driver.wait(300) == 0
    after, history = records(out), load_run(out).history
    assert [one.status for one in after] == ["completed"] * 3 and not before[1].finished
    assert (after[0].objective, after[0].seconds) == (before[0].objective, before[0].seconds)
    if kind != "estimator":  # Its first epoch is still the slow one.
        assert history.query("trial == 1").epoch.tolist() == [1, 2, 3, 4, 5, 6]
        assert history.query("trial == 1").seconds.iloc[0] > 0.5


@pytest.mark.drill
def test_a_lightning_space_file_runs_as_a_job_on_two_nodes(cluster, s3, real_data):
    command = cluster.submit("--space", "examples/lightning_decoder.yaml", "--workers", 2, "--trials", 2)
    command += ["--device", "cpu", "--out", f"{s3.url}/lightning", "--set", "train.epochs=2", "units=63"]
    command += [f"data.file={real_data}/ratgps/R2192.npz", "data.target=position"]
    with running(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        output = job.communicate(timeout=400)[0]
    assert job.returncode == 0 and "on 2 nodes" in output, output
    assert type(load_run(f"{s3.url}/lightning", trusted=True).best_model()).__name__ == "LitDecoder"


def test_regions_are_compared_and_sessions_predicted_on_the_cluster_as_they_are_here(cluster, tmp_path):
    data = {name: simulated.one_place(np.random.default_rng(seed), 1.5, 100) for seed, name in enumerate("ab")}
    run = local_run(tmp_path / "by", tiny("decode"), data=data, overrides={"data.targets": "label"})
    table = raytrain_neuro.evaluate(run, by="region", folds=2, seeds=1, data=data, progress=False).table
    assert table.query("p_corrected < 0.05").region.tolist() == ["B"] and set(table.sessions) == {2}

    data = {"a": behaviour.running(), "b": behaviour.running(1)}
    run = local_run(tmp_path / "predict", tiny("decode"), data=data, overrides={"data.targets": "position"})
    here, there = (
        raytrain_neuro.predict(run, data=data, out=tmp_path / str(one), concurrent=one)[::2] for one in (1, 2)
    )
    for ours, theirs in zip(map(np.load, here), map(np.load, there), strict=True):
        np.testing.assert_allclose(ours["low/position"], theirs["low/position"], rtol=1e-5)
    assert_nothing_is_left(cluster)
