"""The data settings of single-cell files."""

from typing import ClassVar, Literal

from raytrain_neuro.data.config import DataConfig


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
