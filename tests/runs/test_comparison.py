import warnings
from pathlib import Path

import numpy as np
import pytest

from raytrain_neuro import InputError, compare_runs, plots
from tests.local_run import local_run, new_run

TOY = Path(__file__).parents[1] / "toy.yaml"
MTM = TOY.parent / "tiny" / "mtm.yaml"


def test_runs_of_one_exam_are_compared_without_a_warning(tmp_path):
    one = local_run(tmp_path / "a" / "run", TOY)
    other = local_run(tmp_path / "b" / "run", TOY, overrides={"model.width": 3, "exam.batch_size": 2})
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        table = compare_runs([one, other.folder, new_run(tmp_path / "empty", TOY)])
        curves = plots.compare([one, other]).axes[0].lines
    scores = [one.winner().objective, other.winner().objective]
    assert table.run.tolist() == [str(one.folder), str(other.folder), "empty"]
    assert table.score.tolist()[:2] == scores == [curve.get_ydata()[-1] for curve in curves]
    assert table.exam.tolist() == [1, 1, 1] and table["model.width"].tolist()[:2] == [8, 3]
    assert "train.epochs" not in table


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"exam.seed": 4}, "exam.seed is 0 and 4"),
        ({"data.val_rows": [4, 3, 0]}, "data.val_rows is"),
        ({"search.objective": "fit"}, "the objective is"),
    ],
)
def test_other_settings_make_another_exam(tmp_path, overrides, reason):
    runs = [new_run(tmp_path / "a", TOY), new_run(tmp_path / "b", TOY, overrides=overrides)]
    with pytest.warns(UserWarning, match=reason):
        assert compare_runs(runs).exam.tolist() == [1, 2]


def test_other_data_or_another_task_makes_another_exam(tmp_path):
    counts = np.random.default_rng(0).poisson(1, (20, 10, 4))
    first = new_run(tmp_path / "a", MTM, data={"x": counts})
    with pytest.warns(UserWarning, match="session x has other content; only one has session y"):
        compare_runs([first, new_run(tmp_path / "b", MTM, data={"x": counts + 1, "y": counts})])
    with pytest.warns(UserWarning, match="the task is mtm and toy"):
        compare_runs([first, new_run(tmp_path / "c", TOY)])


@pytest.mark.parametrize("runs", [[], "runs/one"])
def test_a_list_is_needed(runs):
    with pytest.raises(InputError, match="list of runs"):
        compare_runs(runs)
