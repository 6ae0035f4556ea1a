"""Fine-tuning on a left-out session, against training on it from scratch for the same number of steps.

    python benchmarks/fine_tuning.py RUN SESSION_FILE

RUN is an MtM run that hasn't seen the session. Every arm uses its winner's settings, picks its checkpoint on
validation data, and is scored on the test split. The pretraining's own cost isn't counted.
For the figures in the docs, RUN is the `mtm` defaults on three Steinmetz sessions (cori's two and
forssmann_2017-11-02), and the new session is hench_2017-06-17.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import raytrain_neuro
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.loop import local_loop
from raytrain_neuro.training.preparation import local_store
from raytrain_neuro.training.transfer import starting_weights

EPOCHS, SEEDS = (10, 40), 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("session", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    run, data = raytrain_neuro.load_run(options.run), [options.session.absolute()]
    space = run.space.pinned(run.winner().params | {"data.test_fraction": 0.2, "train.patience": None})
    with tempfile.TemporaryDirectory() as name:
        cache = Path(name)
        store = local_store(space.task_class, space.config(), data, cache)
        if store.sessions[0].id in {session.id for session in run.record.sessions}:
            raise SystemExit(f"{options.run} was trained on {store.sessions[0].id}.")
        task = space.task_class(space.config(), store.sessions)
        best = run.predictor(ensemble=False)
        pretrained = starting_weights(best.task, best.module, task, task.build_model(), other_task=False)
        arms = {
            "from scratch": (None, False),
            "fine-tuned": (pretrained, False),
            "shared weights frozen": (pretrained, True),
        }
        for epochs in EPOCHS:
            for arm, (start, frozen) in arms.items():
                scores = []
                for seed in range(SEEDS):
                    config = space.config({"train.epochs": epochs, "train.seed": seed, "train.freeze_shared": frozen})
                    loop = local_loop(space.task_class, config, data, cache, start_weights=start).run()
                    scores.append(Exam(loop.task, store, "test").score(loop.model.eval()).overall)
                for key in ("bps", "bps_nlb", "silent_units"):
                    values = [one[key] for one in scores]
                    print(f"{epochs} epochs, {arm}: {key} {np.mean(values):.4f} +/- {np.std(values, ddof=1):.4f}")


if __name__ == "__main__":
    main()
