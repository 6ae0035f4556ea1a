"""Carries out `predict`: one session at a time, from its files to its outputs. This needs no Ray."""

import json
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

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
from raytrain_neuro.training.preparation import prepare

CACHE_BYTES = 64 << 20


class PredictCommand:
    """Its arguments are those of `raytrain_neuro.predict`."""

    def __init__(self, run: Run, data: Any, overrides: Mapping[str, Any], file_format: str) -> None:
        self._run, self._data, self._overrides, self._format = run, data, overrides, file_format
        self._space = _reading_space(run, overrides, own_data=data is None)
        if file_format not in FORMATS:
            raise InputError(f"--format must be {' or '.join(FORMATS)}, not {file_format!r}.")
        if file_format == "nwb" and not all(session.bin_size for session in run.record.sessions):
            raise InputError("--format nwb is for models of spikes, whose outputs have times.")
        self._known = {session.id: session for session in sessions_with_intervals(run)}

    def write(self, out: PathLike | None, *, ensemble: bool) -> list[Path | str]:
        run, known = self._run, self._known
        folder = run.files.path / "predictions" if out is None else Storage.of(out)
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--out: {folder} is a file. Give a folder.")
        paths: list[Path | str] = []
        with _only_open_remedies(self._space):
            sources, predictor, skipped = self._sources(), run.predictor(ensemble=ensemble), 0
            strangers = [source.id for source in sources if source.id not in known]
            if strangers and all(one.unit_ids and predictor.session_modules(one) for one in known.values()):
                raise unknown_session(run, strangers[0])
            for source, stem in zip(sources, file_stems([source.id for source in sources]), strict=True):
                with tempfile.TemporaryDirectory(prefix="raytrain-neuro-", ignore_cleanup_errors=True) as scratch:
                    try:
                        data = self._prepared(source, Path(scratch))
                    except InputError as error:
                        if not self._space.values.get(SKIP_KEY) or (skipped := skipped + 1) == len(sources):
                            raise
                        warn(f"Skipped {error}")
                        continue
                    try:
                        paths += self._write_session(predictor, source, data, folder / stem, Path(scratch))
                    except LookupError as error:
                        if source.id in known:
                            raise
                        raise unknown_session(run, source.id) from error  # The task looked for its own part.
        return paths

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
        self, predictor: Predictor, source: Source, data: SessionData, stem: Storage, scratch: Path
    ) -> list[Path | str]:
        """No file appears unless all the outputs were made."""
        match, mark = Match.of(predictor.task, data.session), mark_of(self._run, data.session)
        if match.units is not None and not self._space.values.get("data.same_units"):
            match.check_units(predictor.session_modules(match.session), data.session)
        layout = predictor.task.output_layout(match.session)
        both = layout.by_trial and layout.by_bin
        suffixes = ["nwb"] if self._format == "nwb" else ["npz", "parquet", *(["trials.parquet"] if both else [])]
        files = [stem.parent / f"{stem.name}.{suffix}" for suffix in suffixes]
        for file in files:
            check_free(file, mark)
        means = TrialMeans(layout, data.session.spikes.trial_count, data.session.bin_size)
        batches = map(means.without, session_outputs(predictor, data, match))
        bins = Outputs((layout.finish(rows) if layout.by_bin else {} for rows in batches), scratch)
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
        return [file.public for file in files]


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


def mark_of(run: Run, session: Session) -> bytes:
    """Stored in each file, to say which run and recording it came from."""
    return json.dumps({"run": run.record.created, "data": session.digest}).encode()
