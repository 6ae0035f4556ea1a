"""Small sessions whose spikes follow their behaviour."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from tests.loops import tiny

SPACE = tiny("decode")
LEARNING = {"model.width": 16, "train.epochs": 60, "train.validate_every": 20, "train.base_lr": 0.02}
NOISY = {"model.unit_dropout": 0.25, "model.bin_dropout": 0.15, "model.offset_noise": 0}


def running(seed=0, bins=2400, units=12, bin_size=0.05):
    """Continuous counts, with a position, a heading and a state for each bin."""
    random = np.random.default_rng(seed)
    path = gaussian_filter1d(random.normal(size=(bins, 2)), 6, axis=0)
    path /= path.std()
    counts = random.poisson(np.exp(0.8 * path @ random.normal(size=(2, units))).clip(max=30))
    behaviour = {"position": 500 + 20 * path, "heading": np.degrees(np.arctan2(*path.T)) % 360}
    return {"counts": counts, "bin_size": bin_size, "state": np.where(path[:, 0] > 0, 7, 3), **behaviour}


def choosing(seed=0, trials=90, units=10, classes=("left", "right", "=no go")):
    """Trials, each with a side and a reward."""
    random = np.random.default_rng(seed)
    sides, rewards = np.arange(trials) % len(classes), random.normal(size=trials)
    drive = random.normal(size=(len(classes), units))[sides] + 0.5 * rewards[:, None] * random.normal(size=units)
    counts = random.poisson(np.exp(drive)[:, None], (trials, 8, units))
    return {"counts": counts, "bin_size": 0.05, "side": np.array(classes)[sides], "reward": rewards}


def spikes_alone(session):
    return {key: session[key] for key in ("counts", "bin_size")}
