"""What an `mtm` search buys: test bits per spike of the GLM, the defaults, the winner and the ensemble.

    python benchmarks/search_gain.py DATA [RUN] [--time-budget 600]

With a finished search in RUN, it only scores. Without RUN, it scores the GLM and the defaults, and starts no Ray.
"""

import argparse
import tempfile
from pathlib import Path

import raytrain_neuro

GLM = "smoothing + GLM"


def score(data: Path, folder: Path | None, cache: Path) -> None:
    # Not at the top: torch's import would hold up Ray's start, which it overlaps for a user.
    from raytrain_neuro.commands.scoring import baseline_scores
    from raytrain_neuro.config.load import load_space
    from raytrain_neuro.training.exam import Exam
    from raytrain_neuro.training.loop import Loop
    from raytrain_neuro.training.preparation import local_store

    if folder:
        run = raytrain_neuro.load_run(folder)
        store, default = run.store(), run.task(run.files.trial(0).read().params)
        models = {"single": run.best_model(ensemble=False).module, "delivered": run.best_model().module}
        print(f"{len(run.trials)} trials, and an ensemble of {len(run.ensemble['trials']) if run.ensemble else 'none'}")
    else:
        space, models = load_space("mtm"), {}
        store = local_store(space.task_class, space.config(), [data.absolute()], cache)
        default = space.task_class(space.config(), store.sessions)
    exam = Exam(default, store, "test")
    glm = baseline_scores(default, store, "test")[GLM]
    # A run keeps only its best trials' weights, and the same seed gives the first one's again.
    models = {"defaults": Loop(default, store).run().model.eval()} | models
    scores = {"GLM": glm.overall} | {name: exam.score(model).overall for name, model in models.items()}
    for name, one in scores.items():
        print(f"{name}: {one['bps']:.4f}, and {one['bps_nlb']:.4f} by Neural Latents' formula")
    units = sum(len(session.info["regions"]) for session in store.sessions)
    print(f"{glm.overall['silent_units']} of {units} units are left out of the first in some mode", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("--time-budget", type=float, default=600)
    options = parser.parse_args()
    if options.run and not options.run.exists():
        raytrain_neuro.tune("mtm", data=options.data, out=options.run, time_budget=options.time_budget)
    with tempfile.TemporaryDirectory() as cache:
        score(options.data, options.run, Path(cache))


if __name__ == "__main__":
    main()
