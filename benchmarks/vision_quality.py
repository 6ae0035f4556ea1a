"""Held-out correlation of a vision model beside its baselines, on the same split and pixels.

python benchmarks/vision_quality.py RUN            # the winner of a finished run
python benchmarks/vision_quality.py --data PATH    # the space's defaults, trained here without Ray
"""

import argparse
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raytrain_neuro import Task, load_run
from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.preparation import local_store

TARGET_MARGIN = 0.05


def compare(task: Task, model: Any, store: Sequence[SessionData], split: Split) -> bool:
    """Print the table, and say whether the model is far enough above the best baseline."""
    exam = Exam(task, store, split)
    baselines = {session: task.baselines(data) for session, data in exam.data.items()}
    entrants: dict[str, Mapping[str, Any]] = {
        name: {session: fitted[name] for session, fitted in baselines.items()}
        for name in next(iter(baselines.values()))
    }
    entrants["model"] = dict.fromkeys(exam.data, model.eval())
    print(f"Mean correlation on the {split} split")
    print(f"{'':22}{'all units':>12}" + "".join(f"{session[-12:]:>14}" for session in exam.data))
    means = {}
    for name, models in entrants.items():
        scores = exam.scores_from({session: exam.blocks(one, session)[0] for session, one in models.items()})
        means[name] = scores.overall["correlation"]
        each = "".join(f"{one['correlation']:14.3f}" for one in scores.by_session.values())
        print(f"{name:22}{means[name]:12.3f}{each}")
    margin = means.pop("model") - max(means.values())
    print(f"Margin over the best baseline: {margin:+.3f} (target {TARGET_MARGIN:+.2f})")
    return margin >= TARGET_MARGIN


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("--data", nargs="+", type=Path, default=[], help="without it, the simulated cells")
    parser.add_argument("--space", default="vision")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    options = parser.parse_args()
    if options.run:
        run = load_run(options.run)
        return compare((best := run.predictor(ensemble=False)).task, best.module, run.store(), options.split)
    space = load_space(options.space)
    config = space.config()
    with tempfile.TemporaryDirectory() as cache:
        store = local_store(space.task_class, config, [path.resolve() for path in options.data], Path(cache))
        loop = Loop(space.task_class(config, store.sessions), store).run()
        return compare(loop.task, loop.model, store, options.split)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
