"""Scores by region, time, number of units and condition."""

import numpy as np
import pytest
import torch

from raytrain_neuro import InputError, evaluate, report
from raytrain_neuro.commands.breakdown import write_breakdown
from raytrain_neuro.decoding.null_test import DRAWS, corrected_p_values
from raytrain_neuro.decoding.subsets import Subset, subset_results
from raytrain_neuro.runs.breakdown import Breakdown, breakdown_files
from tests import simulated
from tests.local_run import local_breakdown, local_run, new_run
from tests.tasks.decode import behaviour

DATA = {"s": simulated.one_place(np.random.default_rng(0), effect=1.2)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return local_run(tmp_path_factory.mktemp("by"), behaviour.SPACE, data=DATA, overrides={"data.targets": "label"})


def found(document, *labels):
    return [tuple(map(row.get, labels)) for row in document["rows"] if row["p_corrected"] < 0.05]


def test_only_the_region_that_has_the_label_is_found_and_fits_are_not_repeated(run):
    fitted = []
    first = local_breakdown(run, "region", DATA, folds=2, fitted=fitted)
    assert found(first, "region", "units") == [("B", 4)] and len(fitted) == 3
    assert all(row["low"] < row["mean"] < row["high"] and abs(row["chance"] - 0.5) < 0.05 for row in first["rows"])
    next((run.files.evaluation.local / "fits").iterdir()).unlink()
    assert local_breakdown(run, "region", DATA, folds=2, fitted=fitted) == first and len(fitted) == 4


def test_only_its_time_and_its_context_are_found_and_are_in_the_report(run):
    by_time, by_context = (local_breakdown(run, by, DATA, folds=2, window=0.1) for by in ("time", "context"))
    assert (0.2, 0.3) in found(by_time, "start", "end") and {*found(by_time, "time")} <= {(0.2,), (0.25,), (0.3,)}
    assert found(by_context, "trained_on", "tested_on") == [("x", "x")] and len(by_context["rows"]) == 4
    for document in (by_time, by_context):
        write_breakdown(run, document)
    result = Breakdown(breakdown_files(run.files))
    assert len(result.table) == 11 and len(result.figure().axes) == 3 and "Westfall" in result.methods
    assert (run.files.evaluation / "by-time.pdf").exists() and (run.files.evaluation / "by-time.csv").exists()
    page = report(run).read_text(encoding="utf-8")
    assert "By context, as a table" in page and "It couldn" not in page


def test_no_spike_from_outside_a_window_or_a_region_reaches_its_estimates(run, tmp_path):
    other = DATA["s"]["counts"] + 1
    other[:, 4:6, 4:8] -= 1
    changed = new_run(
        tmp_path, behaviour.SPACE, data={"s": DATA["s"] | {"counts": other}}, overrides={"data.targets": "label"}
    )
    ours, theirs = (
        list(subset_results(one.task({}), one.store()[0], Subset("B", 4, (0.2, 0.3)), 1, 1))[1]
        for one in (run, changed)
    )
    assert torch.equal(ours.blocks[0].sums, theirs.blocks[0].sums)


def test_a_signal_is_decoded_better_from_more_units(tmp_path):
    data = {"s": behaviour.running(units=5)}
    run = local_run(tmp_path, behaviour.SPACE, data=data, overrides={"data.targets": ["position[0]", "heading"]})
    rows = local_breakdown(run, "units", data, folds=2, draws=1)["rows"]
    assert [row["units"] for row in rows[::2]] == [1, 2, 4, 5] and rows[-1]["score"] == "circular_error"
    assert rows[-2]["mean"] > rows[0]["mean"] and rows[-1]["mean"] < rows[1]["mean"] and rows[-1]["p_corrected"] < 0.05
    with pytest.raises(InputError, match="one value a trial"):
        evaluate(run, by="time")


def test_the_correction_is_sidaks_for_independent_tests_and_nothing_for_the_same_one():
    nulls = np.random.default_rng(0).normal(size=(10, DRAWS))
    assert corrected_p_values([(2.0, one) for one in nulls]) == pytest.approx([1 - 0.97725**10] * 10, abs=0.01)
    assert corrected_p_values([(2.0, nulls[0])] * 10) == pytest.approx([0.02275] * 10, abs=0.004)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"by": "time", "window": 0.07}, "multiple of the bins' 0.05 s"),
        ({"by": "region", "units": 5}, "largest region of any session has 4 units"),
        ({"by": "region", "window": 0.1}, "--window is for --by time"),
        ({"by": "units", "runner_up": True}, "leave out --runner-up"),
        ({"by": "units", "device": "gpu"}, "leave out --device gpu"),
        ({"by": "contxt", "data": DATA}, "Did you mean context?"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_ray_starts(run, options, words):
    with pytest.raises(InputError, match=words):
        evaluate(run, **options, progress=False)


def test_chance_knows_the_condition_as_the_decoder_does_and_one_class_is_not_decoded(tmp_path):
    random = np.random.default_rng(0)
    group = simulated.coins(random)
    session = simulated.trials(random, 3 * group + random.normal(size=200))
    data = {"s": session | {"trials/group": np.float32(0.1) * group, "trials/hit": group * simulated.coins(random)}}
    run = local_run(tmp_path / "a", behaviour.SPACE, data=data, overrides={"data.targets": "label"})
    same = [
        row for row in local_breakdown(run, "group", data, folds=2)["rows"] if row["trained_on"] == row["tested_on"]
    ]
    assert [row["tested_on"] for row in same] == ["0", "0.1"] and all(abs(row["chance"]) < 0.3 for row in same)
    run = local_run(tmp_path / "b", behaviour.SPACE, data=data, overrides={"data.targets": "hit"})
    document = local_breakdown(run, "group", data, folds=2)
    assert len(document["rows"]) == 1 and "trained_on 0, tested_on 0.1" in document["result"]
