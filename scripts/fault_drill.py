"""Kills and freezes a search's workers, second node, driver and S3 server at random, and checks what it stored.

    python -m scripts.fault_drill [--faults 100] [--seed 0]

It fails if a finished trial is lost, changed or run again, if a trial's scores differ from an undisturbed one's, or
if no trial finishes within five minutes of a fault. Then it resumes, interrupts and kills a search that has an
ensemble, and fails if that ever delivers less than it did, or touches a user's file. It needs SeaweedFS's `weed`.
"""

import argparse
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from raytrain_neuro import load_run
from raytrain_neuro.commands.ensembling import choose_ensemble
from raytrain_neuro.runs.records import TrialRecord
from tests.averaged_toy import SIGNAL_VARIABLE
from tests.cluster.live import alive, family, kill, records, wait_for
from tests.cluster.servers import Cluster, S3Server, s3_server
from tests.local_run import local_run
from tests.loops import TESTS, TOY

# Of a hundred. Restarting a server takes longest, so those faults are the fewest.
FAULTS = {"kill worker": 16, "kill node": 5, "kill driver": 5, "kill S3": 6}
FAULTS |= {"freeze worker": 8, "freeze node": 20, "freeze driver": 20, "freeze S3": 20}
SETTINGS = {
    "train.epochs": 4,
    "train.checkpoint_every_steps": 4,
    "train.precision": "float64",
    "search.baselines": False,
}
FREEZE_SECONDS = (1, 1, 2, 2, 3, 5, 15)
SILENCE_SECONDS, HANG_SECONDS = 10, 300


class Drill:
    def __init__(self, cluster: Cluster, s3: S3Server, folder: Path, seed: int) -> None:
        self.cluster, self.s3, self.folder, self.random = cluster, s3, folder, random.Random(seed)
        self.out, self.output = f"{s3.url}/drill", folder / "output"
        self.seen: dict[int, TrialRecord] = {}
        self.gave_up: list[str] = []
        self.start_driver(1_000_000)

    def start_driver(self, trials: int) -> None:
        self.trials = trials
        command = [sys.executable, "tune.py", "--space", TOY, "--out", self.out, "--address", self.cluster.address]
        command += ["--resume", "--trust", "--trials", trials, "--workers", self.random.choice([1, 1, 2])]
        command += ["--set", "model.step_seconds=0.05", *(f"{key}={value}" for key, value in SETTINGS.items())]
        env = os.environ | {"RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": str(SILENCE_SECONDS)}
        with self.output.open("a") as file:
            self.driver = subprocess.Popen(list(map(str, command)), cwd=TESTS.parent, env=env, stdout=file, stderr=file)

    def announced(self) -> list[int]:
        return [
            int(n)
            for n in re.findall(r"^trial (\d+) (?:completed|pruned|failed|diverged)", self.output.read_text(), re.M)
        ]

    def keep_driver_going(self) -> None:
        """A command may give up, but only with a message and the command that resumes."""
        if self.driver.poll():
            time.sleep(1)
            last = self.output.read_text().strip().splitlines()[-1]
            assert "To go on: raytrain-neuro tune" in last, last
            self.gave_up.append(last.partition(" To go on")[0])
            self.start_driver(self.trials)

    def wait_for_a_trial(self) -> float:
        before, started = len(self.announced()), time.monotonic()
        wait_for(lambda: self.keep_driver_going() or len(self.announced()) > before, "a trial to finish", HANG_SECONDS)
        return time.monotonic() - started

    def workers(self) -> list[psutil.Process]:
        found = alive(family(self.cluster.head) + family(self.cluster.second), "ray::RayTrainWorker")
        return [worker for worker in found if worker.status() != psutil.STATUS_STOPPED]

    def strike(self, fault: str) -> None:
        action, target = fault.split()
        if fault == "freeze worker":  # One that trains. One that is still starting would be given three minutes.
            self.wait_for_a_trial()
            victims = sorted(self.workers(), key=lambda worker: worker.create_time())[:1]
        elif target == "worker":
            victims = [self.random.choice(wait_for(lambda: self.keep_driver_going() or self.workers(), "a worker"))]
        else:
            process = {"driver": self.driver, "S3": self.s3.process, "node": self.cluster.second}[target]
            victims = family(process)[:1] if target == "driver" else family(process)
        send(victims, signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        if target == "worker":  # A frozen one is never woken.
            return
        if action == "freeze":
            time.sleep(self.random.choice(FREEZE_SECONDS))
            send(victims, signal.SIGCONT)
        else:
            process.wait()
            {"driver": lambda: self.start_driver(self.trials), "S3": self.s3.start, "node": self.cluster.add_second}[
                target
            ]()

    def check(self) -> None:
        announced = self.announced()
        assert not (again := Counter(announced) - Counter(set(announced))), f"finished trials ran again: {again}"
        stored = wait_for(self._finished, "the S3 server", 60)
        assert stored.keys() >= {*announced, *self.seen}, "a finished trial was lost"
        assert all(stored[number] == record for number, record in self.seen.items()), "a finished trial changed"
        self.seen = stored

    def _finished(self) -> dict[int, TrialRecord] | None:
        with suppress(OSError):
            return {
                r.number: r.model_copy(update={"checkpoints": [], "checksums": {}})
                for r in records(self.out)
                if r.finished
            }
        return None

    def finish(self) -> None:
        self.driver.terminate()
        self.driver.wait(90)
        self.start_driver(len(records(self.out)) + 1)
        wait_for(lambda: self.keep_driver_going() or self.driver.poll() == 0, "the search to end", HANG_SECONDS)
        self.check()
        run = load_run(self.out)
        assert run.trials.trial.nunique() == self.trials and set(run.trials.status) <= {"completed", "pruned"}, (
            run.trials
        )
        alone = local_run(
            self.folder / "alone", TOY, [r.params for r in self.seen.values()], overrides=SETTINGS
        ).history
        for place, (_, rows) in enumerate(run.history.groupby("trial")):
            expected = alone["val/error"][alone.trial == place].to_numpy()[: len(rows)]
            assert abs(rows["val/error"].to_numpy() - expected).max() < 1e-9, rows


def send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def run_drill(cluster: Cluster, s3: S3Server, folder: Path, faults: list[str], seed: int = 0) -> int:
    """Returns the number of trials."""
    drill, waits, started = Drill(cluster, s3, folder, seed), [], time.monotonic()
    try:
        drill.wait_for_a_trial()
        for number, fault in enumerate(faults, 1):
            time.sleep(drill.random.uniform(0, 1))
            drill.keep_driver_going()
            drill.strike(fault)
            # Most faults come while the search is still recovering from the one before.
            if number % 5 == 0 or number == len(faults):
                waits.append(drill.wait_for_a_trial())
            print(f"{number}: {fault}; {len(drill.announced())} trials, {time.monotonic() - started:.0f} s", flush=True)
            if number % 10 == 0:
                drill.check()
        drill.finish()
    except BaseException:
        print(drill.output.read_text())
        raise
    finally:
        kill(family(drill.driver))
    print(f"{len(faults)} faults, {len(drill.seen)} trials: none lost, changed or repeated, and all as if undisturbed.")
    for fault, times in sorted(Counter(faults).items()):
        print(f"{fault}: {times} times")
    print(f"After a burst, a trial ended in a median {statistics.median(waits):.0f} s, and at most {max(waits):.0f} s.")
    print(f"The command gave up {len(drill.gave_up)} times, and was resumed.", *drill.gave_up, sep="\n")
    return len(drill.seen)


def run_ensemble_drill(address: str, place: str) -> None:
    """The moments at which an ensemble is replaced. `place` is a folder or a URL."""

    def resume(name: str, trials: int, signal_while_choosing: int | None = None) -> int:
        command = [sys.executable, "tune.py", "--space", space, "--out", f"{place}/{name}", "--address", address]
        env = os.environ | {SIGNAL_VARIABLE: str(signal_while_choosing or "")}
        words = map(str, [*command, "--resume", "--trials", trials])
        return subprocess.run(list(words), cwd=TESTS.parent, env=env, check=False).returncode

    space, rates = TESTS / "averaged_toy.yaml", [{"train.base_lr": 0.01 + 0.001 * number} for number in range(12)]
    run = local_run(f"{place}/ensemble", space, rates)
    choose_ensemble(run, None)
    first = run.ensemble
    for trials, number, status in ((13, signal.SIGINT, 130), (14, signal.SIGKILL, -9)):
        assert resume("ensemble", trials, int(number)) == status
        assert run.ensemble == first and len(run.best_model().members) == 12, f"{number.name} changed the ensemble"
        assert all(run.weights(one) for one in run.files.trial_records()[:12])
    assert resume("ensemble", 14) == 0 and len(run.best_model().members) == 12

    run = local_run(f"{place}/users", space, rates[:2], time_budget=600)
    for file in (users := (run.files.ensemble, run.files.ensemble_weights)):
        file.write_bytes(b"mine")
    assert resume("users", 3) == 0 and all(file.read_bytes() == b"mine" for file in users), "a user's file changed"
    print("The ensemble outlasted more trials, Ctrl-C and SIGKILL, and a user's files were left alone.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faults = list(Counter(FAULTS).elements()) * (1 + (options.faults - 1) // 100)
    random.Random(options.seed).shuffle(faults)
    with tempfile.TemporaryDirectory() as folder, s3_server() as s3, Cluster(gpus=0) as cluster:
        run_drill(cluster, s3, Path(folder), faults[: options.faults], options.seed)
        run_ensemble_drill(cluster.address, s3.url)


if __name__ == "__main__":
    main()
