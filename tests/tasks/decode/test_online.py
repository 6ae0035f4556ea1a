"""A causal decoder, one bin at a time."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from raytrain_neuro import InputError, predict
from raytrain_neuro.inference.predictor import Predictor
from tests.local_run import local_run
from tests.tasks.decode import behaviour

DATA = {"s": behaviour.running(bins=1500, bin_size=0.02)}
COUNTS = DATA["s"]["counts"]
TARGETS = ["position", "heading", "state"]
MEMBERS = [
    {"model.body": "recurrent"},
    {"model.body": "residual"},
    {"model.body": "convolutional", "model.head": "classification", "model.stride": 0.06},
    {"model.body": "transformer", "model.context": 1.5, "model.smoothing": 0.2},
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"data.targets": TARGETS, "model.causal": True, "model.layers": 2, "data.unit_filter": "id != 3"}
    return local_run(tmp_path_factory.mktemp("run"), behaviour.SPACE, MEMBERS, data=DATA, overrides=settings)


def model_of(run, numbers):
    records = run.files.trial_records()
    members = [(run.task(records[one].params), run.weights(records[one])) for one in numbers]
    predictor = Predictor.of(members, "predictions", [1, 2, 3][: len(numbers)])
    return predictor.task.fitted(predictor.module)


def in_turn(decoder, counts):
    outputs = [decoder(torch.tensor(one).float()) for one in counts]
    return {name: np.stack([one[name].detach() for one in outputs]) for name in outputs[0]}


def assert_alike(online, offline):
    assert set(online) == {"decoded/position", "decoded/heading", "probabilities/state"}
    for name, values in online.items():
        np.testing.assert_allclose(
            values, offline[name][: len(values)], rtol=1e-5, atol=2e-2 if "head" in name else 1e-4
        )


@pytest.mark.parametrize("number", range(3))
def test_it_is_the_network_that_was_trained(run, number):
    model = model_of(run, [number])
    session, window = model.session(), model.session().window
    counts = torch.tensor(np.delete(COUNTS[:window], 3, 1)).float()
    with torch.no_grad():
        trained = model.module(counts[None], torch.ones(1, window), session)
    decoder = model.online()
    parts = [decoder.estimates(part) for part in counts.split(37)]
    for name in TARGETS:
        torch.testing.assert_close(torch.cat([one[name] for one in parts]), trained[name][0], rtol=1e-5, atol=1e-4)


def test_bins_in_turn_give_what_predict_writes(run):
    decoder = run.best_model().online()
    with np.load(predict(run, data=DATA)[0]) as written:
        assert_alike(in_turn(decoder, COUNTS[:450]), written)
        decoder.reset()
        assert_alike(in_turn(decoder, COUNTS[:9]), written)
    for wrong in (COUNTS[:2], COUNTS[0, 1:], COUNTS[0] * np.nan):
        with pytest.raises(InputError, match="one bin's counts"):
            decoder(wrong)


RIG = """
import sys, numpy as np, torch
decoder = torch.export.load("decoder.pt2").module()
outputs = [decoder(one) for one in torch.tensor(np.load("counts.npy")).float()]
np.savez("outputs.npz", **{name: np.stack([one[name].detach() for one in outputs]) for name in outputs[0]})
assert "raytrain_neuro" not in sys.modules and not outputs[-1]["decoded/position"].requires_grad
"""


def test_an_exported_ensemble_runs_without_this_package(run, tmp_path):
    model = model_of(run, range(3))
    model.online().export(tmp_path / "decoder.pt2")
    np.save(tmp_path / "counts.npy", COUNTS[:230])
    subprocess.run([sys.executable, "-c", RIG], cwd=tmp_path, check=True)
    assert_alike(dict(np.load(tmp_path / "outputs.npz")), model.predict(COUNTS[:230], session="s"))


def test_a_decoder_that_sees_later_bins_cannot(tmp_path):
    run = local_run(tmp_path, behaviour.SPACE, data=DATA, overrides={"data.targets": "position"})
    with pytest.raises(InputError, match=r"model\.causal=true"):
        run.best_model().online()
