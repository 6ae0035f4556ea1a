"""Submits a search as a Ray job to two nodes that share no disk, with its run in S3 and then on the head alone.

    python -m scripts.cluster_drill DATA [ARGUMENT OF tune.py ...]

Each is run undisturbed, with the second node killed mid-trial, and with the driver killed and the job resubmitted.
It needs SeaweedFS's `weed`, and root in a network of its own: `unshare --net`, with `ip link set lo up`.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from raytrain_neuro import load_run
from tests.cluster.live import alive, family, kill, records, running, wait_for
from tests.cluster.servers import Cluster, can_isolate, s3_server


def under_way(out: str) -> bool:
    trials = records(out)
    return any(one.finished for one in trials) and any(one.steps and not one.finished for one in trials)


def driver(cluster: Cluster) -> list[psutil.Process]:
    return [one for one in alive(family(cluster.head), "python") if one.cmdline()[1:2] == ["tune.py"]]


def run_job(cluster: Cluster, out: str, fault: str, arguments: list[str]) -> None:
    command = cluster.submit("--space", "mtm", "--workers", 2, "--out", out, "--resume", *arguments)
    pipes, started, before = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}, time.monotonic(), []
    with running(command, **pipes) as job:
        if fault != "nothing":
            wait_for(lambda: job.poll() is not None or under_way(out), "a second trial", 1800)
            before = [(one.number, one.seconds) for one in records(out) if one.finished]
            victims = driver(cluster) if fault == "driver" else family(cluster.second)
            assert job.poll() is None and victims, job.communicate()[0]
            kill(victims)
        output = job.communicate()[0]
    if fault == "driver":
        with running(command, **pipes) as job:
            output += job.communicate()[0]
    assert job.returncode == 0 and "on 2 nodes" in output, output
    run, after = load_run(out), [(one.number, one.seconds) for one in records(out)]
    assert set(before) <= set(after) and set(run.trials.status) <= {"completed", "pruned"} and run.files.report.exists()
    first, seconds = run.trials.objective[0], time.monotonic() - started
    print(f"{out}, {fault} killed: {len(after)} trials in {seconds:.0f} s; the first scored {first:.6f}", flush=True)
    if fault == "node":
        cluster.add_second()


def main() -> None:
    if not (sys.argv[1:] and can_isolate()):
        raise SystemExit(__doc__)
    data = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, s3_server() as s3, Cluster([data], gpus=0) as cluster:
        for place in (s3.url, folder):
            for fault in ("nothing", "node", "driver"):
                run_job(cluster, f"{place}/{fault}", fault, ["--data", str(data), *sys.argv[2:]])


if __name__ == "__main__":
    main()
