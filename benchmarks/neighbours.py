"""How well an embedding groups cells by type and mixes their batches. These aren't sums, so they are no exam scores."""

import numpy as np


def nearest(reference: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """(queries, k) rows of `reference`, by Euclidean distance, the closest first."""
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(n_neighbors=min(k, len(reference))).fit(reference).kneighbors(queries)[1]


def neighbour_accuracy(neighbour_labels: np.ndarray, labels: np.ndarray) -> float:
    """The share of cells whose label wins the vote of their (cells, k) neighbours. The closest breaks a tie.

    >>> neighbour_accuracy(np.array([["a", "b", "b"], ["c", "b", "a"]]), np.array(["b", "a"]))
    0.5
    """
    votes = (neighbour_labels[:, :, None] == neighbour_labels[:, None, :]).sum(axis=2)
    return float(np.mean(neighbour_labels[np.arange(len(labels)), votes.argmax(axis=1)] == labels))


def batch_mixing(neighbour_batches: np.ndarray, batches: np.ndarray, reference_batches: np.ndarray) -> float:
    """The share of (cells, k) neighbours from another batch, over the share by chance: 0 is apart, and 1 is mixed.

    >>> batch_mixing(np.array([["a", "b"], ["b", "b"]]), np.array(["a", "b"]), np.array(["a", "b"]))
    0.5
    """
    chance = sum(np.mean(batches == batch) * np.mean(reference_batches != batch) for batch in np.unique(batches))
    return float(np.mean(neighbour_batches != batches[:, None]) / chance)
