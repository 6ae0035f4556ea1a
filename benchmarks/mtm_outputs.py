"""Whether MtM's outputs are fit to publish: how they decode, and how far they jump at a window's edge.

    python benchmarks/mtm_outputs.py DATA TARGET [--set KEY=VALUE ...]

The figures in the docs use the targets `cursor/vel` for reaching, `position` with `data.bin_size=0.2 data.window=8` for
the rats, and `ry` with `data.epochs=wake` for head direction.

It trains the `mtm` defaults without Ray. Targets: `denoised` and `latents` decode at least as well as smoothed spikes,
and no output's step at a window's edge is 1.2 times its mean step.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from raytrain_neuro.config.keys import parse_assignments
from raytrain_neuro.config.load import load_space
from raytrain_neuro.decoding.held_out import probe_scores
from raytrain_neuro.inference.predictor import Predictor, joined
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.preparation import local_store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("target")
    parser.add_argument("--set", nargs="+", default=[])
    options = parser.parse_args()
    torch.set_num_threads(1)
    space = load_space("mtm", {"data.targets": options.target} | parse_assignments(options.set))
    with tempfile.TemporaryDirectory() as cache:
        store = local_store(space.task_class, space.config(), [options.data.absolute()], Path(cache))
        loop = Loop(space.task_class(space.config(), store.sessions), store).run()
        predictor = Predictor(loop.task, loop.model.eval())
        probed = probe_scores(predictor, store)
        print(probed["decoding_result"])
        for data in store:
            print(data.session.id)
            for source, found in probed.get("decoding", {}).items():
                scores = found["by_session"].get(data.session.id, {})
                print(f"  from {source}:", ", ".join(f"{name} {value:.3f}" for name, value in scores.items()))
            edges, window = data.row_edges("train"), data.session.window
            longest = np.diff(edges).argmax()
            rows = joined(predictor.by_bin(data, "train", edges[None, longest : longest + 2]))
            for name in ("rates", "denoised", "latents"):
                steps = np.abs(np.diff(rows[name], axis=0)).mean(1)
                print(
                    f"  {name} jump {steps[window // 2 - 1 :: window // 2].mean() / steps.mean():.2f} times", flush=True
                )


if __name__ == "__main__":
    main()
