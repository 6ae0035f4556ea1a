"""The data settings of single-cell files."""

from typing import Literal

from raytrain_neuro.data.config import DataConfig


class CellDataConfig(DataConfig):
    """How cells are read.

    Attributes:
        layer: The matrix of an .h5ad file to model: "X", "raw" or a layer's name. By default, the raw counts.
        batch_key: The column of `obs` that names each cell's batch. By default "batch", if there is one.
        matrix_rows: What the rows of a square .mtx file are. Any other's shape tells.
    """

    layer: str | None = None
    batch_key: str | None = None
    matrix_rows: Literal["features", "cells"] | None = None
