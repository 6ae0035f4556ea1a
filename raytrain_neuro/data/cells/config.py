"""The settings with which cells are read, and what is then known of a session."""

import hashlib
import json
from typing import ClassVar, Literal, TypedDict

from raytrain_neuro.data.config import DataConfig
from raytrain_neuro.data.session import InfoFields


class CellDataConfig(DataConfig):
    """How cells are read.

    Attributes:
        layer: The matrix of an .h5ad file to model: "X", "raw" or a layer's name. By default, the raw counts.
        batch_key: The column of `obs` that names each cell's batch. By default "batch", if there is one.
        matrix_rows: What the rows of a square .mtx file are. Any other's shape tells.
    """

    has_folds: ClassVar[bool] = False
    idle_causes: ClassVar[dict[str, str]] = DataConfig.idle_causes | {
        "layer": "no session is AnnData, so each has only the matrix X",
        "batch_key": "no session takes its batches from a column of obs",
        "matrix_rows": "no file is a square .mtx matrix that leaves open what its rows are",
    }

    layer: str | None = None
    batch_key: str | None = None
    matrix_rows: Literal["features", "cells"] | None = None


class ModalityInfo(TypedDict):
    features: list[str]
    counts: bool  # Every value is a whole number, and none is negative.
    negative: bool


class CellInfo(InfoFields):
    """Of a session of cells. Both fields are sorted by name."""

    batches: list[str]
    modalities: dict[str, ModalityInfo]

    @property
    def panel(self) -> str:
        """A key that is the same for sessions that measure the same features."""
        panel = sorted((name, about["features"], about["counts"]) for name, about in self.modalities.items())
        return hashlib.sha256(json.dumps(panel).encode()).hexdigest()[:12]


def modality_column(modality: str) -> str:
    return f"values/{modality}"
