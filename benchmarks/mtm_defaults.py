"""Test bits per spike of the `mtm` defaults, with no search, beside the GLM's.

python benchmarks/mtm_defaults.py DATA ...
"""

import argparse
import tempfile
from pathlib import Path

import torch

from raytrain_neuro.commands.scoring import baseline_scores
from raytrain_neuro.config.load import load_space
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.preparation import local_store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    torch.set_num_threads(1)
    keep_freed_memory()
    space = load_space("mtm")
    for data in parser.parse_args().data:
        with tempfile.TemporaryDirectory() as cache:
            store = local_store(space.task_class, space.config(), [data.absolute()], Path(cache))
            task = space.task_class(space.config(), store.sessions)
            ours = Exam(task, store, "test").score(Loop(task, store).run().model.eval())
            glm = baseline_scores(task, store, "test")["smoothing + GLM"]
        print(f"{data.name}: GLM {glm.overall['bps']:.4f}, defaults {ours.overall['bps']:.4f}", flush=True)


if __name__ == "__main__":
    main()
