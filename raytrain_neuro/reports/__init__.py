"""Writes a run's HTML report, and its trials and history as CSV and Parquet."""

import gc
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import describe, warn
from raytrain_neuro.runs.run import Run, Snapshot

# A spreadsheet runs a cell that starts so, even if it is quoted, unless an apostrophe comes first.
FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def write_report_and_tables(run: Run) -> Path | str:
    from raytrain_neuro.reports.page import render  # Here, so that nobody pays for it before a report is due.

    snapshot, collecting = Snapshot.of(run), gc.isenabled()
    gc.disable()  # Figures make enough objects to set off full collections, which are slow once torch is loaded.
    try:
        run.files.report.write_bytes(render(snapshot).encode())
    finally:
        if collecting:
            gc.enable()
    export_tables(snapshot)
    return run.files.report.public


def write_report(run: Run) -> None:
    """For the end of a search, which has its result whatever happens here: a failure is logged, not raised."""
    try:
        write_report_and_tables(run)
    except Exception as error:
        message = f"The report is incomplete ({describe(error)}). To try again: raytrain-neuro report {run.folder}"
        warn(message)


def write_csv(frame: pd.DataFrame, file: Storage) -> None:
    harmless = frame.replace(FORMULA, r"'\1", regex=True)
    harmless.columns = frame.columns.str.replace(FORMULA, r"'\1", regex=True)
    with file.writing() as scratch:
        pyarrow.csv.write_csv(pa.Table.from_pandas(harmless), scratch)


def export_tables(run: Run) -> None:
    for name, frame in (("trials", run.trials), ("history", run.history)):
        # A column has one type, so choices such as [1, round] become text. So does a column with no values.
        kinds = {title: set(map(type, column.dropna())) for title, column in frame.items() if column.dtype == object}
        frame = frame.astype({title: "string" for title, types in kinds.items() if types != {bool}})
        csv, parquet = run.files.tables[name]
        write_csv(frame, csv)
        with parquet.writing() as scratch:
            pyarrow.parquet.write_table(pa.Table.from_pandas(frame).replace_schema_metadata(), scratch)
