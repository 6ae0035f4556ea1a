"""What an `mtm` search buys: test bits per spike of the GLM, the defaults, the winner and the ensemble.

    python benchmarks/search_gain.py DATA RUN [--time-budget 600]

With a finished search in RUN, it only scores. Targets: 15% above the GLM, and 10% above the defaults.
"""

import argparse
from pathlib import Path

import raytrain_neuro

GLM = "smoothing + GLM"


def score(folder: Path) -> None:
    # Not at the top: torch's import would hold up Ray's start, which it overlaps for a user.
    from raytrain_neuro.runner.baselines import baseline_sums
    from raytrain_neuro.training.exam import Exam
    from raytrain_neuro.training.loop import Loop

    run = raytrain_neuro.load_run(folder)
    store, default = run.store(), run.task(run.files.trial(0).read())
    exam = Exam(default, store, "test")
    glm = exam.scores_from({name: sums.sum(0) for name, sums in baseline_sums(default, store, "test")[GLM].items()})
    # A run keeps only its best trials' weights, and the same seed gives the first one's again.
    models = {"defaults": Loop(default, store).run().model.eval()}
    models |= {"single": run.best_model(ensemble=False).module, "delivered": run.best_model().module}
    scores = {"GLM": glm.overall["bps"]} | {name: exam.score(model).overall["bps"] for name, model in models.items()}
    print(f"{len(run.trials)} trials, and an ensemble of {len(run.ensemble['trials']) if run.ensemble else 'none'}")
    for name, bps in scores.items():
        print(f"{name}: {bps:.4f}, and the delivered model is {(scores['delivered'] - bps) / abs(bps):.1%} above it")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--time-budget", type=float, default=600)
    options = parser.parse_args()
    if not options.run.exists():
        raytrain_neuro.tune("mtm", data=options.data, out=options.run, time_budget=options.time_budget)
    score(options.run)


if __name__ == "__main__":
    main()
