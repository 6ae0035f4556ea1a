"""A trained autoencoder, for use on arrays and AnnData."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse

from raytrain_neuro.data.cells.memory import as_table
from raytrain_neuro.data.cells.table import CellTable, Modality, are_counts, numbered, reading, texts
from raytrain_neuro.data.session import Session
from raytrain_neuro.messages import InputError, suggest
from raytrain_neuro.tasks.cells.cells import Cells, Measured, batch_places
from raytrain_neuro.tasks.cells.config import CellsConfig
from raytrain_neuro.tasks.cells.losses import cell_losses
from raytrain_neuro.tasks.cells.model import Autoencoder


class FittedCells:
    """`data` is an AnnData, a (cells, features) matrix, dense or sparse, or a mapping of modality to either.

    Features that have names are matched by them. `session` can be left out if the run had only one.
    """

    def __init__(self, module: Autoencoder, config: CellsConfig, sessions: Sequence[Session]) -> None:
        self.module = module.eval()
        self._config = config
        self._sessions = {session.id: session for session in sessions}

    @torch.no_grad()
    def predict(self, data: Any, *, session: str | None = None) -> np.ndarray:
        """The (cells, latent) embedding, from all of the session's modalities or any of them."""
        known = self._session(session)
        matrices = self._aligned(self._table(data), known)
        panel = self.module.panel(known)
        return torch.cat([panel.encode(chunk)[0] for _, chunk in self._chunks(matrices, known)]).cpu().numpy()

    @torch.no_grad()
    def losses(
        self, data: Any, *, session: str | None = None, batch: Sequence[str] | str | None = None
    ) -> dict[str, float]:
        """The training losses, as means over the cells, at the posterior mean and with nothing hidden.

        `batch` is one label, or a label for each cell. By default it comes from the data.
        """
        known, table = self._session(session), self._table(data)
        matrices, count = self._aligned(table, known), len(table.cells)
        if missing := sorted(known.info["modalities"].keys() - matrices.keys()):
            raise InputError(f"Losses need every modality of session {known.id}. Add {', '.join(missing)}.")
        if batch is None and len(known.info["batches"]) == 1:
            batch = known.info["batches"][0]
        labels = (
            [batch] * count if isinstance(batch, str) else table.annotations.get("batch") if batch is None else batch
        )
        if labels is None or len(labels) != count:
            raise InputError(f"Give batch=, with one label or {count}, from: {', '.join(known.info['batches'])}.")
        places = torch.from_numpy(batch_places(known, texts(labels).tolist())).to(next(self.module.parameters()).device)
        totals: dict[str, float] = {}
        for rows, chunk in self._chunks(matrices, known):
            for name, values in cell_losses(self.module, self._config.model, Cells(known, chunk, places[rows])).items():
                totals[name] = totals.get(name, 0.0) + float(values.double().sum())
        return {name: total / count for name, total in totals.items()}

    def _session(self, name: str | None) -> Session:
        if name is None and len(self._sessions) == 1:
            return next(iter(self._sessions.values()))
        if name not in self._sessions:
            problem = "Say which session, with session=." if name is None else f"There is no session {name!r}."
            raise InputError(f"{problem} {suggest(name or '', self._sessions)}")
        return self._sessions[name]

    def _table(self, data: Any) -> CellTable:
        with reading("data"):
            table = as_table(data, self._config.data)
        if not len(table.cells):
            raise InputError("data: has no cells.")
        return table

    @staticmethod
    def _aligned(table: CellTable, session: Session) -> dict[str, sparse.csr_matrix]:
        known, given = session.info["modalities"], table.modalities
        if len(known) == 1 == len(given):
            given = {next(iter(known)): next(iter(given.values()))}
        for name in given.keys() - known.keys():
            raise InputError(
                f"Session {session.id} has no modality {name!r}. Give a mapping with any of: {', '.join(known)}."
            )
        return {name: _in_order(name, modality, known[name]) for name, modality in given.items()}

    def _chunks(self, matrices: Mapping[str, Any], session: Session) -> Iterator[tuple[slice, dict[str, Measured]]]:
        like, size, known = next(self.module.parameters()), self._config.exam.batch_size, session.info["modalities"]
        for start in range(0, next(iter(matrices.values())).shape[0], size):
            rows = slice(start, start + size)
            dense = {name: torch.from_numpy(matrix[rows].toarray()).to(like) for name, matrix in matrices.items()}
            yield rows, {name: Measured.whole(values, known[name]["counts"]) for name, values in dense.items()}


def _in_order(name: str, modality: Modality, about: Mapping[str, Any]) -> sparse.csr_matrix:
    wanted, given, values = about["features"], modality.features.tolist(), modality.values.tocsr()
    if about["counts"] and not are_counts(values.data):
        raise InputError(f"{name}: the model was trained on raw counts, and these have fractions or negative values.")
    if given == wanted or any(names == numbered(len(names)).tolist() for names in (given, wanted)):
        if len(given) != len(wanted):
            raise InputError(f"{name}: the model has {len(wanted)} features, and these cells have {len(given)}.")
        return values
    places = {feature: place for place, feature in enumerate(given)}
    if missing := [feature for feature in wanted if feature not in places]:
        raise InputError(f"{name}: these cells lack {len(missing)} of the model's features, such as {missing[0]!r}.")
    return values[:, [places[feature] for feature in wanted]]
