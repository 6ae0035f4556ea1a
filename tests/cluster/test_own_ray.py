"""The command as a user runs it, starting a private Ray of its own."""

import ipaddress
import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from raytrain_neuro import load_run
from tests.cluster.live import alive, family, is_mid_trial, kill, records, running, wait_for, without_cluster
from tests.local_run import local_run
from tests.loops import TESTS, TOY, same_weights, tiny

pytestmark = pytest.mark.ray
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
SLOW = {"model.step_seconds": 0.05, "train.epochs": 900, "train.checkpoint_every_steps": 4}


def assert_private(processes, home):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                for address in filter(None, (connection.laddr, connection.raddr)):
                    ip = ipaddress.ip_address(address.ip)
                    assert (getattr(ip, "ipv4_mapped", None) or ip).is_loopback, (process.cmdline(), connection)
    (raylet,) = alive(processes, "raylet/raylet")
    assert raylet.environ()["HOME"] != str(home) and raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert not list(home.iterdir())


def test_a_search_survives_sigkill_and_sigterm_privately(tmp_path):
    out, home = tmp_path / "my run", tmp_path / "home"
    home.mkdir()
    env = without_cluster() | {"HOME": str(home)}
    settings = {"model.step_seconds": 0.05, "model.dropout": 0.2, "train.epochs": 12, "train.checkpoint_every_steps": 4}
    command = [sys.executable, "tune.py", "--space", TOY, "--out", out, "--trials", 4, "--concurrent", 1, "--resume"]
    command += ["--set", "search.prune=false", *(f"{key}={value}" for key, value in settings.items())]

    with running(command, env=env, **PIPES) as driver:
        wait_for(lambda: is_mid_trial(out, finished=1) or driver.poll() is not None, "a second trial")
        assert driver.poll() is None, driver.stderr.read()
        processes = family(driver)
        assert_private(processes, home)
        driver.kill()
        assert "was killed, got stuck, or lost its Ray node. To go on: raytrain-neuro tune" in driver.communicate()[1]
        wait_for(lambda: not alive(processes), "the orphans to end", 20)
    finished = [record for record in records(out) if record.finished]

    with running(command, env=env, **PIPES) as driver:
        wait_for(lambda: is_mid_trial(out, finished=len(finished) + 1) or driver.poll() is not None, "a later trial")
        processes = family(driver)
        driver.terminate()
        shown, message = driver.communicate(timeout=120)
    assert driver.returncode == 128 + signal.SIGTERM and "winner" in shown and "\x1b" not in shown, message
    assert records(out)[-1].status == "interrupted"
    wait_for(lambda: not alive(processes), "every process to end", 20)

    resume = shlex.split(message.partition("To go on: ")[2])
    done = subprocess.run([sys.executable, "-m", "raytrain_neuro", *resume[1:]], env=env, text=True, **PIPES)
    assert (done.returncode, done.stderr) == (0, "")
    run = load_run(out, trusted=True)
    assert run.trials.status.tolist() == ["completed"] * 4 and records(out)[: len(finished)] == finished
    params = [record.params for record in records(out)]
    unbroken = local_run(tmp_path / "unbroken", TOY, params, overrides=settings | {"model.step_seconds": 0})
    for ours, theirs in zip(records(out), records(unbroken.folder), strict=True):
        assert same_weights(run.weights(ours), unbroken.weights(theirs))
    assert not list(home.iterdir())


@pytest.mark.drill
def test_a_killed_raylet_ends_a_notebook_that_imported_ray_under_uv_with_the_command_that_resumes(tmp_path):
    (tmp_path / "bin").mkdir()
    # Ray's hook looks for `uv run` among its parents, and has that start its workers.
    (tmp_path / "bin/uv").write_text(f'#!/bin/sh\nshift 4; exec {sys.executable} "$@"\n')
    (tmp_path / "bin/uv").chmod(0o755)
    (tmp_path / "run").write_text('"$@"; exit $?\n')
    with (tmp_path / "recording.bin").open("wb") as file:
        file.truncate(600 << 20)
    env = without_cluster() | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "UV_RUN_RECURSION_DEPTH": "1"}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    code = f"import ray, raytrain_neuro; raytrain_neuro.train({str(TOY)!r}, out='out', threads=2, overrides={SLOW})"
    command = ["uv", "run", sys.executable, "-c", code]
    with running(command, executable="/bin/bash", cwd=tmp_path, env=env, **PIPES) as driver:
        wait_for(lambda: is_mid_trial(tmp_path / "out") or driver.poll() is not None, "a trial")
        assert driver.poll() is None, driver.stderr.read()
        processes = family(driver)
        kill(alive(processes, "raylet/raylet"))
        shown, message = driver.communicate(timeout=200)
    assert "2 threads a worker" in shown and "To go on: raytrain-neuro train" in message.splitlines()[-1]
    assert driver.returncode == 1
    wait_for(lambda: not alive(processes), "the orphans to end", 90)


@pytest.mark.drill
def test_an_installed_wheel_runs_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, TESTS.parent], check=True, **PIPES)
    subprocess.run([*pip, "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True, **PIPES)
    env = without_cluster() | {"PYTHONPATH": f"{tmp_path}/site:{os.environ.get('PYTHONPATH', tmp_path)}"}
    where = "from raytrain_neuro.config import BUILT_IN_FOLDER as f; print(f)"
    assert str(tmp_path) in subprocess.check_output([sys.executable, "-c", where], cwd=tmp_path, env=env, text=True)
    command = [tmp_path / "site/bin/raytrain-neuro", "tune", "--space", tiny("mtm"), "--concurrent", "1"]
    scratch = tmp_path / ("too long for a socket " * 4)
    done = subprocess.run([*command, "--temp-dir", scratch], cwd=tmp_path, env=env, text=True, **PIPES)
    assert done.returncode == 0 and "simulated" in done.stdout and "parameters" in done.stdout, done.stderr
    assert not list(scratch.iterdir())
    (folder,) = (tmp_path / "runs").iterdir()
    assert len(load_run(folder).trials) == 2


NOTEBOOK = """
import gc, os, pathlib, psutil, sys, time, raytrain_neuro
from raytrain_neuro.cluster import private_ray

def call(number):
    pathlib.Path("lab.py").write_text(f"SCORE = {number}" + " " * number)  # Python goes by a file's size and second.
    def trainer(config):
        import lab, torch
        yield {"score": lab.SCORE, "forked": "fork_server" in " ".join(psutil.Process().parent().cmdline())}
    run = raytrain_neuro.train({"x": 1}, trainer=trainer, metric="score", mode="max", out=str(number), progress=False)
    assert run.history["score"].tolist() == [number] and run.history["forked"].tolist() == [sys.platform == "linux"]
    return named("raylet/raylet")[0]

def named(name):
    living = [one for one in psutil.Process().children(True) if one.status() != "zombie"]
    return [one for one in living if name in " ".join(one.cmdline()[:3])]

first = call(1)
if not (child := os.fork()):
    gc.collect()
    os._exit(0)  # As a DataLoader's worker ends.
os.waitpid(child, 0)
assert call(2) == first
time.sleep(1)
assert not named("ray::RayTrainWorker")
"""
LATER = """
named("fork_server")[0].kill()
time.sleep(0.2)
assert (second := call(4)) != first
os.environ["LAB_SETTING"] = "new"
private_ray.IDLE_SECONDS = 1
assert call(5) != second
time.sleep(3)
assert not psutil.Process().children()
"""


@pytest.mark.parametrize("later", ["", pytest.param(LATER, marks=pytest.mark.drill)], ids=["reused", "replaced"])
def test_a_notebook_keeps_its_ray_while_that_fits_and_its_workers_see_edited_code(tmp_path, later):
    (tmp_path / "scratch").mkdir()
    env = without_cluster() | {"PYTHONPATH": str(TESTS.parent), "RAY_TMPDIR": str(tmp_path / "scratch")}
    done = subprocess.run([sys.executable, "-c", NOTEBOOK + later], cwd=tmp_path, env=env, text=True, **PIPES)
    assert done.returncode == 0 and not list((tmp_path / "scratch").iterdir()), done.stderr
