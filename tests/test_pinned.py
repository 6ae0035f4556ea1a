"""Fixed-seed losses, scores and predictions of every task, which no refactor may change.

After a change that is meant to alter them, `python -m tests.test_pinned` stores the new ones.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from raytrain_neuro import load_run, predict
from tests.local_run import ensemble_of_all, local_evaluation, local_run
from tests.loops import TESTS, tiny
from tests.tasks.decode.behaviour import NOISY

PINNED = TESTS / "fixtures" / "pinned.json"
TASKS = ("mtm", "decode", "vision", "cells", "snn")
# Given here, so that retuning the space changes nothing that is pinned.
MTM = {"model.body": "transformer", "model.extend_smoothing": False, "model.forecast_dropout": 0.75}
MTM |= {"masking.ratio": 0.55, "masking.weights.causal": 1.6, "masking.per_window": False}
MTM |= {"train.stitcher_lr_scale": 0.1, "train.readout_l2": 300}


def summary(name, values):
    """A weighted mean also notices values that have changed places."""
    values = np.asarray(values)
    if values.dtype.kind not in "biuf":
        return {}
    flat = np.nan_to_num(values.astype(float).ravel())
    return {f"{name} size": flat.size, f"{name} mean": flat @ np.random.default_rng(0).random(flat.size) / flat.size}


def model_outputs(task, run, model, written):
    session, random = run.record.sessions[0], np.random.default_rng(0)
    if task == "mtm":
        counts = written["counts"][:95]
        hidden = random.random(counts.shape[1]) < 0.3
        log_rates = {
            mode: model.predict(counts[None, :10], session=session.id, hidden=hidden, mode=mode)
            for mode in ("neuron", "causal")
        }
        return model.outputs(counts, session=session.id) | log_rates
    if task == "decode":
        return model.predict(written["counts"][:700], session=session.id)
    rows = run.store()[0].read("val", limit=20)
    given = {"vision": "images", "cells": "values/rna", "snn": "image"}[task]
    return {"outputs": model.predict({"rna": rows[given]} if task == "cells" else rows[given], session=session.id)}


def measured(task, out):
    # In float64, so that another processor's rounding stays far below the tolerance.
    settings = {"train.precision": "float64"} | {"decode": NOISY, "mtm": MTM}.get(task, {})
    trials = [{}, {"train.seed": 7}] if task in ("mtm", "decode") else [{}]
    run = local_run(out, tiny(task), trials, baselines=task != "decode", overrides=settings)
    run, found = load_run(out), {}
    for place, row in enumerate(run.history.to_dict("records")):
        found |= {f"row {place} {name}": one for name, one in row.items() if name.count("/") == 1 and one == one}
    for model, entry in run.baselines.items():
        found |= {f"{model} {name}": score for name, score in entry["scores"].items()}
    _, evaluation = local_evaluation(run, run.winner(), 1)
    found |= {f"test {row.score}": row.mean for row in evaluation.scores.itertuples()}
    for row in evaluation.gains.itertuples():
        found |= {f"{row.score} over {row.baseline} {end}": getattr(row, end) for end in ("gain", "within_low")}
    found |= {f"p for {row.target}": row.p_value for row in evaluation.null.itertuples()}
    with np.load(predict(run)[0]) as file:
        written = dict(file)
    outputs = {"predict": written, "best_model": model_outputs(task, run, run.best_model(), written)}
    if len(trials) > 1:
        scores, ensemble = ensemble_of_all(run)
        found |= {f"ensemble {name}": score for name, score in scores.items()}
        outputs["ensemble"] = model_outputs(task, run, ensemble, written)
    for source, arrays in outputs.items():
        for name, values in arrays.items():
            found |= summary(f"{source} {name}", values)
    return {name: float(f"{value:.8g}") for name, value in found.items() if value is not None and value == value}


@pytest.mark.parametrize("task", TASKS)
def test_results_are_the_pinned_ones(task, tmp_path):
    pinned = json.loads(PINNED.read_text())[task]
    assert measured(task, tmp_path / "run") == pytest.approx(pinned, rel=1e-3, abs=1e-4)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        PINNED.write_text(json.dumps({one: measured(one, Path(folder, one)) for one in TASKS}, indent=0) + "\n")
