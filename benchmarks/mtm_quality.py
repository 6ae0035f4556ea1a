"""Tunes MtM on four trials in five of some .npz sessions, then scores it and the baselines on the fifth.

    python benchmarks/mtm_quality.py DATA OUT [--time-budget 900]

With a finished search in OUT/run, it only scores. Every unit and every region is scored. docs/benchmarks.md quotes
its tables. A file's name starts with its animal's, up to an underscore.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import raytrain_neuro
from raytrain_neuro.models.mtm import MODES
from raytrain_neuro.training.exam import Exam, Scores
from raytrain_neuro.training.preparation import local_store

GLM = "smoothing + GLM"


def split_trials(data: Path, out: Path) -> None:
    for path in sorted(data.glob("*.npz")):
        arrays = dict(np.load(path))
        held = np.arange(len(arrays["counts"])) % 5 == 4
        for name, rows in (("study", ~held), ("held", held)):
            (out / name).mkdir(parents=True, exist_ok=True)
            np.savez_compressed(out / name / path.name, **arrays | {"counts": arrays["counts"][rows]})


def print_table(scores: dict[str, Scores], score: str) -> None:
    suffixes = [*(f"_{mode}" for mode in MODES), ""]
    columns = [score + suffix for suffix in suffixes]
    rows = {name: [f"{one.overall[column]:.3f}" for column in columns] for name, one in scores.items()}
    gains = (pd.DataFrame(scores["MtM"].by_session) - pd.DataFrame(scores[GLM].by_session)).T[columns]
    # An animal's sessions aren't independent, so each animal gives one value.
    animals = gains.groupby(lambda session: session.split("_")[0]).mean()
    ends = stats.t.interval(0.95, len(animals) - 1, animals.mean(), animals.sem())
    rows[f"Gain over the GLM, mean of {len(animals)} animals"] = [f"{gain:.3f}" for gain in animals.mean()]
    rows["Its 95% t interval"] = [f"{low:.3f} to {high:.3f}" for low, high in zip(*ends, strict=True)]
    rows[f"Sessions ahead, of {len(gains)}"] = [str(ahead) for ahead in (gains > 0).sum()]
    if score == "bps":
        rows["Units left out"] = [f"{scores[GLM].overall[f'silent_units{suffix}']:,}" for suffix in suffixes]
    print(f"\n| `{score}` | {' | '.join(MODES)} | All modes |\n{'|---' * (len(columns) + 1)}|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--time-budget", type=float, default=900)
    options = parser.parse_args()
    out = options.out.absolute()
    split_trials(options.data, out)
    if not (out / "run").exists():
        raytrain_neuro.tune(
            "mtm",
            data=out / "study",
            out=out / "run",
            time_budget=options.time_budget,
            overrides={"data.test_fraction": 0},
        )

    run = raytrain_neuro.load_run(out / "run")
    task, model = (best := run.predictor()).task, best.module
    exam = Exam(task, local_store(type(task), task.config, [out / "held"], out / "cache", whole=True), "test")
    sums: dict[str, dict] = {}
    for data in run.store():
        for name, candidate in (task.baselines(data) | {"MtM": model}).items():
            sums.setdefault(name, {})[data.session.id] = exam.blocks(candidate, data.session.id)[0]
    scores = {name: exam.scores_from(by_session) for name, by_session in sums.items()}
    print(f"{len(run.trials)} trials, and an ensemble of {len(run.ensemble['trials']) if run.ensemble else 'none'}")
    for score in ("bps", "bps_nlb"):
        print_table(scores, score)


if __name__ == "__main__":
    main()
