"""Means and standard deviations of a session's training split."""

import numpy as np

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData


class _Moments:
    """A running mean and deviation for each column, over the values that aren't NaN."""

    def __init__(self, columns: int) -> None:
        self.count, self.mean, self._squares = np.zeros((3, columns))

    def add(self, values: np.ndarray) -> None:
        # Merging centred chunks stays exact for a signal with a large offset, unlike a sum of squares.
        values = values.reshape(-1, len(self.mean)).astype(np.float64)
        count = (~np.isnan(values)).sum(0)
        mean = np.nansum(values, 0) / np.maximum(count, 1)
        gap, share = mean - self.mean, count / np.maximum(self.count + count, 1)
        self._squares += np.nansum((values - mean) ** 2, 0) + gap**2 * self.count * share
        self.mean += gap * share
        self.count += count

    def deviation(self) -> np.ndarray:
        """1 for a column that never varies, so that it can always divide."""
        deviation = np.sqrt(self._squares / np.maximum(self.count, 1))
        return np.where(deviation > 1e-9 * np.abs(self.mean), deviation, 1)


def behaviour_channels(shape: list[int]) -> int:
    """A channel for each of (values,), or one for a (height, width) map."""
    return shape[0] if len(shape) == 1 else len(shape) // 2


def behaviour_inputs(session: Session) -> int:
    """The channels that behaviour adds to the core's input."""
    return behaviour_channels(session.info["behaviour_shape"]) + ("behaviour_map" in session.columns)


def scaled_columns(session: Session) -> dict[str, int]:
    """How many means each column has: one for all pixels, one for each unit, and one for each channel."""
    info = session.info
    sizes = {"images": 1, "responses": len(info["unit_ids"]), "behaviour": behaviour_channels(info["behaviour_shape"])}
    return sizes | {name: size for name, size in (("behaviour_map", 1), ("eye_position", 2)) if name in session.columns}


def training_moments(data: SessionData) -> dict[str, np.ndarray]:
    """`<column>_mean` and `<column>_std`."""
    moments = {name: _Moments(size) for name, size in scaled_columns(data.session).items()}
    for chunk in data.chunks("train", size=max(1, 128 // (data.session.window or 1))):
        for name in moments.keys() & chunk.keys():
            moments[name].add(chunk[name])
    means = {f"{name}_mean": one.mean for name, one in moments.items()}
    return means | {f"{name}_std": one.deviation() for name, one in moments.items()}
