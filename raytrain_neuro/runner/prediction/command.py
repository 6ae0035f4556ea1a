"""Carries out `predict`: one session at a time, from its files to its outputs."""

import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.config import SKIP_KEY
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.source import Source, check_unique_ids
from raytrain_neuro.data.spikes.unused_settings import refuse_unused
from raytrain_neuro.data.store import SessionData, Store
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.migration import settings_to_predict
from raytrain_neuro.results.run import Run
from raytrain_neuro.runner.own_splits import has_spikes, own_splits
from raytrain_neuro.runner.prediction.destination import check_free, file_stems, mark_of
from raytrain_neuro.runner.prediction.files import write_arrays, write_table
from raytrain_neuro.runner.prediction.matching import Match, unknown_session
from raytrain_neuro.runner.prediction.outputs import TrialMeans, session_outputs
from raytrain_neuro.runner.prediction.spool import Spool
from raytrain_neuro.runner.request import FORMATS, local_data, normalised_data
from raytrain_neuro.runner.resolution import earlier_data
from raytrain_neuro.spaces.load import with_overrides
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.storage import PathLike, Storage
from raytrain_neuro.training.preparation import prepare
from raytrain_neuro.training.task import Task
from raytrain_neuro.wording import listed, printable

CACHE_BYTES = 64 << 20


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


def _with_intervals(run: Run) -> list[Session]:
    """The run's sessions. The prepared data tells the splits of those that were stored without them."""
    sessions = run.record.sessions
    if not any(has_spikes(one) and not one.intervals for one in sessions) or not run.prepared():
        return sessions
    found = [{split: part.tolist() for split, part in (seen.splits or {}).items()} for seen in own_splits(run)]
    return [one.model_copy(update={"intervals": splits}) for one, splits in zip(sessions, found, strict=True)]


def predict(
    run: Run, data: Any, out: PathLike | None, overrides: Mapping[str, Any], file_format: str, *, ensemble: bool
) -> list[Path | str]:
    space = _reading_space(run, overrides, own_data=data is None)
    with _only_open_remedies(space):
        return _predict(run, space, data, out, overrides, file_format, ensemble=ensemble)


def _predict(
    run: Run,
    space: Space,
    data: Any,
    out: PathLike | None,
    overrides: Mapping[str, Any],
    file_format: str,
    *,
    ensemble: bool,
) -> list[Path | str]:
    if file_format not in FORMATS:
        raise InputError(f"--format must be {' or '.join(FORMATS)}, not {file_format!r}.")
    if file_format == "nwb" and not all("bin_size" in session.info for session in run.record.sessions):
        raise InputError("--format nwb is for models of spikes, whose outputs have times.")
    given = earlier_data(run, space) if data is None else normalised_data(data)
    if given is None:
        where = "was given in memory" if run.record.data is None else "is no longer where it was"
        raise InputError(f"The data of {run.folder} {where}. Give it with --data, or data= in Python.")
    if data is not None and not len(given):
        raise InputError("data is empty. Give at least one recording, or leave it out to use the run's own.")
    folder = run.files.path / "predictions" if out is None else Storage.of(out)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out: {folder} is a file. Give a folder.")
    local = local_data(given)
    earlier = settings_to_predict(run.record, local if isinstance(local, list) else [])
    space = space.pinned({key: value for key, value in earlier.items() if key not in overrides})
    sources = space.task_class.sources(local, space.config())
    check_unique_ids(sources)
    refuse_unused(sources, overrides, inherited=True)
    known = {session.id: session for session in _with_intervals(run)}
    if data is None:  # The run may have skipped some files, and its folders may have gained others.
        sources = [source for source in sources if source.id in known]
        if lacking := sorted(known.keys() - {source.id for source in sources}):
            problem = f"The data of {run.folder} no longer gives {listed(lacking, 3)}. Give the files with --data."
            if not sources:
                raise InputError(problem)
            logging.getLogger("raytrain_neuro").warning(printable(problem))
    with torch.random.fork_rng(devices=[]):
        task, model = run.delivered(ensemble=ensemble)
    if all("unit_ids" in session.info and task.session_modules(model, session) for session in known.values()):
        for source in sources:
            if source.id not in known:
                raise unknown_session(run, source.id)
    paths: list[Path | str] = []
    same_units = bool(space.values.get("data.same_units"))
    failures = list[InputError]()
    for source, stem in zip(sources, file_stems([source.id for source in sources]), strict=True):
        with tempfile.TemporaryDirectory(prefix="raytrain-neuro-", ignore_cleanup_errors=True) as scratch:
            try:
                prepared = prepare(
                    space.task_class, space.config(), source, Path(scratch), whole=True, trained=known.get(source.id)
                )
                session = Store([prepared], capacity=CACHE_BYTES)[0]
                if not any(session.session.rows.values()):
                    raise InputError(f"{source}: has nothing to predict. Leave it out of --data.")
            except InputError as error:
                failures.append(error)
                if not space.values.get(SKIP_KEY) or len(failures) == len(sources):
                    raise
                logging.getLogger("raytrain_neuro").warning(printable(f"Skipped {error}"))
                continue
            for note in session.session.notes:
                if source.id not in known or note not in known[source.id].notes:
                    logging.getLogger("raytrain_neuro").warning(printable(f"{source.id}: {note}"))
            try:
                paths += _write(
                    run, task, model, source, session, folder / stem, file_format, prepared, same_units=same_units
                )
            except LookupError as error:
                if source.id in known:
                    raise
                raise unknown_session(run, source.id) from error  # The task looked for this session's own part.
    return paths


def _write(
    run: Run,
    task: Task,
    model: nn.Module,
    source: Source,
    data: SessionData,
    stem: Storage,
    file_format: str,
    scratch: Path,
    *,
    same_units: bool,
) -> list[Path | str]:
    """No file appears unless all the outputs were made."""
    match, info, mark = Match.of(run, task, data.session), data.session.info, mark_of(run, data.session)
    if not same_units:
        match.check_units(task, model, data.session)
    layout = task.output_layout(match.session)
    both = layout.by_trial and layout.by_bin
    suffixes = ["nwb"] if file_format == "nwb" else ["npz", "parquet", *(["trials.parquet"] if both else [])]
    files = [stem.parent / f"{stem.name}.{suffix}" for suffix in suffixes]
    for file in files:
        check_free(file, mark)
    means = TrialMeans(layout, info.get("trial_count", 0), info.get("bin_size", 0))
    batches = map(means.without, session_outputs(task, model, data, match))
    bins = Spool((layout.finish(rows) if layout.by_bin else {} for rows in batches), scratch)
    trials = means.rows() if layout.by_trial else {}
    with ExitStack() as stack:
        first, *tables = (stack.enter_context(file.writing()) for file in files)
        if file_format == "nwb":
            from raytrain_neuro.runner.prediction.nwb import write_nwb  # pynwb takes seconds to import.

            write_nwb(first, bins, trials, layout, source, match.session, mark)
        else:
            write_arrays(first, bins, {**trials, "session": np.array(source.id), **layout.about}, mark)
            for table, groups in zip(
                tables, [*([bins.groups()] if layout.by_bin else []), iter([trials])], strict=False
            ):
                write_table(table, groups, layout, mark)
    return [file.public for file in files]
