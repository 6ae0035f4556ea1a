import doctest

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

from benchmarks import neighbours
from benchmarks.neighbours import batch_mixing, nearest, neighbour_accuracy
from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.cells import simulated_cells
from raytrain_neuro.data.store import Store
from raytrain_neuro.messages import InputError
from raytrain_neuro.metrics.poisson import BitsPerSpike, HiddenBitsPerSpike
from raytrain_neuro.tasks.cells.levels import Cells
from raytrain_neuro.tasks.cells.task import CellsTask
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.exam import CPU, Exam
from raytrain_neuro.training.loop import DivergedError

TABLE = simulated_cells()
RNA, PROTEIN = (TABLE.modalities[name].values for name in ("rna", "protein"))
BOTH = {"rna": RNA, "protein": PROTEIN, "batch": TABLE.annotations["batch"]}
EXACT = {"train.precision": "float64", "model.batch_norm": False, "model.dropout": 0}
LONGER = {"train.epochs": 15, "train.batch_size": 64, "train.validate_every": 15, "model.width": 32, "model.latent": 8}


def with_likelihood(name):
    return {"model.likelihood": name} | ({"search.objective": "mse"} if "mse" in name else {})


def store_of(tmp_path):
    return Store([path for path in (tmp_path / "cache").iterdir() if path.is_dir()])


def exam_batch(trained, tmp_path, dtype=torch.float32):
    (data,) = store_of(tmp_path)
    return Batch.gather(data, "val", Exam(trained.task, [data], "val").samples(data.session.id), CPU, dtype)


@pytest.mark.parametrize("likelihood", ["nb", "zinb", "zin", "ziln", "mse", "rmse"])
def test_each_likelihood_learns_more_than_a_model_with_no_latent(loop, tmp_path, likelihood, monkeypatch):
    monkeypatch.setattr("raytrain_neuro.tasks.cells.baselines.STEPS", 30)
    trained = loop(with_likelihood(likelihood) | LONGER | {"model.kl_weight": 0.5}).run()
    (data,) = store_of(tmp_path)
    baseline, glm = (
        Exam(trained.task, [data], "val").score(one).overall for one in trained.task.baselines(data).values()
    )
    objective = trained.objective
    assert objective.signed(trained.best_row[objective.name]) > objective.signed(baseline[objective.score_name])
    assert objective.signed(glm[objective.score_name]) > objective.signed(baseline[objective.score_name])
    assert ("val/bps" in trained.best_row) == likelihood.endswith("nb")
    named = [name for name in trained.best_row if "likelihood" in name or "nll" in name]
    assert bool(named) == ("mse" not in likelihood)


def test_the_objective_is_the_mean_log_probability_of_the_hidden_counts(loop, tmp_path):
    trained = loop().run()
    cells = Cells.of(exam_batch(trained, tmp_path, torch.float32), trained.config.exam.ratio)
    logs = []
    with torch.no_grad():
        for name, output in trained.model.eval()(cells).items():
            counts, hidden = cells.modalities[name].values.numpy(), cells.modalities[name].visible.numpy() == 0
            size, logits = output.total_count.double().numpy(), output.logits.double().numpy()
            logs += stats.nbinom.logpmf(counts, size, special.expit(-logits))[hidden].tolist()
    assert trained.validate().overall["log_likelihood"] == pytest.approx(np.mean(logs), rel=1e-5)
    assert len(logs) / (90 * 112) == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("likelihood", ["nb", "zinb", "zin"])
def test_hidden_counts_reach_neither_the_encoder_nor_the_library_size(loop, tmp_path, likelihood):
    trained = loop(with_likelihood(likelihood)).run()
    cells = Cells.of(exam_batch(trained, tmp_path), 0.3)
    before = {name: output.mean for name, output in trained.model.eval()(cells).items()}
    for measured in cells.modalities.values():
        measured.values.add_(1000 * (1 - measured.visible))
    for name, output in trained.model(cells).items():
        assert torch.equal(output.mean, before[name])


def test_no_loss_weight_or_batch_size_shifts_the_objective(loop):
    first = loop().run()
    changes = {"model.kl_weight": 50, "model.discriminator_weight": 9, "masking.ratio": 0.1, "train.seed": 4}
    # 90 cells in batches of 89 and 1: an unweighted mean of batch means would be far off.
    other = loop(changes | {"exam.batch_size": 89})
    other.model.load_state_dict(first.model.state_dict())
    assert other.validate().overall == pytest.approx(first.validate().overall, rel=1e-6)


@pytest.mark.parametrize("likelihood", ["zinb", "rmse"])
def test_micro_batches_give_the_same_training_and_epoch_means(loop, likelihood):
    settings = EXACT | with_likelihood(likelihood)
    whole, parts = loop(settings).run(), loop(settings | {"train.micro_batch": 127}).run()
    torch.testing.assert_close(whole.model.state_dict(), parts.model.state_dict(), rtol=0, atol=1e-9)
    assert whole.history[0] == pytest.approx(parts.history[0], abs=1e-9)


@pytest.mark.parametrize("settings", [{"train.micro_batch": 127}, {"train.precision": "bf16"}, {"model.layers": 0}])
def test_a_lone_cell_half_precision_and_a_linear_encoder_all_train(loop, settings):
    first, last = loop(settings).run().history
    assert last["train/nll"] < first["train/nll"]


def test_the_discriminator_steps_first_and_owns_its_parameters(loop):
    built = loop()
    judge, rest = built.task.phases(built.model)
    groups = [set(phase.optimiser.param_groups[0]["params"]) for phase in (judge, rest)]
    assert judge.name == "discriminator" and groups[0] == set(built.model.discriminator_parameters())
    assert not groups[0] & groups[1] and groups[0] | groups[1] == set(built.model.parameters())
    lone = loop(data={"one": RNA})
    assert len(lone.task.phases(lone.model)) == 1 and "discriminator is off" in lone.task.notes()[0]


def test_the_discriminators_noise_fades_over_the_burn_in(loop, tmp_path):
    built = loop({"train.burn_in": 4, "train.epochs": 10})
    batch, spreads = exam_batch(built, tmp_path), []
    for batch.epoch in (0, 2, 4):
        spreads.append(float(torch.as_tensor(built.task._discriminator_noise(batch)).square().mean().sqrt()))
    assert spreads == pytest.approx([1.5, 0.75, 0], rel=0.1)


def test_the_discriminator_mixes_sessions_that_share_features_and_types_stay_apart(loop):
    batches, types = TABLE.annotations["batch"], TABLE.annotations["cell_type"]
    # Genes that only some types of one batch express: an effect that a bias for each batch can't take up.
    counts = RNA.toarray()
    counts[(batches == "batch_1") & (types < "type_4"), :10] += 6
    sessions = {name: counts[batches == name] for name in ("batch_0", "batch_1")}
    mixing = []
    for weight in (0, 0.2):
        trained = loop(LONGER | {"model.discriminator_weight": weight, "model.kl_weight": 0.3}, sessions).run()
        embedding = trained.task.fitted(trained.model).predict(counts, session="batch_0")
        rows = nearest(embedding, embedding, 11)[:, 1:]
        mixing.append(batch_mixing(batches[rows], batches, batches))
        assert neighbour_accuracy(types[rows], types) > 0.8 and len(trained.model.panels) == 1
    assert mixing[1] > mixing[0] + 0.05


def test_sessions_with_other_features_get_their_own_latent_space(loop):
    trained = loop(data={"both": BOTH, "protein": PROTEIN}).run()
    assert len(trained.model.panels) == 2 and "own latent space" in trained.task.notes()[0]
    assert "log_likelihood_rna" in trained.scores.overall.keys() - trained.scores.by_session["protein"].keys()


@pytest.mark.parametrize("choices", ["[nb, zin]", "[zinb, mse]", "[ziln, rmse]"])
def test_a_space_that_mixes_likelihoods_is_refused(tmp_path, choices):
    path = tmp_path / "mixed.yaml"
    path.write_text(f"task: cells\nmodel:\n  likelihood: {{default: {choices[1:].split(',')[0]}, choices: {choices}}}")
    with pytest.raises(InputError, match="can't be compared"):
        load_space(str(path))


def test_likelihoods_of_one_kind_can_be_searched_but_an_error_is_no_likelihood(space):
    assert space().searched["model.likelihood"].extremes() == ["nb", "zinb"]
    CellsTask.check_search({"model.likelihood": ["zin", "ziln"]}, space().config())
    with pytest.raises(InputError, match=r"search\.objective=mse"):
        space({"model.likelihood": "rmse"})


def test_no_trial_is_pruned_during_the_burn_in():
    space = load_space("cells", overrides={"train.burn_in": 20})
    assert space.first_rung() > 20 / space.config().train.epochs


def test_values_that_are_not_counts_need_a_likelihood_that_fits(loop):
    data = {"scaled": RNA.toarray() - 0.5}
    for likelihood in ("nb", "ziln"):
        with pytest.raises(InputError, match=r"negative values.*model\.likelihood=zin"):
            loop(with_likelihood(likelihood), data)
    assert np.isfinite(loop(with_likelihood("zin"), data).run().best_row["val/log_likelihood"])


def test_a_nan_ends_training_as_divergence(loop):
    built = loop()
    next(built.model.parameters()).data.fill_(np.nan)
    with pytest.raises(DivergedError):
        built.run()


def test_the_model_saves_and_loads_apart_from_its_trainer_and_data(loop, tmp_path):
    trained = loop().run()
    (tmp_path / "weights").write_bytes(checkpoint.dumps(trained.best_weights))
    task = CellsTask(trained.config, trained.task.sessions)
    model = task.build_model()
    model.load_state_dict(checkpoint.load(tmp_path / "weights"))
    assert (tmp_path / "weights").stat().st_size < 50_000
    np.testing.assert_array_equal(task.fitted(model).predict(BOTH), task.fitted(trained.model).predict(BOTH))


def test_embeddings_match_features_by_name_and_take_any_of_the_modalities(loop, tmp_path):
    trained = loop().run()
    fitted = trained.task.fitted(trained.model)
    rna = anndata.AnnData(RNA, var=pd.DataFrame(index=TABLE.modalities["rna"].features))
    np.testing.assert_allclose(fitted.predict({"rna": rna[:, ::-1].copy()}), fitted.predict({"rna": RNA.toarray()}))
    batch = exam_batch(trained, tmp_path)
    rows = [int(name.removeprefix("cell_")) for name in batch.texts["id"]]
    with torch.no_grad():
        np.testing.assert_allclose(
            trained.task.predict(trained.model, batch)["embedding"], fitted.predict(BOTH)[rows], atol=1e-5
        )
    for data, cause in [({"rna": rna[:, 1:].copy()}, "rna_0"), ({"rna": RNA / 3}, "raw counts"), (RNA, "protein, rna")]:
        with pytest.raises(InputError, match=cause):
            fitted.predict(data)


def test_losses_of_any_data_are_cell_means_and_train_nothing(loop):
    trained = loop().run()
    fitted, before = trained.task.fitted(trained.model), {k: v.clone() for k, v in trained.model.state_dict().items()}
    whole = fitted.losses(BOTH)
    head, tail = (fitted.losses({k: v[rows] for k, v in BOTH.items()}) for rows in (slice(1), slice(1, None)))
    assert whole == pytest.approx({name: (head[name] + 599 * tail[name]) / 600 for name in whole}, rel=1e-5)
    assert whole["loss"] == pytest.approx(whole["nll"] + 1.25 * whole["kl"] - 0.05 * whole["batch_entropy"])
    torch.testing.assert_close(trained.model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(InputError, match="no batch 'other'"):
        fitted.losses(BOTH, batch="other")


def test_hidden_bits_per_spike_is_bits_per_spike_of_the_hidden_entries():
    torch.manual_seed(0)
    logs, counts, hidden = torch.randn(30, 4), torch.poisson(torch.ones(30, 4)), torch.rand(30, 4) < 0.5
    masked, reference = HiddenBitsPerSpike(4), BitsPerSpike(4)
    masked.update(logs, counts, hidden)
    for unit in range(4):
        reference.update(logs[hidden[:, unit], unit, None], counts[hidden[:, unit], unit, None], torch.tensor([unit]))
    assert float(masked.compute()) == pytest.approx(float(reference.compute()))


def test_the_neighbour_scores_examples():
    assert doctest.testmod(neighbours) == (0, 2)
