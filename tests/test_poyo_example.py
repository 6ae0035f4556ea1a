"""The POYO example trains, and predicts every bin that the exam scores."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import raytrain_neuro as rn
from tests.spike_files import make_spikes


def test_poyo_trains_and_predicts_the_held_out_bins_in_the_targets_units(monkeypatch):
    pytest.importorskip("torch_brain")
    example, handed = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "poyo.py")), []
    monkeypatch.setitem(vars(rn), "register_for_checkpointing", lambda *state: handed.extend(state) or 0)
    (times, units), clock = make_spikes(seconds=80), np.arange(0, 80, 0.01)
    speed = np.where(clock % 7 < 0.2, np.nan, 500 + np.sin(5 * clock))
    data = {"day": {"spike_times": times, "spike_units": units, "speed": speed, "speed_timestamps": clock}}
    small = {"lr": 1e-3, "decay": 0.1, "dropout": 0.1, "dim": 8, "steps": 3, "epochs": 2}

    scores = [one["val_r2"] for one in example["fit"](example["SPACE"] | small | {"files": data, "target": "speed"})]
    assert len(set(scores)) == 2 and max(scores) < 0.1  # The spikes are noise.
    made = example["predict"](handed[0], example["Sessions"](data, "speed"))["day"]
    _, val, test = rn.read(data, targets="speed")[0].datasets()
    scored = np.concatenate([one.times[one.known] for one in (val, test)])
    np.testing.assert_allclose(made["timestamps"], np.unique(scored.round(6)))
    np.testing.assert_allclose(made["speed"], 500, atol=5)
