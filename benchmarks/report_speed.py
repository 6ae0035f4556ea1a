"""CPU time that the report adds to the end of a search, with its own imports: python benchmarks/report_speed.py RUN"""

import argparse
import importlib
import time

import torch

# A search's driver has loaded these before its last trial ends.
ALREADY_LOADED = ("optuna.samplers", "raytrain_neuro.commands.tune", "raytrain_neuro.runs.run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder, whose report is written again")
    folder = parser.parse_args().run
    torch.set_num_threads(1)
    for name in ALREADY_LOADED:
        importlib.import_module(name)
    import raytrain_neuro

    run = raytrain_neuro.load_run(folder, trusted=True)
    run.task()
    loaded = time.process_time()
    path = raytrain_neuro.report(run)
    seconds = time.process_time() - loaded
    print(f"{len(run.trials)} trials, {len(run.record.sessions)} sessions, {len(run.history)} rows of history")
    print(f"report and tables: {seconds:.2f} s of CPU, {path.stat().st_size / 1e3:.0f} kB of HTML")
    print(f"loading torch and the package before that: {loaded:.2f} s")


if __name__ == "__main__":
    main()
