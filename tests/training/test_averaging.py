import pytest
import torch
from torch import nn

from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.averaging import WeightAverage
from raytrain_neuro.training.exam import Exam
from tests.loops import make_loop, same_weights

NOISY = {"train.base_lr": 0.3, "train.epochs": 12, "train.lr_schedule": "constant"}
AVERAGED = NOISY | {"train.weight_average": 0.3}


@pytest.mark.parametrize("steps", [400, 4000])
def test_its_memory_is_a_share_of_the_steps_so_far(steps):
    model = nn.BatchNorm1d(1)
    average = WeightAverage(model, 0.25, sessions=1)
    for step in range(1, steps + 1):
        model.weight.data.fill_(step)
        model.running_mean.fill_(step)
        average.update(step)
    with average.applied():
        assert model.weight.item() == model.running_mean.item() == pytest.approx(0.8 * steps, rel=0.01)
    assert model.weight.item() == steps


def test_the_average_is_what_is_scored_and_kept_and_training_never_sees_it(cache):
    plain, averaged = (make_loop(cache, settings=one).run() for one in (NOISY, AVERAGED))
    assert [row["train/loss"] for row in plain.history] == [row["train/loss"] for row in averaged.history]
    objective = averaged.objective
    assert objective.signed(averaged.history[-1][objective.name]) > objective.signed(plain.history[-1][objective.name])
    scores = Exam(averaged.task, averaged._data, "val").score(averaged.model.eval())
    assert scores.overall[objective.score_name] == averaged.best_row[objective.name]


def test_resuming_is_exact(cache):
    whole, first, second = (make_loop(cache, settings=AVERAGED) for _ in range(3))
    while first.step < 15:
        first.advance(lambda: first.step == 15)
    second.load_state_dict(checkpoint.loads(checkpoint.dumps(first.state_dict())))
    assert second.run().history == whole.run().history and same_weights(second.best_weights, whole.best_weights)


def test_the_rate_rises_over_the_warm_up_steps(cache):
    loop = make_loop(
        cache, settings=NOISY | {"train.warmup_steps": 4, "train.log_every_steps": 1, "train.max_steps": 6}
    )
    rates = torch.tensor([row["step/lr"] for row in loop.run().history])
    assert (rates / rates[-1]).tolist() == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1])
