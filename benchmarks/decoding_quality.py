"""Scores a decoding run and its baselines on held-out .npz files of trials, with paired intervals.

    python benchmarks/decoding_quality.py RUN HELD_OUT

HELD_OUT has the same sessions as RUN, with other trials and their targets.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import raytrain_neuro
from raytrain_neuro.runner.confidence import interval
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.local import local_store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("held_out", type=Path)
    options = parser.parse_args()
    run = raytrain_neuro.load_run(options.run)
    task, model = run.delivered()
    config = run.space.config({"data.val_fraction": 0, "data.test_fraction": 0})
    with tempfile.TemporaryDirectory() as cache:
        # With nothing split off, every trial is in a training split that is never trained on.
        exam = Exam(task, local_store(type(task), config, [options.held_out.absolute()], Path(cache)), "train")
        sums: dict[str, dict] = {}
        for data in run.store():
            for name, one in ({"decoder": model} | task.baselines(data)).items():
                sums.setdefault(name, {})[data.session.id] = exam.sums(one, data.session.id)[0]
    scores = {name: exam.scores_from(by_session).by_session for name, by_session in sums.items()}
    for score in next(iter(scores["decoder"].values())):
        values = {name: np.array([one[score] for one in by_session.values()]) for name, by_session in scores.items()}
        ours = values.pop("decoder")
        print(f"{score}: {ours.mean():.4f}")
        for name, theirs in values.items():
            low, high = interval(ours - theirs) or (np.nan, np.nan)
            print(
                f"  {name}: {theirs.mean():.4f}, a difference of {(ours - theirs).mean():.4f} ({low:.4f} to {high:.4f})"
            )


if __name__ == "__main__":
    main()
