"""The run's HTML report."""

from pathlib import Path

from raytrain_neuro.results.run import Run


def write_report(run: Run) -> Path:
    return run.files.report
