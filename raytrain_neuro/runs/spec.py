"""A run as its workers get it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raytrain_neuro.config.own_code import importable, unpacked
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.lineage import INHERITED, SEEN
from raytrain_neuro.data.store import Store
from raytrain_neuro.runs.ancestors import stored_lineage
from raytrain_neuro.runs.folder import RunFolder
from raytrain_neuro.runs.lock import STARTING
from raytrain_neuro.runs.records import RunRecord
from raytrain_neuro.runs.run import Run
from raytrain_neuro.training.task import Task


@dataclass(frozen=True, eq=False)
class RunSpec:
    """All that it takes to train a run's trials, apart from the data. A worker needn't see the run folder.

    Attributes:
        source: The lab's own files, by relative path.
        start_weights: What `--init-from` gave.
        inherited_splits: The stored `Lineage` of the runs that it starts from.
        splits: That of its own sessions, while the run is new.
    """

    record: RunRecord
    source: Mapping[str, bytes]
    start_weights: bytes | None = None
    inherited_splits: bytes | None = None
    splits: bytes | None = None

    @classmethod
    def of(cls, run: Run) -> "RunSpec":
        weights = run.files.start_weights.read_bytes() if run.record.init_from else None
        lineage = stored_lineage(run)
        return cls(run.record, run.files.source_files(), weights, lineage.stored if lineage else None)

    @cached_property
    def stored_space(self) -> Space:
        return Space.from_json(self.record.space)

    def task(self, params: Mapping[str, Any] | None = None) -> Task:
        space = importable(self.stored_space, unpacked(self.source))
        return space.task_class(space.config(params), self.record.sessions_of(params or {}))

    def data_for(self, params: Mapping[str, Any], store: Store) -> Store:
        return store.part(params.get("data.fold", 0), self.record.folds) if self.record.folds else store


def write_run(folder: RunFolder, spec: RunSpec) -> Run:
    folder.write_source_files(spec.source)
    if spec.start_weights:
        folder.start_weights.write_bytes(spec.start_weights)
    for name, stored in ((INHERITED, spec.inherited_splits), (SEEN, spec.splits)):
        if stored:
            (folder.path / name).write_bytes(stored)
    folder.write(spec.record)
    (folder.path / STARTING).delete()
    return Run(folder.path, trusted=True)
