"""The built-in data: Poisson counts of simulated simple and complex cells that watch noise images."""

import numpy as np

from raytrain_neuro.data.images.recording import Recording
from raytrain_neuro.data.keys import keyed_generator

SIZE = 28
# Each session's images and cells.
SESSIONS = {"simulated-1": (600, 24), "simulated-2": (400, 16)}
MEAN_COUNT = 3.0


def simulate(session: str) -> Recording:
    """Even cells rectify one Gabor filter, and odd ones take the energy of a pair. Arousal scales them all."""
    trials, cells = SESSIONS[session]
    random = keyed_generator("simple and complex cells", session)
    images = _noise_images(random, trials)
    drive = images.reshape(trials, -1) @ _quadrature_pairs(random, cells).reshape(cells, -1).T
    simple = np.arange(cells) % 2 == 0
    rates = np.where(simple, np.maximum(drive.real, 0), np.abs(drive) ** 2)
    arousal = random.normal(size=(trials, 1))
    counts = random.poisson(MEAN_COUNT * (0.05 + rates / rates.mean(0)) * np.exp(0.2 * arousal))
    pupil = np.where(random.random((trials, 1)) < 0.02, np.nan, 40 + 5 * arousal)
    pixels = (128 + 40 * images[:, None]).clip(0, 255).round().astype(np.uint8)
    return Recording(
        trials,
        video=False,
        images=pixels.__getitem__,
        responses=counts.__getitem__,
        behaviour=pupil.__getitem__,
        unit_ids=[f"{'simple' if simple[cell] else 'complex'}-{cell}" for cell in range(cells)],
        notes=["This session is simulated: simple and complex cells that watch noise images."],
    )


def _noise_images(random: np.random.Generator, count: int) -> np.ndarray:
    """Noise whose amplitude falls with frequency, as in photographs."""
    frequency = np.hypot(np.fft.fftfreq(SIZE)[:, None], np.fft.rfftfreq(SIZE))
    images = np.fft.irfft2(np.fft.rfft2(random.normal(size=(count, SIZE, SIZE))) / (frequency + 0.05))
    return images / images.std()


def _quadrature_pairs(random: np.random.Generator, cells: int) -> np.ndarray:
    """(cells, height, width) complex Gabor filters that ignore the mean brightness."""
    y, x = np.mgrid[:SIZE, :SIZE] - (SIZE - 1) / 2
    centre_y, centre_x = random.uniform(-0.2 * SIZE, 0.2 * SIZE, (2, cells, 1, 1))
    angle, phase = random.uniform(0, 2 * np.pi, (2, cells, 1, 1))
    wavelength = random.uniform(6, 12, (cells, 1, 1))
    y, x = y - centre_y, x - centre_x
    envelope = np.exp(-(x**2 + y**2) / (2 * (0.35 * wavelength) ** 2))
    filters = envelope * np.exp(1j * (2 * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / wavelength + phase))
    return filters - envelope * filters.sum((1, 2), keepdims=True) / envelope.sum((1, 2), keepdims=True)
