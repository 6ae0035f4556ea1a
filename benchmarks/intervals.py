"""The coverage and width of a decoder's 90% intervals, pooled over ten folds. Target: 85 to 95%.

    python benchmarks/intervals.py OUT DATA=TARGET ... [--steps 600]

Each fold trains the `decode` defaults, whose weights are kept in OUT. The width is relative to that of a fixed interval
that holds as many of the same test values, for each session and column.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from raytrain_neuro.config.load import load_space
from raytrain_neuro.decoding.uncertainty import calibrations, decode_split, with_features
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.preparation import local_store

FOLDS, SHARES = 10, (1.0, 0.5, 0.0)


def measure(out: Path, data: Path, target: str, steps: int) -> None:
    space, sessions = load_space("decode", {"data.targets": target, "train.max_steps": steps}), {}
    for fold in range(FOLDS):
        config = space.config({"data.folds": FOLDS, "data.fold": fold})
        store = local_store(space.task_class, config, [data], out / "cache")
        task, file = space.task_class(config, store.sessions), out / f"{data.stem}-{steps}-{fold}.safetensors"
        if not file.exists():
            file.write_bytes(checkpoint.dumps(Loop(task, store).run().best_weights))
        predictor = with_features(Predictor.of([(task, checkpoint.load(file))]))
        for one in store:
            tests = [decode_split(predictor, one, "test", share)[target] for share in SHARES]
            calibration = calibrations(predictor, one)[target]
            halves = [calibration.half_widths(test.estimates, test.features) for test in tests]
            sessions.setdefault(one.session.id, []).append(np.stack([*halves, *(test.errors for test in tests)]))
    each = [column for folds in sessions.values() for column in np.concatenate(folds, 1).transpose(2, 0, 1)]
    halves, errors = np.split(np.hstack(each), 2)
    coverage, widths = (errors <= halves).mean(1), halves.mean(1)
    fixed = np.mean([one[0].mean() / np.quantile(one[3], np.mean(one[3] <= one[0])) for one in each])
    print(f"{data.name}: {coverage[0]:.1%} are inside, at {fixed:.2f} times the width of a fixed interval")
    for share, inside, width in list(zip(SHARES, coverage, widths, strict=True))[1:]:
        print(f"  with {share:.0%} of the spikes: {inside:.1%}, at {width / widths[0]:.1f} times the usual width")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="+", metavar="DATA=TARGET")
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for data, _, target in (case.partition("=") for case in options.cases):
        measure(options.out, Path(data), target, options.steps)


if __name__ == "__main__":
    main()
