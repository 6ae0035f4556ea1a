"""Reads single-cell matrices into rows.

`cell_sources` finds the files, a format's reader gives each one's `Outline`, and `overlap` leaves out copies and
pairs the rest into sessions. `cell_rows` then loads a session as a `CellTable`, and writes it.
"""

from raytrain_neuro.data.cells.cell_rows import as_cell_table, read_cell_table, simulated_cells, write_cell_session
from raytrain_neuro.data.cells.cell_sources import find_cell_sources
from raytrain_neuro.data.cells.cell_table import (
    CellTable,
    Modality,
    are_counts,
    are_numbered,
    reading_cells,
    text_array,
)
from raytrain_neuro.data.cells.config import CellDataConfig, CellInfo, ModalityInfo, modality_column

__all__ = [
    "CellDataConfig",
    "CellInfo",
    "CellTable",
    "Modality",
    "ModalityInfo",
    "are_counts",
    "are_numbered",
    "as_cell_table",
    "find_cell_sources",
    "modality_column",
    "read_cell_table",
    "reading_cells",
    "simulated_cells",
    "text_array",
    "write_cell_session",
]
