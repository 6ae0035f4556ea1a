import csv
from pathlib import Path

import pandas as pd
import pytest

from raytrain_neuro.reports import export_tables
from raytrain_neuro.runs.folder import history_lines
from tests.local_run import end_at_once, local_run, new_run

TOY = Path(__file__).parents[1] / "toy.yaml"


def test_both_formats_hold_the_runs_tables(tmp_path):
    run = local_run(tmp_path / "run", TOY, [{}, {"train.base_lr": 1e-4}])
    export_tables(run)
    for name, table in (("trials", run.trials.drop(columns="cause")), ("history", run.history)):
        for read, suffix in ((pd.read_csv, "csv"), (pd.read_parquet, "parquet")):
            pd.testing.assert_frame_equal(
                read(run.folder / f"{name}.{suffix}")[table.columns], table, check_dtype=False
            )


@pytest.mark.parametrize("cause", ["=SUM(A1)", "+1", "-2+3", "@x", "\t=1", ' =a,"b"\nc'])
def test_a_formula_stays_text_in_the_csv_and_unchanged_in_parquet(tmp_path, cause):
    run = new_run(tmp_path / "run", TOY)
    end_at_once(run, "failed", cause)
    history = run.files.trial(0).history_file
    history.write_bytes(history_lines([{"epoch": 1, cause: -1.5}]))
    export_tables(run)
    trials, history = (
        list(csv.DictReader((run.folder / name).read_text().splitlines(True))) for name in ("trials.csv", "history.csv")
    )
    assert trials[0]["cause"] == f"'{cause}"
    assert history[0][f"'{cause}"] == "-1.5"
    assert pd.read_parquet(run.folder / "trials.parquet").cause[0] == cause


def test_choices_of_mixed_types_become_text(tmp_path):
    space = tmp_path / "space.yaml"
    space.write_text(f"extends: {TOY}\ntrain: {{batches_per_step: {{choices: [1, round]}}}}")
    run = local_run(tmp_path / "run", space, [{"train.batches_per_step": choice} for choice in (1, "round")])
    export_tables(run)
    assert pd.read_parquet(run.folder / "trials.parquet")["train.batches_per_step"].tolist() == ["1", "round"]
