"""Decoding a session from few labels: from scratch, against starting from a pretrained model.

    python benchmarks/pretraining.py DATA SESSION TARGET [--seeds 5]

The `mtm` defaults are pretrained twice: on DATA's other sessions, and on all of them without SESSION's last fifth.
The `decode` defaults are too, on the other sessions with their labels. Each decoder gets the first 10%, 30% or 100% of
SESSION's training labels and the same steps, and is scored on that last fifth.
The figures in the docs are for the reaching session c_20131023_center_out_reaching, and the target `cursor/vel`.
Target: the same score from half the labels.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import raytrain_neuro
from raytrain_neuro.config.load import load_space
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.loop import local_loop
from raytrain_neuro.training.preparation import local_store
from raytrain_neuro.training.transfer import starting_weights

SHARES, STEPS = (0.1, 0.3, 1.0), 400


def as_arrays(recording: raytrain_neuro.Recording, target: str) -> dict[str, np.ndarray]:
    starts, counts = recording.bin()
    return {"counts": counts, "target": recording.signals[target].resample(starts, recording.bin_size)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("session")
    parser.add_argument("target")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--shares", type=float, nargs="+", default=SHARES)
    options = parser.parse_args()
    torch.set_num_threads(1)
    others = {one.id: as_arrays(one, options.target) for one in raytrain_neuro.read(options.data)}
    whole = others.pop(options.session)
    cut = len(whole["counts"]) * 4 // 5
    study, exam = (
        {options.session: {key: one[part] for key, one in whole.items()}} for part in (slice(cut), slice(cut, None))
    )
    settings = {"data.targets": "target", "data.test_fraction": 0}
    with tempfile.TemporaryDirectory() as name:
        cache = Path(name)

        def pretrained(space: str, data: dict) -> tuple:
            loaded = load_space(space, settings)
            loop = local_loop(loaded.task_class, loaded.config(), data, cache).run()
            return loop.task, loop.model

        starts = {
            "from scratch": None,
            "MtM on the other sessions": pretrained("mtm", others),
            "MtM on this session too": pretrained("mtm", others | study),
            "a decoder of the other sessions": pretrained("decode", others),
        }
        space = load_space("decode", settings | {"train.max_steps": STEPS})
        task = space.task_class
        # All of the last fifth, as a training split that is never trained on.
        tested = local_store(task, space.config({"data.val_fraction": 0}), exam, cache)
        for share in options.shares:
            for arm, earlier in starts.items():
                inherited = task.pretrained_settings(earlier[0]) if earlier and not isinstance(earlier[0], task) else {}
                scores = []
                for seed in range(options.seeds):
                    config = space.config(inherited | {"data.train_fraction": share, "train.seed": seed})
                    ours, start = task(config, local_store(task, config, study, cache).sessions), None
                    if earlier:
                        start = starting_weights(*earlier, ours, ours.build_model(), other_task=bool(inherited))
                    loop = local_loop(task, config, study, cache, start_weights=start).run()
                    scores.append(Exam(loop.task, tested, "train").score(loop.model.eval()).overall["d2"])
                print(
                    f"{share:.0%} of the labels, {arm}: {np.mean(scores):.3f} +/- {np.std(scores, ddof=1):.3f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
