"""Carries out `predict`: each session from its files to its outputs. Ray is needed only for several at a time."""

import json
import re
import shlex
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from raytrain_neuro.cluster.compute import Compute
from raytrain_neuro.cluster.connection import connected
from raytrain_neuro.cluster.gpus import local_device
from raytrain_neuro.commands.request import FORMATS
from raytrain_neuro.commands.resolution import earlier_data
from raytrain_neuro.config.load import with_overrides
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.config import SKIP_KEY
from raytrain_neuro.data.folders import local_data, normalised_data
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.source import Source, check_unique_ids
from raytrain_neuro.data.spikes import refuse_unused
from raytrain_neuro.data.storage import PathLike, Storage
from raytrain_neuro.data.store import SessionData, Store
from raytrain_neuro.decoding.uncertainty import numeric_targets, with_features
from raytrain_neuro.inference.files import (
    Outputs,
    TrialMeans,
    check_free,
    file_stems,
    session_outputs,
    write_arrays,
    write_table,
)
from raytrain_neuro.inference.matching import Match
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.messages import InputError, listed, suggest, warn
from raytrain_neuro.runs.migration import settings_to_predict
from raytrain_neuro.runs.migration.prepared import sessions_with_intervals
from raytrain_neuro.runs.run import Run
from raytrain_neuro.runs.spec import RunSpec
from raytrain_neuro.search.progress import progress_for
from raytrain_neuro.search.stopping import Stop
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.outputs import Rows
from raytrain_neuro.training.preparation import prepare

CACHE_BYTES = 64 << 20
ONE_MACHINE = Compute()


class PredictCommand:
    """Its arguments are those of `raytrain_neuro.predict`."""

    def __init__(
        self, run: Run, data: Any, overrides: Mapping[str, Any], file_format: str, baseline: str | None = None
    ) -> None:
        self._run, self._data, self._overrides, self._format = run, data, overrides, file_format
        self._space, self._baseline = (
            _reading_space(run, overrides, own_data=data is None),
            baseline and baseline.lower(),
        )
        if file_format not in FORMATS:
            raise InputError(f"--format must be {' or '.join(FORMATS)}, not {file_format!r}.")
        if file_format == "nwb" and not all(session.bin_size for session in run.record.sessions):
            raise InputError("--format nwb is for models of spikes, whose outputs have times.")
        self._known = {session.id: session for session in sessions_with_intervals(run)}

    def write(self, out: PathLike | None, compute: Compute = ONE_MACHINE, *, ensemble: bool) -> list[Path | str]:
        run, known, baseline = self._run, self._known, self._baseline
        folder = run.files.path / "predictions" if out is None else Storage.of(out)
        if baseline and out is None:
            folder /= file_stems([baseline])[0]
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--out: {folder} is a file. Give a folder.")
        on_ray = bool(compute.address) or (compute.concurrent or 1) > 1
        if baseline is not None and (on_ray or compute.device == "gpu" or not ensemble):
            raise InputError("--baseline is fitted here, on the CPU. Leave out the flags of clusters and ensembles.")
        paths: list[Path | str] = []
        with _only_open_remedies(self._space), ExitStack() as stack:
            sources, skipped, intervals = self._sources(), 0, self._has_intervals()
            predictor = run.predictor(ensemble=ensemble, baseline=baseline, intervals=intervals)
            strangers = [source.id for source in sources if source.id not in known]
            if strangers and all(one.unit_ids and predictor.session_modules(one) for one in known.values()):
                raise unknown_session(run, strangers[0])
            scratch = Path(
                stack.enter_context(TemporaryDirectory(prefix="raytrain-neuro-", ignore_cleanup_errors=True))
            )
            start, ahead = partial(session_outputs, predictor), 0
            if on_ray:
                start, ahead = stack.enter_context(self._on_ray(compute, len(sources), scratch, ensemble, intervals))
            elif baseline is None:
                predictor.module.to(local_device(compute.device))
            started: deque[Callable[[], list[Path | str]]] = deque()
            for source, stem in zip(sources, file_stems([source.id for source in sources]), strict=True):
                try:
                    data = self._prepared(source, scratch / stem)
                except InputError as error:
                    if not self._space.values.get(SKIP_KEY) or (skipped := skipped + 1) == len(sources):
                        raise
                    warn(f"Skipped {error}")
                    continue
                with self._known_to_task(source):
                    match = self._match(predictor, data)
                    writing = (predictor, source, data, match, start(data, match), folder / stem, scratch / stem)
                    started.append(partial(self._write_session, *writing))
                while len(started) > ahead:
                    paths += started.popleft()()
            return paths + [path for write in started for path in write()]

    def _has_intervals(self) -> bool:
        run, task = self._run, self._run.task({})
        if not (task.output_layout(task.sessions[0]).decodes_targets and numeric_targets(task.sessions[0])):
            return False
        if not (prepared := run.prepared()):
            warn(f"There are no intervals: they are calibrated on the prepared data of {run.folder}, which is gone.")
        return bool(prepared)

    @contextmanager
    def _on_ray(
        self, compute: Compute, sessions: int, scratch: Path, ensemble: bool, intervals: bool
    ) -> Iterator[tuple[Any, int]]:
        """What starts a session's outputs on the cluster, and how many may be under way. Files are read here."""
        with progress_for(True) as progress, connected(Storage.of(scratch / ".log"), compute, Stop(), progress) as ray:
            from raytrain_neuro.cluster.nodes import check_nodes  # These import Ray, which waits for its environment.
            from raytrain_neuro.cluster.runner import Runner

            check_nodes()
            runner, spec = Runner(ray, compute, sessions, independent=True), RunSpec.of(self._run)
            members = checkpoint.dumps(self._run.members(ensemble=ensemble))

            def start(data: SessionData, match: Match) -> Iterator[Rows]:
                return runner.streamed(_remote_outputs, spec, Store([data.folder]), members, intervals, match)

            yield start, runner.plan.concurrent - 1

    @contextmanager
    def _known_to_task(self, source: Source) -> Iterator[None]:
        try:
            yield
        except LookupError as error:
            if source.id in self._known:
                raise
            raise unknown_session(self._run, source.id) from error  # The task looked for its own part.

    def _match(self, predictor: Predictor, data: SessionData) -> Match:
        match = Match.of(predictor.task, data.session)
        if match.units is not None and not self._space.values.get("data.same_units"):
            match.check_units(predictor.session_modules(match.session), data.session)
        return match

    def _sources(self) -> list[Source]:
        run, data = self._run, self._data
        given = earlier_data(run, self._space) if data is None else normalised_data(data)
        if given is None:
            where = "was given in memory" if run.record.data is None else "is no longer where it was"
            raise InputError(f"The data of {run.folder} {where}. Give it with --data, or data= in Python.")
        if data is not None and not len(given):
            raise InputError("data is empty. Give at least one recording, or leave it out to use the run's own.")
        local = local_data(given)
        earlier = settings_to_predict(run.record, local if isinstance(local, list) else [])
        self._space = self._space.pinned({key: value for key, value in earlier.items() if key not in self._overrides})
        sources = self._space.task_class.sources(local, self._space.config())
        check_unique_ids(sources)
        refuse_unused(sources, self._overrides, inherited=True)
        if data is None:  # The run may have skipped some files, and its folders may have gained others.
            sources = [source for source in sources if source.id in self._known]
            if lacking := sorted(self._known.keys() - {source.id for source in sources}):
                problem = f"The data of {run.folder} no longer gives {listed(lacking, 3)}. Give the files with --data."
                if not sources:
                    raise InputError(problem)
                warn(problem)
        return sources

    def _prepared(self, source: Source, scratch: Path) -> SessionData:
        trained = self._known.get(source.id)
        folder = prepare(self._space.task_class, self._space.config(), source, scratch, whole=True, trained=trained)
        data = Store([folder], capacity=CACHE_BYTES)[0]
        if not any(data.session.rows.values()):
            raise InputError(f"{source}: has nothing to predict. Leave it out of --data.")
        for note in data.session.notes:
            if not trained or note not in trained.notes:
                warn(f"{source.id}: {note}")
        return data

    def _write_session(
        self,
        predictor: Predictor,
        source: Source,
        data: SessionData,
        match: Match,
        outputs: Iterator[Rows],
        stem: Storage,
        scratch: Path,
    ) -> list[Path | str]:
        """No file appears unless all the outputs were made."""
        mark = mark_of(self._run, data.session, self._baseline)
        with self._known_to_task(source):
            layout = predictor.task.output_layout(match.session)
        both = layout.by_trial and layout.by_bin
        suffixes = ["nwb"] if self._format == "nwb" else ["npz", "parquet", *(["trials.parquet"] if both else [])]
        files = [stem.parent / f"{stem.name}.{suffix}" for suffix in suffixes]
        for file in files:
            check_free(file, mark)
        means = TrialMeans(layout, data.session.spikes.trial_count, data.session.bin_size)
        with self._known_to_task(source):
            bins = Outputs(
                (layout.finish(rows) if layout.by_bin else {} for rows in map(means.without, outputs)), scratch
            )
        trials = means.rows() if layout.by_trial else {}
        with ExitStack() as stack:
            first, *tables = (stack.enter_context(file.writing()) for file in files)
            if self._format == "nwb":
                from raytrain_neuro.inference.nwb_output import write_nwb

                write_nwb(first, bins, trials, layout, source, match.session, mark)
            else:
                write_arrays(first, bins, {**trials, "session": np.array(source.id), **layout.about}, mark)
                groups = [*([bins.groups()] if layout.by_bin else []), iter([trials])]
                for table, rows in zip(tables, groups, strict=False):
                    write_table(table, rows, layout, mark)
        shutil.rmtree(scratch, ignore_errors=True)
        return [file.public for file in files]


def _remote_outputs(
    spec: RunSpec, store: Store, device: torch.device, members: bytes, intervals: bool, match: Match
) -> Iterator[Rows]:
    networks, *averaging = checkpoint.loads(members)
    predictor = Predictor.of([(spec.task(params), weights) for params, weights in networks], *averaging)
    predictor.module.to(device)
    return session_outputs(with_features(predictor) if intervals else predictor, store[0], match)


def _reading_space(run: Run, overrides: Mapping[str, Any], *, own_data: bool) -> Space:
    for key in overrides:
        if not key.startswith("data.") or key.removeprefix("data.") in run.space.config().data.fixed_by_training:
            raise InputError(
                f"{key} was fixed when the model was trained. "
                "predict takes only the keys that say how to read a file, such as data.sample_rate."
            )
    space = run.space.pinned(run.winner().params)
    if not own_data and "data.sessions" in space.values:
        space = space.pinned({"data.sessions": None})
    return with_overrides(space, overrides) if overrides else space


@contextmanager
def _only_open_remedies(space: Space) -> Iterator[None]:
    """The readers advise settings as if for training. A sentence that names one which training fixed is replaced."""
    try:
        yield
    except InputError as error:
        fixed = re.compile(rf"\bdata\.({'|'.join(space.config().data.fixed_by_training)})\b")
        cause, *remedies = re.split(r"(?<=\.) (?=[A-Z])", str(error))
        if not (found := fixed.search(" ".join(remedies))):
            raise
        rest = " ".join([cause, *(one for one in remedies if not fixed.search(one))])
        name = found[1].replace("_", " ")
        raise InputError(
            f"{rest} Training fixed the {name}, so give data that fits it, or train on this data."
        ) from error


def unknown_session(run: Run, name: str) -> InputError:
    return InputError(
        f"The model wasn't trained on session {name!r}. {suggest(name, [one.id for one in run.record.sessions])} "
        f"To fit it to a new session, run: raytrain-neuro train --init-from {shlex.quote(str(run.folder))} --data PATH"
    )


def mark_of(run: Run, session: Session, baseline: str | None = None) -> bytes:
    """Stored in each file, to say which run, recording and model it came from."""
    model = {"baseline": baseline} if baseline else {}
    return json.dumps({"run": run.record.created, "data": session.digest} | model).encode()
