import numpy as np
import pytest

from tests.local_run import local_evaluation, local_run
from tests.loops import TOY


def evaluate(folder, train_rows, held_rows):
    settings = {"data.train_rows": train_rows, "data.val_rows": held_rows, "train.epochs": 15}
    run = local_run(folder, TOY, overrides=settings)
    return run, *local_evaluation(run, run.winner(), 3)


@pytest.mark.parametrize(
    ("train_rows", "held_rows", "resampled"),
    [([40] * 4, [20] * 4, "sessions"), ([60], [70], "blocks")],
)
def test_gains_are_paired_and_lie_in_their_interval(tmp_path, train_rows, held_rows, resampled):
    run, child, result = evaluate(tmp_path, train_rows, held_rows)
    assert child.trials["train.seed"].tolist() == [1, 2, 3]
    error = result.scores.set_index("score").loc["error"]
    assert error.sd > 0
    zero = np.mean([np.mean(data.read("test")["y"] ** 2) for data in run.store()])
    (gain,) = result.gains.itertuples()
    assert gain.gain == pytest.approx(zero - error["mean"])
    assert 0 < gain.low < gain.gain < gain.high
    assert result.document["resampled"] == resampled
    assert result.by_session.query("score == 'error'")["mean"].mean() == pytest.approx(error["mean"])
