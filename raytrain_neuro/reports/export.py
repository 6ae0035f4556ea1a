"""A run's trials and history as CSV and Parquet."""

from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from raytrain_neuro.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet runs a cell that starts with one of these, even if it is quoted.
FORMULA_STARTS = ("=", "+", "-", "@")


def as_text(text: str | None) -> str | None:
    """A CSV cell that a spreadsheet shows instead of running."""
    risky = text and (text.lstrip().startswith(FORMULA_STARTS) or text[0] in "\t\r")
    return f"'{text}" if risky else text


def _column(values: "pd.Series[Any]") -> pa.Array:
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # Choices of mixed types, such as [1, round].
        return pa.array([None if value is None else str(value) for value in values], pa.string())
    return array.cast(pa.string()) if pa.types.is_null(array.type) else array


def export_tables(run: Run) -> None:
    """Write trials.csv, trials.parquet, history.csv and history.parquet in the run folder."""
    for name, frame in (("trials", run.trials), ("history", run.history)):
        columns = {title: _column(frame[title]) for title in frame.columns}
        shown = {
            as_text(title): pa.array(map(as_text, array.to_pylist()), array.type)
            if array.type in (pa.string(), pa.large_string())
            else array
            for title, array in columns.items()
        }
        csv, parquet = run.files.tables[name]
        for path, write, table in (
            (csv, pyarrow.csv.write_csv, shown),
            (parquet, pyarrow.parquet.write_table, columns),
        ):
            with path.writing() as scratch:
                write(pa.table(table), scratch)
