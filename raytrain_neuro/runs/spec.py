"""A run as its workers get it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from raytrain_neuro.adapters.base import Adapter
from raytrain_neuro.adapters.estimator import EstimatorFit
from raytrain_neuro.adapters.generator import GeneratorLoop
from raytrain_neuro.adapters.lightning import LightningFit
from raytrain_neuro.config.own_code import importable, unpacked
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.lineage import INHERITED, SEEN
from raytrain_neuro.data.store import Store
from raytrain_neuro.runs.ancestors import stored_lineage
from raytrain_neuro.runs.folder import RunFolder
from raytrain_neuro.runs.lock import STARTING
from raytrain_neuro.runs.records import RunRecord
from raytrain_neuro.runs.run import Run
from raytrain_neuro.training.collective import Collective
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.plugins import import_named, resolved
from raytrain_neuro.training.task import Task

# A larger pickle is mostly data, of which the lab has its own copy.
MOST_STORED_INPUTS = 100e6


@dataclass(frozen=True, eq=False)
class RunSpec:
    """All that it takes to train a run's trials, apart from the data. A worker needn't see the run folder.

    Attributes:
        source: The lab's own files, by relative path.
        start_weights: What `--init-from` gave.
        inherited_splits: The stored `Lineage` of the runs that it starts from.
        splits: That of its own sessions, while the run is new.
        inputs: The space's, as bytes in an array, which a node's workers share in Ray's object store.
        working_folder: The driver's.
    """

    record: RunRecord
    source: Mapping[str, bytes]
    start_weights: bytes | None = None
    inherited_splits: bytes | None = None
    splits: bytes | None = None
    inputs: np.ndarray | None = None
    working_folder: Path = field(default_factory=Path.cwd)

    @classmethod
    def of(cls, run: Run) -> "RunSpec":
        weights = run.files.start_weights.read_bytes() if run.record.init_from else None
        lineage = stored_lineage(run)
        inputs = np.frombuffer(run.files.inputs.read_bytes(), np.uint8) if run.files.inputs.exists() else None
        return cls(run.record, run.files.source_files(), weights, lineage.stored if lineage else None, inputs=inputs)

    @cached_property
    def stored_space(self) -> Space:
        return Space.from_json(self.record.space)

    @cached_property
    def space(self) -> Space:
        return importable(self.stored_space, unpacked(self.source))

    def __getstate__(self) -> dict[str, Any]:
        """`space` names this process's copies of the files."""
        return {name: value for name, value in vars(self).items() if name != "space"}

    def task(self, params: Mapping[str, Any] | None = None) -> Task:
        return self.space.task_class(self.space.config(params), self.record.sessions_of(params or {}))

    def loop(
        self, params: Mapping[str, Any], store: Store, device: torch.device, collective: Collective
    ) -> Loop | Adapter:
        """What trains a trial with these values."""
        space, common = self.space, (self.record.objective, device, collective)
        if not (own := space.own) or own.kind == "network":
            options: dict[str, Any] = {"objective": space.search.objective, "start_weights": self.start_weights}
            return Loop(
                self.task(params), self.data_for(params, store), device=device, collective=collective, **options
            )
        if own.kind == "estimator":
            return EstimatorFit(self.task(params), self.data_for(params, store), *common)
        code = import_named(own.use)
        # Each trial gets a copy of its own, so what one changes in place never reaches the next.
        inputs = {} if self.inputs is None else cloudpickle.loads(self.inputs.data)
        arguments = own.nested(resolved(space.arguments(params)) | inputs.get("fixed", {}))
        if own.kind == "lightning":
            data = import_named(own.data) if own.data else inputs.get("data")
            return LightningFit(code, data, arguments, space.config(params), *common)
        call = partial(inputs.get("trainer", code), arguments, **({"data": inputs["data"]} if "data" in inputs else {}))
        return GeneratorLoop(call, space.config(params), *common)

    def data_for(self, params: Mapping[str, Any], store: Store) -> Store:
        return store.part(params.get("data.fold", 0), self.record.folds) if self.record.folds else store


def write_run(folder: RunFolder, spec: RunSpec) -> Run:
    if not folder.record_file.exists():  # The manifest has their checksums, and a pickle's would differ.
        folder.write_source_files(spec.source)
        if spec.inputs is not None and spec.inputs.nbytes <= MOST_STORED_INPUTS:
            folder.inputs.write_bytes(spec.inputs.tobytes())
    if spec.start_weights:
        folder.start_weights.write_bytes(spec.start_weights)
    for name, stored in ((INHERITED, spec.inherited_splits), (SEEN, spec.splits)):
        if stored:
            (folder.path / name).write_bytes(stored)
    folder.write(spec.record)
    (folder.path / STARTING).delete()
    return Run(folder.path, trusted=True)
