"""The methods paragraph is checked against what the run did: its masks, modules, rows and stored scores."""

import re
from pathlib import Path

import numpy as np
import pytest

from raytrain_neuro import load_run
from raytrain_neuro.data.session import SPLITS, Session
from raytrain_neuro.reports.methods import data_sentences, methods_paragraph
from raytrain_neuro.runs.run import Snapshot
from tests.local_run import finish, local_evaluation, local_run, new_run, open_trial
from tests.loops import TOY, tiny
from tests.tasks.decode.behaviour import choosing, running
from tests.tasks.vision.recordings import clips, stills


def written(run, *evaluations):
    """The text. Every citation must have its reference, and every reference be cited."""
    found = methods_paragraph(Snapshot.of(run), evaluations)
    cited = set(re.findall(r"([A-Z]\w+)(?: et al\.| and [A-Z]\w+)? (\d{4})[);]", found.text))
    assert cited == {match.groups() for one in found.references if (match := re.match(r"(\w+) .*?\((\d{4})\)", one))}
    assert ("ibl-bwb-eval" in found.text) == any("ibl-bwb-eval" in one for one in found.references)
    assert not re.search(r"[{}]|None|  |\.\.", found.text)
    return found.text


def task_text(run, **settings):
    """What the task would say of other settings, with every sentence that depends on a score or a baseline."""
    task = run.space.task_class(run.space.config(settings), run.record.sessions)
    own = task.methods()
    return task, " ".join([own.text, *own.scores.values(), *own.baselines.values()])


def assert_describes_baselines(run, text):
    own = run.task({}).methods().baselines
    assert run.baselines and f"with {len(run.baselines)} baseline" in text
    assert all(f"“{name}”" in text for name in run.baselines)
    assert {name for name in own if own[name] in text} == set(run.baselines) - {"mean response"}


def regional():
    """Trials of 24 units in two regions. Two never fire, and two more fire in the first few trials alone."""
    counts = np.random.default_rng(0).poisson(1.0, (60, 20, 24))
    counts[..., :2] = counts[2:, :, 2:4] = 0
    return {"counts": counts, "bin_size": 0.02, "regions": np.repeat(["CA1", "V1"], 12)}


@pytest.fixture(scope="module")
def mtm(tmp_path_factory):
    settings = {"data.window": 0.4, "data.min_rate": 0.01}
    return local_run(
        tmp_path_factory.mktemp("mtm"), tiny("mtm"), data={"a": regional()}, overrides=settings, baselines=True
    )


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    settings = {"data.targets": "position", "data.time_range": [10, 110], "data.gap": 1.5}
    return local_run(
        tmp_path_factory.mktemp("decode"), tiny("decode"), data={"a": running()}, overrides=settings, baselines=True
    )


def test_mtm_gives_its_trials_units_baselines_and_the_credit_for_its_score(mtm):
    document = local_evaluation(mtm, mtm.winner(), 2)[1].document
    text, data = written(mtm, document), mtm.store()[0]
    train, val, test = (data.read(split)["counts"] for split in SPLITS)
    assert f"1 session with {train.shape[2]} units, in bins of 20 ms and windows of 0.4 s" in text
    assert f"left out {24 - train.shape[2]} of the files' 24 units" in text and "fired at 0.01 Hz or more" in text
    assert f"{len(train)} trials ({len(train) / 60:.0%}) for training, {len(val)} ({len(val) / 60:.0%}) for val" in text
    assert f"{len(test)} ({len(test) / 60:.0%}) for testing" in text
    silent = (test[:, -2:].sum((0, 1)) == 0).sum()
    assert (
        silent and f"{mtm.winner().scores['silent_units']:g} on the validation split and {silent} on the test" in text
    )
    assert "As in BrainWideBench" in text and "Neural Latents' formula, which keeps those units" in text
    assert "one whole region hidden" in text and "retrained on 2 fresh seeds" in text
    assert all(sentence in text for sentence in document["methods"])
    assert_describes_baselines(mtm, text)


@pytest.mark.parametrize(("ratio", "causal", "sample"), [(0.25, 0.1, 1), (0.3, 0.25, 2), (0.5, 0.4, None)])
def test_mtm_gives_the_exams_masks_beside_the_training_masks(mtm, ratio, causal, sample):
    exam = {"exam.ratio": ratio, "exam.causal_ratio": causal, "exam.masks_per_mode": sample}
    task, text = task_text(mtm, **exam, **{"masking.ratio": 0.61, "masking.causal_ratio": 0.17})
    every, validated = (task.exam_masks(task.sessions[0], complete=complete) for complete in (True, False))
    groups = sum(mask.mode == "neuron" for mask in every)
    (forecast,) = (mask for mask in every if mask.mode == "causal")
    assert f"one of {groups} groups of units ({1 / groups:.0%})" in text
    assert f"or the last {forecast.hidden.mean():.0%} of a window in whole bins" in text
    assert (f"up to {sum(mask.mode == 'neuron' for mask in validated)} mask" in text) == bool(sample)
    assert "each unit was hidden with a probability of 61%" in text and "up to 17% of a window ahead" in text


def test_mtm_names_no_mask_that_was_not_drawn(mtm, tmp_path):
    text = task_text(mtm, **{"masking.weights.neuron": 0, "masking.weights.inter_region": 0})[1]
    assert "each unit was hidden" not in text and "a whole region was hidden" not in text
    assert "shown alone, with each of its units hidden" in text
    plain = written(local_run(tmp_path, tiny("mtm"), data={"a": running(bins=600)}, overrides={"data.window": 1}))
    assert not re.search("region|baseline|left out \\d|We used only", plain)


def test_a_decoders_splits_are_those_of_its_rows(decoder):
    text, data, times = written(decoder), decoder.store()[0], {}
    for split in SPLITS:
        columns, edges = data.columns(split), data.row_edges(split)
        bins = np.concatenate(
            [start + 0.05 * np.arange(n) for start, n in zip(columns["start"], np.diff(edges), strict=True)]
        )
        times[split] = bins[np.isfinite(columns["position"][:, 0])]
    stated = re.findall(r"([\d.]+)(?: s)? \((\d+)%\) for", text)
    seconds = np.array([0.05 * len(one) for one in times.values()])
    np.testing.assert_allclose(np.array(stated, float).T, [seconds, 100 * seconds / seconds.sum()], atol=0.51)
    gap = np.abs(times["train"][:, None] - np.r_[times["val"], times["test"]]).min() - 0.05
    assert gap > 1.49 and float(re.search(r"at least ([\d.]+) s from any training", text)[1]) == pytest.approx(gap)
    assert "only the time from 10 to 110 s" in text
    assert_describes_baselines(decoder, text)


@pytest.mark.parametrize(
    ("spans", "said"),
    [
        ([(0, 4), (6, 9)], "(1 for validation and 2 for testing), at least 0.25 s from any training data"),
        ([(0, 4.25)], "(1 for validation and 2 for testing), some of which adjoined training data"),
    ],
)
def test_stretches_and_gaps_come_from_the_stored_intervals(decoder, spans, said):
    intervals = {"train": spans, "val": [(10, 11), (11.5, 12)], "test": [(4.25, 5), (12, 13)]}
    record = decoder.record.model_copy(update={"sessions": [Session(id="a", intervals=intervals)]})
    assert said in " ".join(data_sentences(record, {}))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"data.sessions": ["a", "b*"]}, "only the sessions named “a” or “b*”"),
        (
            {"data.trial_filter": ["x > 1", "y"], "data.quality": ["good"]},
            "“x > 1” and “y” and the units labelled “good”",
        ),
        ({"data.epochs": ["wake"], "data.intervals": "laps"}, "epochs “wake” and the intervals of the table laps"),
        ({"data.align_to": "cue", "data.align_window": [-0.25, 1]}, "aligned to cue, from -0.25 to 1 s"),
        ({"data.train_fraction": 0.3}, "the first 30% of the training split"),
    ],
)
def test_each_choice_of_data_is_stated_only_if_it_was_made(decoder, settings, said):
    assert said in " ".join(data_sentences(decoder.record, settings))
    assert said not in " ".join(data_sentences(decoder.record, decoder.stored_space.values))


@pytest.mark.parametrize("head", ["regression", "classification"])
@pytest.mark.parametrize(("layers", "causal"), [(0, False), (1, True), (2, False)])
def test_a_decoder_is_described_as_it_is_built(decoder, head, layers, causal):
    task, text = task_text(decoder, **{"model.head": head, "model.layers": layers, "model.causal": causal})
    model = task.build_model()
    outputs, lstm = model.heads[0].linear.out_features, getattr(model.body, "lstm", None)
    assert (f"up to {outputs} cluster centres" in text) == (outputs > 2) == ("read out by a linear layer" not in text)
    assert ("no hidden layer" in text) == (lstm is None) == ("LSTM" not in text)
    if lstm:
        assert f"of {lstm.num_layers} layer" in text and f"width {lstm.hidden_size}" in text
        assert ("two directions" in text) == lstm.bidirectional
    assert ("no later bin" in text) == ("forwards only" in text) == causal


def test_trials_of_one_length_folds_and_transfer_are_stated(tmp_path):
    data = {"a": choosing()}
    first = local_run(tmp_path / "first", tiny("mtm"), data=data, overrides={"data.bin_size": 0.05, "data.window": 0.4})
    settings = {"data.targets": "side", "encoder.tuning": "frozen"}
    tuned = written(
        local_run(tmp_path / "tuned", tiny("decode"), data=data, overrides=settings, init_from=first.folder)
    )
    assert "an earlier run, first." in tuned and "kept out of the validation and test splits" in tuned
    assert "MtM encoder" in tuned and "The encoder was frozen" in tuned and "F-ratio" not in tuned
    run = local_run(tmp_path / "scratch", tiny("decode"), data=data, overrides={"data.targets": "side"})
    document = local_evaluation(run, run.winner(), 1, folds=2, data=data)[1].document
    text = written(run, document)
    assert "earlier run" not in text and "same length of time, 0.4 s from its start" in text
    assert "in 2 folds, with 1 fresh seed for each" in text and "was that of every fold, and was never scored" in text
    assert document["references"] and all(sentence in text for sentence in document["methods"])
    assert "“logistic regression” and “chance”" in text and "Kalman" not in text


@pytest.mark.parametrize("name", ["vision", "cells", "snn"])
def test_the_other_tasks_give_their_splits_and_baselines(others, name):
    run = others[name]
    text, rows = written(run), [sum(one.rows[split] for one in run.record.sessions) for split in SPLITS]
    assert f"{rows[0]:,} samples ({rows[0] / sum(rows):.0%}) for training, {rows[1]:,} (" in text
    assert_describes_baselines(run, text)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    options = {"vision": {"data": {"a": stills()}}, "cells": {}, "snn": {}}
    with pytest.MonkeyPatch.context() as patch:  # The baselines needn't be good here.
        for constant in ("cells.baselines.STEPS", "snn.baselines.EPOCHS", "snn.baselines.ITERATIONS"):
            patch.setattr(f"raytrain_neuro.tasks.{constant}", 2)
        return {
            name: local_run(tmp_path_factory.mktemp(name), tiny(name), baselines=True, **own)
            for name, own in options.items()
        }


@pytest.mark.parametrize(
    ("name", "settings", "now", "before"),
    [
        ("vision", {"model.layers": 3, "model.width": 6}, "3 layers and 6 channels", "1 layer and 4 channels"),
        ("vision", {"model.gabor_filters": 0}, "4 channels. ", "4 fixed Gabor filters"),
        ("vision", {"model.readout": "sample"}, "one learned position", "averaged the core"),
        ("vision", {"loss.likelihood": "gamma", "train.shift": 0}, "gamma loss. The", "by up to 5.0% of their height"),
        ("cells", {"model.latent": 7, "model.layers": 0}, "no hidden layer", "3 latent dimensions"),
        ("cells", {"model.likelihood": "ziln"}, "zero-inflated log-normal", "a negative binomial"),
        ("cells", {"exam.ratio": 0.3}, "random 30% of each held-out", "random 20% of each held-out"),
        ("cells", {"masking.ratio": 0.4}, "probability of 40%", "probability of 50%"),
        ("cells", {"model.discriminator_weight": 0}, "RMSprop. In training", "with weight 0.05"),
        ("snn", {"model.layers": 2, "model.width": 9}, "2 hidden layers of 9,", "1 hidden layer of 12,"),
        ("snn", {"model.decay": 0.75}, "kept 75%", "kept 60%"),
        (
            "snn",
            {"stimulus.coding": "poisson", "stimulus.steps": 9},
            "a spike, for 3 of 9 steps",
            "currents, for 3 of 5",
        ),
        ("snn", {"stimulus.shift": 0}, "steps. The class", "shifted by up to 1 pixel."),
    ],
)
def test_the_other_tasks_words_follow_their_settings(others, name, settings, now, before):
    changed, usual = (task_text(others[name], **one)[1] for one in (settings, {}))
    assert now in changed and now not in usual and before in usual and before not in changed


def test_video_is_called_video(tmp_path):
    settings = {"data.skip_frames": 2, "model.gabor_filters": 0}
    text = written(local_run(tmp_path, tiny("vision"), data={"a": clips()}, overrides=settings))
    assert "responses to video" in text and "the first 2 frames" in text


def test_a_labs_own_task_gives_its_data_training_search_and_baselines(tmp_path):
    run = local_run(tmp_path, TOY, [{}, {"train.base_lr": 0.05}], baselines=True, overrides={"search.sampler": "gp"})
    assert "ASHA" not in written(run)
    finish(run, open_trial(run, {"train.base_lr": 1e-4}), prune_after=1)
    winner = run.winner()
    for text, model in ((written(run), "(Network, 67 parameters)"), (written(load_run(run.folder)), "ToyTask")):
        assert (
            "3 sessions. We used 36 samples (69%) for training, 8 (15%) for validation and 8 (15%) for testing" in text
        )
        assert model in text and str(TOY.parent) not in text and "1 baseline" in text and "“zero”" in text
        assert f"for {winner.steps} steps with batches of up to 8 samples" in text
        assert f"from step {winner.checkpoints[0].step}, where error was best on the validation split" in text
        assert "1 hyperparameter by validation error in 3 search trials" in text and "Gaussian-process" in text
        assert "stopped 1 search trial early" in text


def test_one_training_run_claims_no_search_and_no_validation_that_it_lacked(tmp_path):
    text = written(local_run(tmp_path, TOY, kind="train", overrides={"data.val_rows": [0, 0, 0]}))
    assert "36 samples (100%) for training." in text and not re.search("Optuna|validation|test", text)


def test_an_ensemble_is_described_by_its_members(tmp_path, monkeypatch):
    run = new_run(tmp_path, tiny("decode"), data={"a": running()}, overrides={"data.targets": "position"})
    for dropout in (0.1, 0.2, 0.3):
        finish(run, open_trial(run, {"model.unit_dropout": dropout}))
    assert "ensemble" not in written(run)
    monkeypatch.setattr(Snapshot, "ensemble", {"trials": [0, 2], "weights": [3, 1]})
    text = written(run)
    assert "a weighted mean of an ensemble of 2 models" in text and "They differed in model.unit_dropout, and" in text


def test_an_earlier_releases_run_keeps_to_what_it_stored():
    run = load_run(Path(__file__).parents[1] / "fixtures/format-2/decode")
    text = written(run)
    assert "“Kalman filter”" in text and "600 trials (75%) for training" in text
    assert not re.search("stretches|continuity|saw no spikes|same length", text)
