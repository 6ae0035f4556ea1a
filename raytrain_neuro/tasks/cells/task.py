"""The cells task, an autoencoder whose latent a discriminator clears of batch effects, and its trained model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import sparse
from torch import nn
from torch.distributions import Distribution

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.cells import (
    CellInfo,
    Modality,
    ModalityInfo,
    are_counts,
    are_numbered,
    as_cell_table,
    find_cell_sources,
    modality_column,
    reading_cells,
    text_array,
    write_cell_session,
)
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.figures.predictions import TaskFigure, embedding
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.inference.samples import Samples
from raytrain_neuro.messages import InputError, count
from raytrain_neuro.metrics.poisson import HiddenBitsPerSpike
from raytrain_neuro.metrics.sums import Mean
from raytrain_neuro.tasks.cells.baselines import cell_baselines
from raytrain_neuro.tasks.cells.config import COUNT_LIKELIHOODS, DENSITIES, ERRORS, CellsConfig, Likelihood
from raytrain_neuro.tasks.cells.levels import Cells, FeatureSums, feature_sums, measurements
from raytrain_neuro.tasks.cells.model import Autoencoder, entry_costs
from raytrain_neuro.training.config import Direction
from raytrain_neuro.training.outputs import Methods
from raytrain_neuro.training.task import Data, Loss, Metrics, Phase, Task

COMPARABLE = {COUNT_LIKELIHOODS: "a probability of counts", DENSITIES: "a density of levels", ERRORS: "no likelihood"}
SESSIONS_SHOWN = 6
LOSSES = {
    "nb": "a negative binomial likelihood of the counts",
    "zinb": "a zero-inflated negative binomial likelihood of the counts",
    "zin": "a zero-inflated normal likelihood of the levels",
    "ziln": "a zero-inflated log-normal likelihood of the levels",
    "mse": "the mean squared error of the levels",
    "rmse": "each cell's root mean squared error of the levels",
}
BASELINES = {
    "no latent": "The model with no latent had the same loss and batch parameters, but no embedding.",
    "GLM on principal components": "The GLM had the same loss, batch parameters and kind of decoder, on principal "
    "components of the visible levels, whose number was chosen on validation data.",
}


def _scores_of(likelihood: Likelihood) -> tuple[str, ...]:
    """What can be scored, the most fitting first. An error is never called a likelihood."""
    if likelihood in ERRORS:
        return ("mse",)
    return ("log_likelihood", "bps" if likelihood in COUNT_LIKELIHOODS else "mse")


class CellsTask(Task[CellsConfig]):
    Config = CellsConfig
    averaging = None
    compiled = ("panels.*.encoders.*.forward",)
    objectives: ClassVar[Mapping[str, Direction]] = {"log_likelihood": "max", "bps": "max", "mse": "min"}

    def __init__(self, config: CellsConfig, sessions: Sequence[Session]) -> None:
        super().__init__(config, sessions)
        likelihood = config.model.likelihood
        for session in sessions:
            for name, about in CellInfo(session.info).modalities.items():
                lacks_counts = likelihood in COUNT_LIKELIHOODS and not about["counts"]
                if lacks_counts or (likelihood == "ziln" and about["negative"]):
                    found = "negative values" if about["negative"] else "fractions"
                    raise InputError(
                        f"model.likelihood: {likelihood} can't model {name} of session {session.id}, which has "
                        f"{found}. Give raw counts, or use --set model.likelihood=zin."
                    )

    @classmethod
    def sources(cls, data: Data, config: CellsConfig) -> list[Source]:
        return find_cell_sources(data, config.data)

    @classmethod
    def read(cls, source: Source, config: CellsConfig, writer: SessionWriter) -> None:
        write_cell_session(source, config.data, writer)

    @classmethod
    def statistics(cls, data: SessionData, config: CellsConfig) -> dict[str, np.ndarray]:
        return feature_sums(data)

    @classmethod
    def check_search(cls, searched: Mapping[str, Sequence[Any]], config: CellsConfig) -> None:
        choices = searched.get("model.likelihood", ())
        kinds = {meaning: choice for group, meaning in COMPARABLE.items() for choice in choices if choice in group}
        if len(kinds) > 1:
            reasons = ", and ".join(f"{choice} gives {meaning}" for meaning, choice in kinds.items())
            raise InputError(
                f"model.likelihood: these choices can't be compared, because {reasons}. "
                "Search within one of [nb, zinb], [zin, ziln] and [mse, rmse]."
            )

    @classmethod
    def check_objective(cls, name: str, config: CellsConfig) -> None:
        likelihood = config.model.likelihood
        if name not in (scores := _scores_of(likelihood)):
            raise InputError(
                f"model.likelihood={likelihood} has no score {name}. Use --set search.objective={scores[0]}."
            )

    def build_model(self) -> Autoencoder:
        return Autoencoder(self.config.model, self.sessions)

    def initialise(self, model: Autoencoder, data: Sequence[SessionData]) -> None:
        pooled: dict[Any, list[FeatureSums]] = defaultdict(list)
        for one in data:
            encoders, heads = model.panel(one.session).encoders, model.parts[one.session.index].heads
            for sums, encoder, head in zip(FeatureSums.of(one).values(), encoders, heads, strict=True):
                head.start(sums)
                pooled[encoder].append(sums)
        for encoder, all_sums in pooled.items():
            encoder.start(all_sums)

    def phases(self, model: Autoencoder) -> list[Phase]:
        train = self.config.train
        optimiser = partial(torch.optim.RMSprop, lr=train.base_lr, weight_decay=train.weight_decay, foreach=True)
        judging = set(model.discriminator_parameters())
        rest = [parameter for parameter in model.parameters() if parameter not in judging]
        phases = [Phase(optimiser(rest), partial(self._autoencoder_loss, model))]
        if any(map(model.discriminates, self.sessions)):
            loss = partial(self._discriminator_loss, model)
            phases.insert(0, Phase(optimiser(model.discriminator_parameters()), loss, name="discriminator"))
        return phases

    def _discriminator_noise(self, batch: Batch) -> torch.Tensor | float:
        burn_in, settings = self.config.train.burn_in, self.config.model
        if batch.epoch >= burn_in:
            return 0.0
        spread = settings.discriminator_noise * (1 - batch.epoch / burn_in)
        return spread * batch.normal("discriminator", settings.latent)

    def _discriminator_loss(self, model: Autoencoder, batch: Batch) -> Loss:
        if not model.discriminates(batch.session):
            return Loss(torch.zeros((), device=batch.device), 0)
        cells = Cells.of(batch, self.config.masking.ratio)
        with torch.no_grad():
            mean, _ = model.panel(batch.session).encode(cells.modalities)
        return Loss(model.discriminate(mean + self._discriminator_noise(batch), cells).sum(), len(batch))

    def _autoencoder_loss(self, model: Autoencoder, batch: Batch) -> Loss:
        cells, noise = Cells.of(batch, self.config.masking.ratio), batch.normal("latent", self.config.model.latent)
        losses = model.losses(cells, noise, self._discriminator_noise(batch))
        total = losses.pop("loss").sum()
        return Loss(total, len(batch), {name: (values.sum(), len(batch)) for name, values in losses.items()})

    def metrics(self, session: Session) -> Metrics:
        return {
            f"{score}/{name}": HiddenBitsPerSpike(len(about["features"])) if score == "bps" else Mean()
            for name, about in CellInfo(session.info).modalities.items()
            for score in _scores_of(self.config.model.likelihood)
        }

    def examine(self, model: nn.Module, batch: Batch, metrics: Any) -> None:
        """Score the entries that the encoder didn't see."""
        # In float32, the log-gamma of a count in the thousands is off in its third decimal.
        cells = Cells.of(replace(batch, dtype=torch.float64), self.config.exam.ratio)
        for name, output in model(cells).items():
            measured = cells.modalities[name]
            hidden, mean = 1 - measured.visible, output
            if isinstance(output, Distribution):
                metrics[f"log_likelihood/{name}"].update(-entry_costs(output, measured) * hidden, hidden.sum())
                mean = output.mean
            if f"bps/{name}" in metrics:
                metrics[f"bps/{name}"].update(mean.clamp_min(1e-300).log(), measured.values, hidden)
            else:
                metrics[f"mse/{name}"].update(entry_costs(mean, measured) * hidden, hidden.sum())

    def summarise(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Means over all hidden entries, overall and by modality. `bps` is the mean over sessions' modalities."""
        terms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for key, metric in (item for session in metrics.values() for item in session.items()):
            score, _, modality = key.partition("/")
            if metric.spikes.sum() if score == "bps" else metric.count:
                total, weight = (metric.compute(), 1) if score == "bps" else (metric.total, metric.count)
                for name in (score, f"{score}_{modality}"):
                    terms[name] += float(total), float(weight)
        scores = {name: float(total / weight) for name, (total, weight) in terms.items()}
        return scores | ({"rmse": scores["mse"] ** 0.5} if "mse" in scores else {})

    def _panels(self) -> list[list[str]]:
        """For each latent space, the session of each of its batches."""
        panels: dict[str, list[str]] = defaultdict(list)
        for session in self.sessions:
            panels[CellInfo(session.info).panel] += [session.id] * len(CellInfo(session.info).batches)
        return list(panels.values())

    def notes(self) -> list[str]:
        panels, notes = self._panels(), []
        if len(panels) > 1:
            notes.append(
                f"The sessions have {len(panels)} different sets of features. Each set has its own latent space, "
                "so compare embeddings only between sessions with the same features."
            )
        if self.config.model.discriminator_weight and (alone := [one[0] for one in panels if len(one) == 1]):
            notes.append(f"The discriminator is off for {', '.join(alone)}: there is one batch (see data.batch_key).")
        return notes

    def baselines(self, data: SessionData) -> dict[str, Any]:
        return cell_baselines(data, self.config)

    def session_modules(self, model: Autoencoder, session: Session) -> list[nn.Module]:
        return [model.parts[session.index]]

    def predict(self, model: Autoencoder, batch: Batch) -> dict[str, torch.Tensor]:
        key = CellInfo(batch.session.info).panel
        if key not in model.panels:
            raise InputError(
                f"Session {batch.session.id} doesn't have the modalities and features that the model was trained on. "
                "To match features by name, or to use fewer modalities, call run.best_model().predict."
            )
        return {"embedding": model.panels[key].encode(measurements(batch))[0]}

    def figures(self, samples: Samples) -> dict[str, TaskFigure]:
        def draw() -> Figure:
            alike = [one for one in samples.others if CellInfo(one.info).panel == CellInfo(samples.session.info).panel]
            return embedding([samples.spread(session=one) for one in [samples.session, *alike][:SESSIONS_SHOWN]])

        return {"predictions": TaskFigure("Embedding", "Validation cells, coloured by session and batch.", draw)}

    def methods(self) -> Methods:
        model, masked, batches = self.config.model, self.config.masking.ratio, list(map(len, self._panels()))
        abouts = [item for session in self.sessions for item in CellInfo(session.info).modalities.items()]
        modalities = dict.fromkeys(f"{name} ({count(len(about['features']), 'feature')})" for name, about in abouts)
        layers = f"{count(model.layers, 'hidden layer')} of width {model.width}" if model.layers else "no hidden layer"
        counts = any(about["counts"] for _, about in abouts)
        levels = "log1p of the counts scaled to 10,000 a cell" if counts else "the files' values"
        opposed = f"A discriminator of batches opposed the encoders, with weight {model.discriminator_weight:.3g}."
        sentences = [
            "Each sample was a cell, and cells were assigned to the splits at random, evenly over the batches.",
            f"We trained a variational autoencoder with {count(model.latent, 'latent dimension')} on "
            f"{', '.join(modalities)}, in {sum(batches)} batch{'es' * (sum(batches) != 1)}.",
            f"Each of the {len(batches)} sets of features had its own latent space." if len(batches) > 1 else "",
            f"Each modality had an encoder with {layers}, and a linear decoder with parameters for each batch.",
            f"Its inputs, the levels, were {levels}.",
            f"The loss came from {LOSSES[model.likelihood]} and a KL term of weight {model.kl_weight:.3g}, and was "
            "minimised by RMSprop.",
            opposed if model.discriminator_weight and max(batches) > 1 else "",
            f"In training, each entry was hidden from the encoder with a probability of {masked:.0%}."
            if masked
            else "",
            f"Scores are of a fixed, random {self.config.exam.ratio:.0%} of each held-out cell's entries, which were "
            "hidden from the encoder.",
        ]
        return Methods(" ".join(filter(None, sentences)), baselines=BASELINES)

    def fitted(self, model: Autoencoder) -> "FittedCells":
        return FittedCells(self, model.eval())


class FittedCells(Predictor):
    """What `run.best_model()` returns.

    `data` is an AnnData, a (cells, features) matrix, dense or sparse, or a mapping of modality to either. Features that
    have names are matched by them. `session` can be left out if the run had only one.
    """

    def predict(self, data: Any, *, session: str | None = None) -> np.ndarray:
        """The (cells, latent) embedding, from all of the session's modalities or any of them."""
        return self.apply(session, **self._columns(data, session))["embedding"]

    @torch.no_grad()
    def losses(
        self, data: Any, *, session: str | None = None, batch: Sequence[str] | str | None = None
    ) -> dict[str, float]:
        """The training losses, as means over the cells, at the posterior mean and with nothing hidden.

        `batch` is one label, or a label for each cell. By default it comes from the data.
        """
        known, columns = self.session(session), self._columns(data, session)
        info, cells = CellInfo(known.info), len(columns["id"])
        if missing := [name for name in info.modalities if modality_column(name) not in columns]:
            raise InputError(f"Losses need every modality of session {known.id}. Add {', '.join(missing)}.")
        if batch is None:
            batch = info.batches[0] if len(info.batches) == 1 else columns.get("batch", ())
        columns["batch"] = text_array([batch] * cells if isinstance(batch, str) else batch)
        if len(columns["batch"]) != cells:
            raise InputError(f"Give batch=, with one label or {cells}, from: {', '.join(info.batches)}.")
        means: dict[str, float] = defaultdict(float)
        for part in self.batches(session, **columns):
            for name, values in self.module.losses(Cells.of(part)).items():
                means[name] += float(values.double().sum()) / cells
        return dict(means)

    def _columns(self, data: Any, session: str | None) -> dict[str, Any]:
        known = self.session(session)
        with reading_cells("data"):
            table = as_cell_table(data, self.task.config.data)
        if not len(table.cells):
            raise InputError("data: has no cells.")
        trained, given = CellInfo(known.info).modalities, table.modalities
        if len(trained) == 1 == len(given):
            given = dict(zip(trained, given.values(), strict=True))
        if unknown := sorted(given.keys() - trained.keys()):
            raise InputError(
                f"Session {known.id} has no modality {unknown[0]!r}. Give a mapping with any of: {', '.join(trained)}."
            )
        columns = {modality_column(name): _as_trained(name, one, trained[name]) for name, one in given.items()}
        return columns | {"id": table.cells} | {name: one for name, one in table.annotations.items() if name == "batch"}


def _as_trained(name: str, modality: Modality, about: ModalityInfo) -> sparse.csr_matrix:
    wanted, given, values = about["features"], modality.features.tolist(), modality.values.tocsr()
    if about["counts"] and not are_counts(values.data):
        raise InputError(f"{name}: the model was trained on raw counts, and these have fractions or negative values.")
    if given == wanted or any(are_numbered(np.array(names)) for names in (given, wanted)):
        if len(given) != len(wanted):
            raise InputError(f"{name}: the model has {len(wanted)} features, and these cells have {len(given)}.")
        return values
    places = {feature: place for place, feature in enumerate(given)}
    if missing := [feature for feature in wanted if feature not in places]:
        raise InputError(f"{name}: these cells lack {len(missing)} of the model's features, such as {missing[0]!r}.")
    return values[:, [places[feature] for feature in wanted]]
