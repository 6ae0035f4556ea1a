"""The cells task: an autoencoder whose latent a discriminator clears of batch effects."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.cells.sessions import find_sources, write_session
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.figures.predictions import TaskFigure, embedding
from raytrain_neuro.inference.samples import Samples
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.cells import exam
from raytrain_neuro.tasks.cells.baseline import fit_baselines
from raytrain_neuro.tasks.cells.cells import Cells, measurements, panel_key
from raytrain_neuro.tasks.cells.config import COUNT_LIKELIHOODS, DENSITIES, ERRORS, CellsConfig
from raytrain_neuro.tasks.cells.fitted import FittedCells
from raytrain_neuro.tasks.cells.losses import cell_losses
from raytrain_neuro.tasks.cells.methods import cells_methods
from raytrain_neuro.tasks.cells.model import Autoencoder
from raytrain_neuro.tasks.cells.statistics import FeatureSums, feature_sums
from raytrain_neuro.training.config import Direction
from raytrain_neuro.training.outputs import Methods
from raytrain_neuro.training.task import Data, Loss, Metrics, Phase, Task

COMPARABLE = {
    COUNT_LIKELIHOODS: "a probability of counts",
    DENSITIES: "a density of levels",
    ERRORS: "no likelihood",
}

SESSIONS_SHOWN = 6


class CellsTask(Task[CellsConfig]):
    Config = CellsConfig
    averaging = None
    compiled = ("panels.*.encoders.*.forward",)
    objectives: ClassVar[Mapping[str, Direction]] = {"log_likelihood": "max", "bps": "max", "mse": "min"}

    def __init__(self, config: CellsConfig, sessions: Sequence[Session]) -> None:
        super().__init__(config, sessions)
        likelihood = config.model.likelihood
        for session in sessions:
            for name, about in session.info["modalities"].items():
                if (likelihood in COUNT_LIKELIHOODS and not about["counts"]) or (
                    likelihood == "ziln" and about["negative"]
                ):
                    found = "negative values" if about["negative"] else "fractions"
                    raise InputError(
                        f"model.likelihood: {likelihood} can't model {name} of session {session.id}, which has "
                        f"{found}. Give raw counts, or use --set model.likelihood=zin."
                    )

    @classmethod
    def sources(cls, data: Data, config: CellsConfig) -> list[Source]:
        return find_sources(data, config.data)

    @classmethod
    def read(cls, source: Source, config: CellsConfig, writer: SessionWriter) -> None:
        write_session(source, config.data, writer)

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
        if name not in (scores := exam.score_names(likelihood)):
            raise InputError(
                f"model.likelihood={likelihood} has no score {name}. Use --set search.objective={scores[0]}."
            )

    def build_model(self) -> Autoencoder:
        return Autoencoder(self.config.model, self.sessions)

    def initialise(self, model: Autoencoder, data: Sequence[SessionData]) -> None:
        pooled: dict[Any, list[FeatureSums]] = {}
        for one in data:
            panel, statistics = model.panel(one.session), one.statistics()
            heads = model.parts[one.session.index].heads
            for name, encoder, head in zip(panel.names, panel.encoders, heads, strict=True):
                sums = FeatureSums.load(statistics, name)
                head.start(sums)
                pooled.setdefault(encoder, []).append(sums)
        for encoder, all_sums in pooled.items():
            encoder.start(all_sums)

    def phases(self, model: Autoencoder) -> list[Phase]:
        train = self.config.train
        optimiser = partial(torch.optim.RMSprop, lr=train.base_lr, weight_decay=train.weight_decay, foreach=True)
        judging = set(model.discriminator_parameters())
        rest = [parameter for parameter in model.parameters() if parameter not in judging]
        phases = [Phase(optimiser(rest), partial(self._autoencoder_loss, model))]
        if self.config.model.discriminator_weight and any(model.batch_count(one) > 1 for one in self.sessions):
            loss = partial(self._discriminator_loss, model)
            phases.insert(0, Phase(optimiser(model.discriminator_parameters()), loss, name="discriminator"))
        return phases

    def _discriminator_noise(self, batch: Batch) -> torch.Tensor | float:
        burn_in, settings = self.config.train.burn_in, self.config.model
        if batch.epoch >= burn_in:
            return 0.0
        return (
            settings.discriminator_noise * (1 - batch.epoch / burn_in) * batch.normal("discriminator", settings.latent)
        )

    def _discriminator_loss(self, model: Autoencoder, batch: Batch) -> Loss:
        if model.batch_count(batch.session) == 1:
            return Loss(torch.zeros((), device=batch.device), 0)
        cells = Cells.of(batch, self.config.masking.ratio)
        with torch.no_grad():
            mean, _ = model.panel(batch.session).encode(cells.modalities)
        return Loss(model.discriminate(mean + self._discriminator_noise(batch), cells).sum(), len(batch))

    def _autoencoder_loss(self, model: Autoencoder, batch: Batch) -> Loss:
        cells, settings = Cells.of(batch, self.config.masking.ratio), self.config.model
        noise = batch.normal("latent", settings.latent)
        losses = cell_losses(model, settings, cells, noise, self._discriminator_noise(batch))
        total = losses.pop("loss").sum()
        return Loss(total, len(batch), {name: (values.sum(), len(batch)) for name, values in losses.items()})

    def metrics(self, session: Session) -> Metrics:
        return exam.fresh_metrics(self.config.model.likelihood, session)

    def examine(self, model: exam.Reconstructor, batch: Batch, metrics: Metrics) -> None:
        exam.update(self.config.model.likelihood, model, Cells.of(batch, self.config.exam.ratio), metrics)

    def summarise(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        return exam.summarise(metrics)

    def notes(self) -> list[str]:
        panels: dict[str, list[Session]] = {}
        for session in self.sessions:
            panels.setdefault(panel_key(session.info["modalities"]), []).append(session)
        notes = []
        if len(panels) > 1:
            notes.append(
                f"The sessions have {len(panels)} different sets of features. Each set has its own latent space, "
                "so compare embeddings only between sessions with the same features."
            )
        alone = [group[0].id for group in panels.values() if sum(len(one.info["batches"]) for one in group) == 1]
        if alone and self.config.model.discriminator_weight:
            notes.append(f"The discriminator is off for {', '.join(alone)}: there is one batch (see data.batch_key).")
        return notes

    def baselines(self, data: SessionData) -> dict[str, Any]:
        return fit_baselines(data, self.config)

    def session_modules(self, model: Autoencoder, session: Session) -> list[nn.Module]:
        return [model.parts[session.index]]

    def predict(self, model: Autoencoder, batch: Batch) -> dict[str, torch.Tensor]:
        key = panel_key(batch.session.info["modalities"])
        if key not in model.panels:
            raise InputError(
                f"Session {batch.session.id} doesn't have the modalities and features that the model was trained on. "
                "To match features by name, or to use fewer modalities, call run.best_model().predict."
            )
        return {"embedding": model.panels[key].encode(measurements(batch))[0]}

    def figures(self, samples: Samples) -> dict[str, TaskFigure]:
        def draw() -> Figure:
            alike = [one for one in samples.others if one.info["modalities"] == samples.session.info["modalities"]]
            return embedding([samples.spread(session=one) for one in [samples.session, *alike][:SESSIONS_SHOWN]])

        return {"predictions": TaskFigure("Embedding", "Validation cells, coloured by session and batch.", draw)}

    def methods(self) -> Methods:
        return cells_methods(self.config, self.sessions)

    def fitted(self, model: Autoencoder) -> FittedCells:
        return FittedCells(model, self.config, self.sessions)
