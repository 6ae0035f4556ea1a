"""Tunes MtM on four trials in five of some .npz sessions, then scores it and the baselines on the fifth.

    python benchmarks/mtm_quality.py DATA OUT [--time-budget 900]

With a finished search in OUT/run, it only scores. Every unit and every region is scored.
"""

import argparse
from pathlib import Path

import numpy as np

import raytrain_neuro
from raytrain_neuro.tasks.mtm.config import MODES
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.local import local_store

GLM = "smoothing + GLM"


def split_trials(data: Path, out: Path) -> None:
    for path in sorted(data.glob("*.npz")):
        arrays = dict(np.load(path))
        held = np.arange(len(arrays["counts"])) % 5 == 4
        for name, rows in (("study", ~held), ("held", held)):
            (out / name).mkdir(parents=True, exist_ok=True)
            np.savez_compressed(out / name / path.name, **arrays | {"counts": arrays["counts"][rows]})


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
    task, model = run.delivered()
    exam = Exam(task, local_store(type(task), task.config, [out / "held"], out / "cache", whole=True), "test")
    sums: dict[str, dict] = {}
    for data in run.store():
        for name, candidate in (task.baselines(data) | {"MtM": model}).items():
            sums.setdefault(name, {})[data.session.id] = exam.sums(candidate, data.session.id)[0]
    scores = {name: exam.scores_from(by_session) for name, by_session in sums.items()}
    columns = [*(f"bps_{mode}" for mode in MODES), "bps"]
    print(f"{'':24}", *columns)
    for name, score in scores.items():
        print(f"{name:24}", *(f"{score.overall[column]:.3f}" for column in columns))
    gains = np.array(
        [[ours[c] - scores[GLM].by_session[s][c] for c in columns] for s, ours in scores["MtM"].by_session.items()]
    )
    draws = gains[np.random.default_rng(0).integers(len(gains), size=(10_000, len(gains)))].mean(1)
    low, high = np.percentile(draws, [2.5, 97.5], axis=0)
    print(
        f"{'paired gain over the GLM':24}",
        *(f"{g:.3f} ({a:.3f} to {b:.3f})" for g, a, b in zip(gains.mean(0), low, high, strict=True)),
    )
    print(f"{'sessions won':24}", *(f"{won}/{len(gains)}" for won in (gains > 0).sum(0)))


if __name__ == "__main__":
    main()
