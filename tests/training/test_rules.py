import numpy as np
import pytest
import torch

from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.config import TrainConfig
from raytrain_neuro.training.schedule import Rates, Stopping
from raytrain_neuro.training.task import Phase


def test_the_cycle_is_torchs_onecycle():
    ours, theirs = (torch.optim.AdamW([torch.zeros(1, requires_grad=True)], lr=0.01) for _ in range(2))
    rates = Rates([Phase(ours, None)], TrainConfig(lr_schedule="onecycle"), 70)
    reference = torch.optim.lr_scheduler.OneCycleLR(theirs, 0.01, 70, pct_start=0.15, div_factor=10)
    for step in range(69):
        rates.apply(step, 0)
        for key in ("lr", "betas"):
            assert ours.param_groups[0][key] == pytest.approx(theirs.param_groups[0][key], rel=1e-9)
        theirs.step()
        reference.step()


def test_a_cut_lowers_every_optimiser_together():
    optimisers = [torch.optim.RMSprop([torch.zeros(1, requires_grad=True)], lr=rate) for rate in (1.0, 0.1)]
    Rates([Phase(one, None) for one in optimisers], TrainConfig(lr_decay=0.5), 10).apply(3, 2)
    assert [optimiser.param_groups[0]["lr"] for optimiser in optimisers] == [0.25, 0.025]


def verdicts(scores, **settings):
    stopping, config = Stopping(), TrainConfig(**settings)
    return "".join(stopping.observe(score, epoch + 1, config)[0] for epoch, score in enumerate(scores)), stopping.cuts


@pytest.mark.parametrize(
    ("scores", "settings", "expected"),
    [
        ([1, 0, 2, 0, 0], {"patience": 2}, ("ccccs", 0)),
        ([1, 1.05, 1.09], {"patience": 2, "tolerance": 0.1}, ("ccs", 0)),
        ([1, 1.06, 1.12], {"patience": 2, "tolerance": 0.1}, ("ccc", 0)),
        ([1, 0, 0, 0, 0], {"patience": 2, "burn_in": 3}, ("ccccs", 0)),
        ([1] + [0] * 6, {"patience": 2, "plateau_patience": 2, "wait_n_lrs": 2}, ("ccccccs", 2)),
        ([1] + [0] * 6, {"patience": 2, "lr_decay_steps": 3}, ("ccrcrcs", 2)),
        ([1] + [0] * 4, {"patience": 2, "lr_decay_steps": 2, "restore_best": False}, ("ccccs", 1)),
    ],
)
def test_stopping(scores, settings, expected):
    assert verdicts(scores, **settings) == expected


def test_a_checkpoint_keeps_nested_state_and_tied_weights(tmp_path):
    tied = torch.arange(6.0).view(2, 3)
    (tmp_path / "c").write_bytes(
        checkpoint.dumps({0: {"a": tied, "b": tied.T}, "betas": (0.9, None), "tensor": [np.arange(2), "x"]})
    )
    state = checkpoint.load(tmp_path / "c")
    assert torch.equal(state[0]["b"], tied.T) and state["betas"] == (0.9, None)
    assert state["tensor"][0].tolist() == [0, 1] and state["tensor"][1] == "x"
