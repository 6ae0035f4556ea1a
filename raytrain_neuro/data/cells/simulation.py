"""Simulated cells with paired RNA and protein counts, known types and a batch effect."""

import numpy as np
from scipy import sparse, special

from raytrain_neuro.data.cells.table import CellTable, Modality
from raytrain_neuro.data.keys import keyed_generator

CELLS, TYPES, BATCHES, FACTORS = 600, 6, 2, 5
# Features, and the typical total count of a cell.
MODALITIES = {"protein": (12, 300), "rna": (100, 400)}
DISPERSION = 8.0


def simulate() -> CellTable:
    random = keyed_generator("cells")
    types, batches = random.integers(TYPES, size=CELLS), random.integers(BATCHES, size=CELLS)
    states = random.normal(size=(TYPES, FACTORS))[types] + 0.4 * random.normal(size=(CELLS, FACTORS))
    modalities = {}
    for name, (features, depth) in MODALITIES.items():
        logits = states @ random.normal(0, 0.4, (FACTORS, features)) + random.normal(size=features)
        logits += random.normal(0, 0.4, (BATCHES, features))[batches]
        means = special.softmax(logits, axis=1) * depth * random.lognormal(0, 0.4, (CELLS, 1))
        counts = random.negative_binomial(DISPERSION, DISPERSION / (DISPERSION + means))
        modalities[name] = Modality(_named(name, np.arange(features)), sparse.csr_matrix(counts.astype(np.int32)))
    annotations = {"batch": _named("batch", batches), "cell_type": _named("type", types)}
    return CellTable(_named("cell", np.arange(CELLS)), modalities, annotations)


def _named(word: str, numbers: np.ndarray) -> np.ndarray:
    return np.array([f"{word}_{number}" for number in numbers])
