"""The run's HTML report, and the tables that go with it."""

import gc
import logging
from pathlib import Path

from raytrain_neuro.messages import describe, printable
from raytrain_neuro.reports.snapshot import Snapshot
from raytrain_neuro.runs.run import Run


def write_report_and_tables(run: Run) -> Path | str:
    # Imported here, so that nobody pays for them before a report is due.
    from raytrain_neuro.reports.export import export_tables
    from raytrain_neuro.reports.page import render

    snapshot = Snapshot.of(run)
    collecting = gc.isenabled()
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
        logging.getLogger("raytrain_neuro").warning(printable(message))
