"""Carries out `predict`: one session at a time, from its files to its outputs."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from raytrain_neuro.data.source import check_unique_ids
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.run import Run
from raytrain_neuro.runner.prediction.destination import Destination, file_stems
from raytrain_neuro.runner.prediction.files import write_files
from raytrain_neuro.runner.prediction.matching import Match, unknown_session
from raytrain_neuro.runner.prediction.outputs import session_outputs
from raytrain_neuro.runner.request import local_data, normalised_data
from raytrain_neuro.runner.resolution import earlier_data
from raytrain_neuro.spaces.load import with_overrides
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.storage import PathLike, Storage
from raytrain_neuro.training.preparation import prepare
from raytrain_neuro.wording import printable

# These decide what the model sees, or the splits, instead of how a file is read.
FIXED_BY_THE_RUN = (
    *("bin_size", "window", "min_rate", "val_fraction", "test_fraction", "split_seed"),
    *("image_height", "behaviour", "window_frames", "skip_frames", "response_start", "response_end"),
)
CACHE_BYTES = 64 << 20


def _reading_space(run: Run, overrides: Mapping[str, Any], *, own_data: bool) -> Space:
    for key in overrides:
        if not key.startswith("data.") or key.removeprefix("data.") in FIXED_BY_THE_RUN:
            raise InputError(
                f"{key} was fixed when the model was trained. "
                "predict takes only the keys that say how to read a file, such as data.sample_rate."
            )
    space = run.space.pinned(run.winner().params)
    if not own_data and "data.sessions" in space.values:
        space = space.pinned({"data.sessions": None})
    return with_overrides(space, overrides) if overrides else space


def predict(run: Run, data: Any, out: PathLike | None, overrides: Mapping[str, Any]) -> list[Path | str]:
    space = _reading_space(run, overrides, own_data=data is None)
    given = earlier_data(run, space) if data is None else normalised_data(data)
    if given is None:
        where = "was given in memory" if run.record.data is None else "is no longer where it was"
        raise InputError(f"The data of {run.folder} {where}. Give it with --data, or data= in Python.")
    if data is not None and not len(given):
        raise InputError("data is empty. Give at least one recording, or leave it out to use the run's own.")
    folder = run.files.path / "predictions" if out is None else Storage.of(out)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out: {folder} is a file. Give a folder.")
    sources = space.task_class.sources(local_data(given), space.config())
    check_unique_ids(sources)
    known = {session.id: session for session in run.record.sessions}
    if data is None:  # The run may have skipped some files, and its folders may have gained others.
        sources = [source for source in sources if source.id in known]
    with torch.random.fork_rng(devices=[]):
        task, model = run.trained(run.winner())
    if all("unit_ids" in session.info and task.session_modules(model, session) for session in known.values()):
        for source in sources:
            if source.id not in known:
                raise unknown_session(run, source.id)
    # With a window of one bin the spike readers leave out no short trial. The windows are cut afterwards.
    binned = "data.window" in space.values and "data.bin_size" in space.values
    config = space.config({"data.window": space.values["data.bin_size"]} if binned else None)
    paths: list[Path | str] = []
    for source, stem in zip(sources, file_stems([source.id for source in sources]), strict=True):
        with tempfile.TemporaryDirectory(prefix="raytrain-neuro-", ignore_cleanup_errors=True) as scratch:
            prepared = prepare(space.task_class, config, source, Path(scratch), whole=True)
            session = Store([prepared], capacity=CACHE_BYTES)[0]
            if not any(session.session.rows.values()):
                raise InputError(f"{source}: has nothing to predict. Leave it out of --data.")
            for note in session.session.notes:
                if source.id not in known or note not in known[source.id].notes:
                    logging.getLogger("raytrain_neuro").warning(printable(f"{source.id}: {note}"))
            match = Match.of(run, session.session)
            destination = Destination.claim(folder, stem, run, session.session)
            try:
                write_files(session_outputs(task, model, session, match), task, match.session, destination, prepared)
            except LookupError as error:
                if source.id in known:
                    raise
                raise unknown_session(run, source.id) from error  # The task looked for this session's own part.
            paths += [destination.arrays.public, destination.table.public]
    return paths
