"""Small recordings with a known answer. In each of NULLS, the target `label` has nothing to do with the spikes."""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

UNITS, BINS, BIN_SIZE = 12, 2, 0.1


def scaled(values):
    return (values - values.mean(0)) / values.std(0)


def wandering(random, samples, time, *shape):
    """An autoregressive process with this time constant, and a variance of 1."""
    kept = np.exp(-1 / time)
    noise = random.normal(size=(samples + 5 * time, *shape))
    return lfilter([np.sqrt(1 - kept**2)], [1, -kept], noise, axis=0)[-samples:]


def drift(random, samples):
    """(samples, units) changes of log-rate: wandering, smooth, steady, and settling after the start."""
    share = np.linspace(0, 1, samples)[:, None]
    sources = [
        wandering(random, samples, samples // 8, 3),
        scaled(gaussian_filter1d(random.normal(size=(samples, 3)), samples / 30, axis=0)),
        scaled(np.hstack([share, np.exp(-5 * share)])),
    ]
    return 0.25 * np.hstack(sources) @ random.normal(size=(8, UNITS))


def coins(random, trials=200, chance=0.5):
    return (random.random(trials) < chance).astype(int)


def blocks(random, trials=600, shortest=20, longest=100):
    lengths = random.integers(shortest, longest + 1, trials // shortest + 2)
    sides = np.repeat(np.arange(len(lengths)) + random.integers(2), lengths) % 2
    return sides[random.integers(shortest) :][:trials]


def slow(random, bins=2000):
    return scaled(gaussian_filter1d(random.normal(size=bins), 20))


def trials(random, labels, log_rates=None, bins=BINS):
    log_rates = drift(random, len(labels)) if log_rates is None else log_rates
    counts = random.poisson(2 * np.exp(log_rates)[:, None], (len(labels), bins, UNITS))
    return {"counts": counts, "bin_size": BIN_SIZE, "trials/label": labels}


def continuous(random, signal, log_rates=None):
    log_rates = drift(random, len(signal)) if log_rates is None else log_rates
    return {"counts": random.poisson(np.exp(log_rates)), "bin_size": BIN_SIZE, "label": signal}


def tuned(labels, effect):
    """Log-rates that follow the labels, up for half the units and down for the others."""
    return effect * (labels[:, None] - 0.5 * (labels.dtype.kind == "i")) * np.resize([1, -1], UNITS)


def trial_length(random):
    labels = coins(random, 150)
    seconds = random.uniform(0.2, 0.4, len(labels)) + 0.2 * labels
    starts = 1 + np.cumsum(seconds + 0.2) - seconds
    spikes = int(starts[-1] * 10 * UNITS)
    return {
        "spike_times": np.sort(random.uniform(0, starts[-1] + 1, spikes)),
        "spike_units": random.integers(0, UNITS, spikes),
        "trials": np.column_stack([starts, starts + seconds]),
        "trials/label": labels,
    }


def padded(session, lengths):
    after = np.arange(session["counts"].shape[1]) >= lengths[:, None]
    return session | {"counts": np.where(after[..., None], np.nan, session["counts"])}


def padded_with_nan(random):
    labels = coins(random, 150)
    return padded(trials(random, labels, bins=6), random.integers(2, 5, len(labels)) + 2 * labels)


def units_missing_by_label(random):
    """Every trial has the same evoked response, which a filled gap lacks."""
    session = trials(random, labels := coins(random))
    session["counts"][:, 0] = random.poisson(0.3, (len(labels), UNITS))
    lost = (labels[:, None] == 1) & (random.random((len(labels), UNITS)) < 0.3 * (np.arange(UNITS) < 6))
    return session | {"counts": np.where(lost[:, None], np.nan, session["counts"])}


def share_of_the_trial(random):
    """A signal that rises through each trial, however long that is, and spikes that only mark its start."""
    lengths, bins = random.integers(6, 13, 120), np.arange(12)
    rates = np.exp(drift(random, 120)[:, None] + np.exp(-bins / 2)[:, None])
    signal = bins / lengths[:, None] + 0.1 * random.normal(size=(120, 12))
    return padded({"counts": random.poisson(rates), "bin_size": BIN_SIZE, "label": signal}, lengths)


def bump_in_each_trial(random, *, continuous=False):
    """A signal with the same course after each trial's start, and spikes that are flat."""
    lengths, bins = random.integers(8, 17, 80), np.arange(20)
    signal = np.exp(-((bins - 3) ** 2) / 2) + 0.1 * random.normal(size=(80, 20))
    session = padded({"counts": random.poisson(1, (80, 20, UNITS)), "bin_size": BIN_SIZE, "label": signal}, lengths)
    return session | {"counts": np.vstack(session["counts"]), "label": signal.ravel()} if continuous else session


def one_schedule(random):
    """Each day has the same blocks, and its rates settle in the same way."""
    labels, shared = blocks(random, 300, 10, 40), drift(random, 300)
    return [trials(random, labels, shared) for _ in range(3)]


NULLS = {
    "trial length": trial_length,
    "trials padded with NaN": padded_with_nan,
    "units missing by label": units_missing_by_label,
    "blocks of 20 to 100 trials": lambda random: trials(random, blocks(random)),
    "blocks in 3 short sessions": lambda random: [trials(random, blocks(random, 250)) for _ in range(3)],
    "one schedule on 3 days": one_schedule,
    "80:20 choices in blocks": lambda random: trials(random, coins(random, 400, 0.2 + 0.6 * blocks(random, 400))),
    "a slowly tiring animal": lambda random: trials(random, coins(random, 300, np.linspace(0.7, 0.3, 300))),
    "a rare class": lambda random: trials(random, coins(random, 300, 0.1)),
    "trials sorted by class": lambda random: trials(random, np.arange(200) // 50),
    "60 classes, 3 trials each": lambda random: trials(random, np.repeat(random.permutation(60).astype(str), 3)),
    "alternating blocks of 20": lambda random: trials(random, blocks(random, 400, 20, 20)),
    "a fixed cycle of 4": lambda random: trials(random, np.arange(200) % 4),
    "a slow signal": lambda random: continuous(random, slow(random)),
    "a random walk": lambda random: continuous(random, random.normal(size=2000).cumsum()),
    "a fast signal with a slow part": lambda random: continuous(
        random, wandering(random, 2000, 2) + 0.5 * wandering(random, 2000, 300)
    ),
    "a signal that follows the trial's time": share_of_the_trial,
}
# These fool only a network that can count the bins from a window's edge.
NULLS_FOR_AN_LSTM = {
    "a bump in trials of any length": bump_in_each_trial,
    "a bump after each pause": lambda random: bump_in_each_trial(random, continuous=True),
}


def one_place(random, effect=0.8, trials=200, in_blocks=False):
    """Three regions drift alike. The label shows only in B, from 0.2 to 0.3 s, and only in context x."""
    labels, contexts = coins(random, trials), np.array(["x", "y"])[coins(random, trials, 0.3)]
    labels = blocks(random, trials, 2, 8) if in_blocks else labels
    log_rates = drift(random, trials)[:, None].repeat(8, 1)
    log_rates[:, 4:6, 4:8] += (tuned(labels, effect)[:, 4:8] * np.where(contexts == "x", 1, 0)[:, None])[:, None]
    session = {"counts": random.poisson(2 * np.exp(log_rates)), "bin_size": 0.05, "regions": np.repeat([*"ABC"], 4)}
    return session | {"trials/label": labels, "trials/context": contexts}
