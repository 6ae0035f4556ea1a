"""The built-in data: Poisson units that read out latent rotations which all sessions share."""

import numpy as np
import pandas as pd

from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents, FileCounts, on_bins
from raytrain_neuro.data.spikes.readers import SpikeSource

UNITS = (48, 64, 80, 56)
REGIONS = ("cortex", "thalamus", "striatum")
ROTATIONS_HZ = np.array([0.7, 1.3, 2.1])
TRIAL_SECONDS = 0.8
SESSION_SECONDS = 160.0
MEDIAN_RATE_HZ = 15.0
MAX_RATE_HZ = 300.0
MODULATION = 0.8


def sources() -> list[SpikeSource]:
    return [
        SpikeSource(f"simulated-{number}", options={"format": "simulation", "seed": number, "units": units})
        for number, units in enumerate(UNITS, 1)
    ]


def read(source: Source, config: SpikeDataConfig) -> Contents:
    random = keyed_generator("simulation", source.options["seed"])
    units = source.options["units"]
    regions = np.arange(units) * len(REGIONS) // units
    # Each region leans on its own rotation, so its neighbours say more of a unit than other regions do.
    emphasis = np.where(np.arange(len(ROTATIONS_HZ))[:, None] == regions, 1.0, 0.5)
    loadings = random.normal(size=(2 * len(ROTATIONS_HZ), units)) * np.tile(emphasis, (2, 1))
    loadings *= MODULATION / np.linalg.norm(loadings, axis=0)
    log_rates = np.log(MEDIAN_RATE_HZ) + 0.4 * random.normal(size=units)

    seconds = max(TRIAL_SECONDS, config.window or 0, config.bin_size)
    trials, bins = max(20, round(SESSION_SECONDS / seconds)), int(seconds / config.bin_size + 1e-6)
    latents = _latents(trials, (np.arange(bins) + 0.5) * config.bin_size, random)
    rates = np.minimum(np.exp(latents @ loadings + log_rates), MAX_RATE_HZ).reshape(-1, units)
    expected = (rates * config.bin_size).astype(np.float32)
    counts = random.poisson(expected)

    spikes = FileCounts(lambda: [counts], (trials, bins, units), config.bin_size)
    # The hand follows the slowest rotation, and the side that it first moves to is the trial's choice.
    velocity = latents[..., [0, len(ROTATIONS_HZ)]]
    return Contents(
        spikes,
        pd.DataFrame(index=range(units)),
        regions=[REGIONS[region] for region in regions],
        trials=spikes.trials().assign(choice=np.where(velocity[:, 0, 0] > 0, "right", "left")),
        series=lambda: [on_bins("velocity", velocity.reshape(-1, 2), config.bin_size)],
        notes=["This session is simulated, not recorded."],
        true_rates=expected,
        applied={"region_column": False, "target_kinds": config.supervised},
    )


def _latents(trials: int, times: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """(trials, bins, 2 x rotations), with unit variance. Each trial starts every rotation from a state of its own."""
    shape = (trials, 1, len(ROTATIONS_HZ))
    start = random.normal(size=shape) + 1j * random.normal(size=shape)
    states = start * np.exp(2j * np.pi * ROTATIONS_HZ * times[:, None])
    return np.concatenate([states.real, states.imag], axis=-1)
