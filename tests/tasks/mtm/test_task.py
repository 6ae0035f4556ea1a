import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from raytrain_neuro import InputError
from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import SessionBatch
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch
from raytrain_neuro.models.mtm import MODES
from raytrain_neuro.tasks.mtm.config import MaskingConfig
from raytrain_neuro.tasks.mtm.likelihood import masked_loss
from raytrain_neuro.tasks.mtm.masks import Masker
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.preparation import local_store
from raytrain_neuro.training.transfer import shared_modules
from tests.loops import TESTS, make_loop, same_weights, tiny

TINY = tiny("mtm")


def recording(seed, trials=30, units=12, regions=("a", "b")):
    counts = np.random.default_rng(seed).poisson(0.5, (trials, 10, units))
    return {"counts": counts, "bin_size": 0.02, "regions": np.resize(regions, units)}


@pytest.fixture(scope="module")
def trained(cache):
    settings = {"model.width": 16, "train.batch_size": 32, "train.base_lr": 2e-3}
    return make_loop(cache, TINY, settings | {"train.epochs": 3, "exam.masks_per_mode": 1}).run()


def test_the_model_and_the_glm_lie_between_the_mean_rate_and_the_ceiling(trained, cache):
    task = trained.task
    data = local_store(type(task), task.config, [], cache)[0]
    exam, name = Exam(task, [data], "val"), data.session.id
    models = task.baselines(data) | {"model": trained.model}
    scores = {key: exam.scores_from({name: exam.blocks(model, name)[0]}).overall for key, model in models.items()}
    for mode in MODES:
        bps = {key: one[f"bps_{mode}"] for key, one in scores.items()}
        assert bps["mean rate"] + 0.02 < min(bps["model"], bps["smoothing + GLM"])
        assert max(bps["model"], bps["smoothing + GLM"]) < bps["ceiling"]
    assert scores["mean rate"]["bps_all_units"] == pytest.approx(0, abs=1e-6)


def test_scores_average_sessions_and_then_modes(trained):
    overall, sessions = trained.scores.overall, trained.scores.by_session.values()
    assert overall["bps"] == pytest.approx(np.mean([overall[f"bps_{mode}"] for mode in MODES]))
    assert overall["d2_causal"] == pytest.approx(np.mean([one["d2_causal"] for one in sessions]))


def test_the_exam_ignores_searched_values_batch_sizes_and_the_training_seed(trained, cache):
    changed = {"masking.ratio": 0.5, "masking.causal_ratio": 0.3, "train.seed": 9, "exam.batch_size": 5}
    same = {"model.width": 16, "exam.masks_per_mode": 1, "train.weight_average": None}
    other = make_loop(cache, TINY, changed | same)
    other.model.load_state_dict(trained.model.state_dict())
    assert other.validate().overall == pytest.approx(trained.validate().overall, abs=1e-6)


def test_the_exam_ignores_pythons_hash_seed(cache):
    code = (
        "import json, pathlib, sys; from tests.loops import make_loop, tiny;"
        "loop = make_loop(pathlib.Path(sys.argv[1]), tiny('mtm'), {'model.start': 'random'});"
        "print(json.dumps(loop.validate().overall))"
    )
    env = os.environ | {"PYTHONHASHSEED": "123", "OMP_NUM_THREADS": "1"}
    printed = subprocess.run(
        [sys.executable, "-c", code, cache], cwd=TESTS.parent, env=env, capture_output=True, check=True
    )
    assert json.loads(printed.stdout) == make_loop(cache, TINY, {"model.start": "random"}).validate().overall


def test_held_out_data_changes_no_estimate_and_test_data_changes_nothing(cache):
    original = recording(0)
    space = load_space(TINY)
    data = local_store(space.task_class, space.config(), {"s": original}, cache)[0]
    loops = {"none": make_loop(cache, TINY, data={"s": original}).run()}
    for split in ("val", "test"):
        counts = original["counts"].copy()
        counts[np.round(data.read(split)["start"] / 0.2).astype(int)] += 1
        loops[split] = make_loop(cache, TINY, data={"s": original | {"counts": counts}}).run()
    assert loops["test"].history == loops["none"].history != loops["val"].history
    assert same_weights(loops["val"].validated_weights, loops["none"].validated_weights)


@pytest.mark.parametrize("mode", MODES)
def test_hidden_entries_never_reach_the_model(trained, mode):
    session = trained.task.sessions[0]
    model, random = trained.task.fitted(trained.model.eval()), np.random.default_rng(0)
    counts = random.poisson(1, (3, 10, len(session.regions))).astype(float)
    hidden = random.random(counts.shape[1:]) < 0.3
    answer = model.predict(counts, session=session.id, hidden=hidden, mode=mode)
    assert answer.shape == counts.shape and np.isfinite(answer).all()
    assert np.array_equal(
        answer, model.predict(np.where(hidden, np.nan, counts), session=session.id, hidden=hidden, mode=mode)
    )
    assert not np.array_equal(answer, model.predict(counts + ~hidden, session=session.id, hidden=hidden, mode=mode))


def test_predict_gives_what_the_exam_scored(trained):
    session = trained.task.sessions[1]
    counts = torch.poisson(torch.ones(2, 10, len(session.regions)))
    model = trained.task.fitted(trained.model.eval())
    for mask in trained.task.exam_masks(session, complete=False):
        masked = MaskedBatch(1, counts, mask)
        hidden = np.broadcast_to(mask.hidden[0], counts.shape[1:])
        answer = torch.from_numpy(model.predict(counts.numpy(), session=session.id, hidden=hidden, mode=mask.mode))
        torch.testing.assert_close(masked.wanted(answer), trained.model(masked), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="counts must be"):
        model.predict(np.zeros((2, 10, 3)), session=session.id, hidden=np.zeros(3, bool))


def batch_and_mask(loop, cache, mode, **masking):
    data = local_store(type(loop.task), loop.config, [], cache)[0]
    piece = SessionBatch(0, np.arange(5), np.zeros(5, int), (mode,), 0, 5)
    batch = Batch.gather(data, "train", piece, torch.device("cpu"), torch.float64)
    config = MaskingConfig(weights={name: float(name == mode) for name in MODES}, **masking)
    return batch, Masker(data.session, loop.config.exam, config).draw(batch)


@pytest.mark.parametrize("per_window", [True, False])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "model", [{"layers": 2, "prefix_tokens": True}, {"layers": 0}, {"scale_inputs": False, "body": "feedforward"}]
)
def test_shortcuts_give_the_answers_and_gradients_of_a_whole_pass_over_zeroed_counts(cache, model, mode, per_window):
    settings = {"model.dropout": 0, "train.precision": "float64"} | {f"model.{key}": model[key] for key in model}
    settings |= {"model.forecast_dropout": 0, "model.coupling": mode != "causal"}
    settings |= {"model.nearest_neighbours": mode != "causal"}  # Forecasts have neither.
    loop = make_loop(cache, TINY, settings | {"model.autoregressive": False, "model.spike_history": []})
    torch.nn.init.normal_(loop.model.parts(0).readout.weight)
    batch, mask = batch_and_mask(loop, cache, mode, per_window=per_window)
    counts = batch["counts"].double()
    masked = MaskedBatch(0, counts.masked_fill(torch.from_numpy(mask.hidden), 7), mask)
    everywhere = np.broadcast_to(mask.hidden, (len(counts), *mask.hidden.shape[1:])).copy()
    whole = MaskedBatch(0, counts.masked_fill(torch.from_numpy(mask.hidden), 0), Mask(mode, everywhere))
    answers = loop.model(masked), masked.wanted(loop.model(whole))
    # The mask correction's axes are float32, so with every unit seen it is the identity only to that precision.
    torch.testing.assert_close(*answers, rtol=1e-4, atol=1e-5)
    weights = [*loop.model.parts(0).stitcher.parameters(), *loop.model.layers.parameters()]
    gradients = [torch.autograd.grad(answer.square().mean(), weights) for answer in answers]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("per_window", [True, False])
@pytest.mark.parametrize("mode", ["neuron", "intra_region"])
def test_a_mask_that_hides_no_unit_gives_nothing_to_learn_from(cache, mode, per_window):
    loop = make_loop(cache, TINY, {"train.precision": "float64"})
    batch, mask = batch_and_mask(loop, cache, mode, ratio=1e-9, per_window=per_window)
    loss = masked_loss(loop.model, batch, mask, equal_entries=True)
    assert mask.empty and (loss.sum.item(), loss.count) == (0, 0)


@pytest.mark.parametrize("per_window", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_the_loss_and_its_gradient_are_torchs_over_scored_entries(trained, cache, mode, per_window):
    batch, mask = batch_and_mask(trained, cache, mode, per_window=per_window)
    log_rates = torch.randn(batch["counts"].shape, dtype=torch.float64, requires_grad=True)
    loss = masked_loss(lambda masked: masked.wanted(log_rates), batch, mask)
    masked = MaskedBatch(0, batch["counts"].double(), mask)
    scored = masked.wanted(torch.from_numpy(mask.hidden).expand_as(log_rates))
    pairs = masked.wanted(log_rates)[scored], masked.wanted(batch["counts"].double())[scored]
    reference = torch.nn.functional.poisson_nll_loss(*pairs, full=True)
    torch.testing.assert_close(loss.sum / loss.count, reference)
    torch.testing.assert_close(
        torch.autograd.grad(loss.sum / loss.count, log_rates), torch.autograd.grad(reference, log_rates)
    )


def test_small_twin_and_regionless_sessions_each_train_their_own_parts(cache):
    data = {"small": recording(0, trials=7), "twin": recording(1), "plain": recording(2, regions=("a",))}
    loop = make_loop(cache, TINY, {"train.drop_last": True, "train.epochs": 4}, data).run()
    readouts = [parts.readout.weight for parts in loop.model.sessions]
    assert all(weight.any() for weight in readouts) and not torch.equal(readouts[0], readouts[1])
    assert "bps_inter_region" not in loop.scores.by_session["plain"] and "bps_inter_region" in loop.scores.overall
    assert "plain" in loop.task.notes()[0]


def test_the_published_model_has_its_size_rate_and_decay(cache):
    loop = make_loop(cache, "mtm_10m", data={"s": recording(0)})
    shared = sum(p.numel() for module in shared_modules(loop.task, loop.model) for p in module.parameters(False))
    assert shared == pytest.approx(10.7e6, rel=0.01)
    groups = loop.task.phases(loop.model)[0].optimiser.param_groups
    assert {group["lr"] for group in groups} == {4e-4}
    decayed = {p for group in groups if group["weight_decay"] for p in group["params"]}
    names = {name for name, p in loop.model.named_parameters() if p in decayed}
    assert len(names) == 2 + 4 * 12 and all(
        name.startswith(("layers", "embed")) and "norm" not in name for name in names
    )
    assert np.isfinite(loop.advance()["val/bps"])


def test_a_labs_own_network_takes_mtms_masks_and_exam(cache):
    loop = make_loop(cache, TINY, {"model.network": f"{TESTS}/training/plugins.py:LinearSpikes"}).run()
    assert loop.history[1]["val/bps"] > loop.history[0]["val/bps"]
