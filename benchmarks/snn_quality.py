"""The spiking classifier's accuracy on the test images, beside the baselines'.

python benchmarks/snn_quality.py RUN              # a finished run's winner
python benchmarks/snn_quality.py --data PATH      # the space's defaults, trained here without Ray
"""

import argparse
import math
import tempfile
from pathlib import Path

from raytrain_neuro.config.load import load_space
from raytrain_neuro.runs.run import load_run
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.preparation import local_store


def trained(space_name, description, cache):
    """The task, model, prepared data and split that the command line asks for."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", nargs="?", help="a finished run folder")
    parser.add_argument("--data", nargs="+", type=Path, default=[], help="used without a run; default: built-in data")
    parser.add_argument("--split", choices=["val", "test"], default="test", help="use val while choosing settings")
    arguments = parser.parse_args()
    if arguments.run:
        run = load_run(arguments.run)
        return (best := run.predictor(ensemble=False)).task, best.module, run.store(), arguments.split
    space = load_space(space_name)
    store = local_store(space.task_class, space.config(), [path.resolve() for path in arguments.data], cache)
    task = space.task_class(space.config(), store.sessions)
    return task, Loop(task, store).run().model.eval(), store, arguments.split


def main(cache):
    task, model, store, split = trained("snn", __doc__, cache)
    for data in store:
        images, exam = data.session.rows[split], Exam(task, [data], split)
        print(f"{data.session.id}: {images} {split} images, accuracy and its standard error")
        for name, candidate in {"spiking": model, **task.baselines(data)}.items():
            accuracy = exam.score(candidate).overall["accuracy"]
            print(f"  {name:12}{accuracy:7.1%} +- {math.sqrt(accuracy * (1 - accuracy) / images):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
