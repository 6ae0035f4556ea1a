"""What would go wrong on a GPU, found without one."""

import numpy as np
import pytest
import torch

from raytrain_neuro import predict
from raytrain_neuro.commands.ensembling import choose_ensemble
from raytrain_neuro.data import batch as on_device
from tests.local_run import local_run
from tests.loops import make_loop, tiny
from tests.tasks.decode import behaviour
from tests.training.pretend_device import DEVICE, OnDevice, PretendDevice

CASES = {
    "mtm": ("mtm", {}),
    "mtm as published": (
        "mtm",
        {"model.body": "transformer", "model.autoregressive": False, "model.prefix_tokens": True},
    ),
    "mtm in fp16": ("mtm", {"train.precision": "fp16"}),
    "mtm with one mask a batch": ("mtm", {"masking.per_window": False}),
    "decode": ("decode", {}),
    "decode in fp16": ("decode", {"train.precision": "fp16"}),
    "decode by classes": ("decode", {"model.body": "transformer", "model.head": "classification"}),
    "decode backwards": ("decode", {"model.body": "convolutional", "train.reverse_time": True}),
    "vision": ("vision", {}),
    "cells": ("cells", {}),
    "snn": ("snn", {}),
    "snn of spikes": ("snn", {"stimulus.coding": "poisson", "stimulus.shift": 1}),
}


def test_the_pretend_device_catches_mixing_and_waiting():
    with PretendDevice() as device:
        there = torch.ones(3, device=DEVICE) * torch.tensor(2.0)
        with pytest.raises(RuntimeError, match="two devices"):
            there + torch.ones(3)
        assert not device.waits
        assert (float(there.sum()), there[there > 1].cpu().tolist()) == (6, [2, 2, 2])
        torch.ones(3).to(DEVICE)
    assert device.waits == ["_local_scalar_dense", "index", "_to_copy", "_to_copy"]


@pytest.mark.parametrize("case", CASES)
def test_no_step_waits_for_the_device_and_an_exam_waits_once(cache, case):
    task, settings = CASES[case]
    settings = settings | {"train.epochs": 12}

    def trained(loop):
        for _ in range(12):
            loop.train_step()
        return loop

    expected = trained(make_loop(cache, tiny(task), settings)).validate().overall
    with PretendDevice() as device:
        loop = make_loop(cache, tiny(task), settings, device=DEVICE)
        assert all(isinstance(parameter, OnDevice) for parameter in loop.model.parameters())
        device.waits.clear()
        trained(loop)
        assert sorted(set(device.waits)) == []
        scores = loop.validate().overall
        assert len(device.waits) == 1, sorted(set(device.waits))
    assert scores == pytest.approx(expected, rel=0.02, abs=2e-3)


@pytest.mark.parametrize("task", ["mtm", "decode", "vision", "cells", "snn"])
def test_a_training_on_a_device_ends_alike_whether_or_not_its_data_stays_there(cache, task, monkeypatch):
    with PretendDevice():
        kept = make_loop(cache, tiny(task), device=DEVICE).run()
        monkeypatch.setattr(on_device, "KEPT_BYTES", 0)
        copied = make_loop(cache, tiny(task), device=DEVICE).run()
    assert kept.history == copied.history
    assert not any(isinstance(tensor, OnDevice) for tensor in kept.best_weights.values())


def test_scores_ignore_a_lower_precision_that_training_allows(cache):
    loop = make_loop(cache, tiny("mtm"), {"model.width": 64})
    loop.advance()
    exact, seen = loop.validate().overall, set()
    loop.model.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.conv.fp32_precision))
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert loop.validate().overall == exact
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {"ieee"}


@pytest.mark.parametrize(("task", "settings"), [("mtm", {}), ("decode", {"model.causal": True})])
def test_an_ensemble_is_chosen_and_predicts_on_a_device(tmp_path, monkeypatch, task, settings):
    settings = settings | ({"data.targets": "position"} if task == "decode" else {})
    data, rates = {"s": behaviour.running(bins=800)}, [{"train.base_lr": rate} for rate in (1.3e-3, 1.4e-3)]
    run = local_run(tmp_path, tiny(task), rates, data=data, overrides=settings)
    said, expected = choose_ensemble(run, None), dict(np.load(predict(run, data=data)[0]))
    monkeypatch.setattr("raytrain_neuro.commands.predict.local_device", lambda _: DEVICE)
    with PretendDevice() as device:
        assert choose_ensemble(run, None, DEVICE)[:20] == said[:20] and device.waits
        found = dict(np.load(predict(run, data=data)[0]))
    name = "rates" if task == "mtm" else "high/position"
    np.testing.assert_allclose(found[name], expected[name], rtol=1e-3)
