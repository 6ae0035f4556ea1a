"""What a search costs until its first score, and what each further concurrent trial costs.

    python benchmarks/start_up.py [CHECKOUT ...] [--repeats 3] [--processes]

Each checkout of this project runs `tune.py --space mtm --concurrent 1` in turn, and this one comes last. CPU time is
the whole machine's, so keep that idle. Memory is the proportional set size, summed over the processes. Linux only.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

HERE = Path(__file__).parents[1]
SECOND_CALL = """
import sys, time, raytrain_neuro
for out in ("first", "second"):
    started, settings = time.time(), {"train.epochs": 1, "search.baselines": False}
    run = raytrain_neuro.tune("mtm", out=f"{sys.argv[1]}/{out}", trials=2, overrides=settings, progress=False)
print(run.history.time.min() - started)
"""


def cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def until_scored(checkout: Path, concurrent: int, *, listing: bool = False) -> dict[str, float]:
    """Until so many concurrent trials each have a score."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "tune.py", "--space", "mtm", "--out", out, "--set", "train.validate_every=1"]
        command += ["search.baselines=false", "--concurrent", str(concurrent)]
        variables, started, cpu = os.environ | {"PYTHONPATH": str(checkout)}, time.time(), cpu_seconds()
        with subprocess.Popen(command, cwd=checkout, env=variables, stdout=subprocess.DEVNULL) as search:
            while search.poll() is None and len(list(Path(out).glob("trials/*/history.jsonl"))) < concurrent:
                time.sleep(0.1)
            found = {"seconds": time.time() - started, "CPU seconds": cpu_seconds() - cpu, "processes": 0, "MB": 0.0}
            for one in [driver := psutil.Process(search.pid), *driver.children(recursive=True)]:
                with suppress(psutil.Error):
                    megabytes = one.memory_full_info().pss / 1e6
                    found["processes"], found["MB"] = found["processes"] + 1, found["MB"] + megabytes
                    if listing:
                        name = " ".join(word.rpartition("/")[2] for word in one.cmdline()[:3])
                        begun, used = one.create_time() - driver.create_time(), sum(one.cpu_times()[:4])
                        print(f"from {begun:4.1f} s: {used:4.1f} CPU seconds, {megabytes:4.0f} MB, {name}")
            search.terminate()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, nargs="*")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--processes", action="store_true", help="only list what each process takes")
    options = parser.parse_args()
    if options.processes:
        return print(until_scored(HERE, 1, listing=True))
    checkouts = [*(one.absolute() for one in options.checkouts), HERE]
    rounds = [[until_scored(one, 1) for one in checkouts] for _ in range(options.repeats)]
    for name in ("seconds", "CPU seconds"):
        *theirs, ours = (statistics.median(one[name] for one in each) for each in zip(*rounds, strict=True))
        print(f"{name} to the first score: {ours:.1f}", *(f"{ours / one:.0%} of {one:.1f}" for one in theirs), sep="; ")
    few, more = until_scored(HERE, 2), until_scored(HERE, 4)
    print("each further trial:", *(f"{(more[name] - few[name]) / 2:.1f} {name}" for name in ("processes", "MB")))
    with tempfile.TemporaryDirectory() as out:
        seconds = subprocess.check_output([sys.executable, "-c", SECOND_CALL, out], cwd=HERE, text=True)
    print(f"the first score of a second call: {float(seconds):.1f} s")


if __name__ == "__main__":
    main()
