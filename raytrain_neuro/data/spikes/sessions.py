"""Turns one source into rows of counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_neuro.data.duplicates import Fingerprint, originals
from raytrain_neuro.data.keys import keyed_seed
from raytrain_neuro.data.lineage import SEEN, Lineage, Seen, units_digest
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes import earlier, labelled, selection, trials, unobserved
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.discovery import LOGGER, each_session
from raytrain_neuro.data.spikes.layout import Layout
from raytrain_neuro.data.spikes.loading import load
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.data.spikes.targets import TargetValues, read_targets
from raytrain_neuro.data.splits import TRAIN
from raytrain_neuro.messages import InputError, suggest

WINDOW_KEYS = (
    *("window", "min_rate", "val_fraction", "test_fraction", "split_seed", "gap", "train_fraction", "folds", "fold"),
    *("signals", "trial_columns", "targets", "target_kinds"),
)
# Units with fewer spikes match by chance.
MARKED_SPIKES = 20


@dataclass(frozen=True)
class Design:
    """What will be made of a recording. `units` indexes the kept ones.

    `fill_means` is set if any of those is unobserved in a row, and has each one's mean count in the training split.
    """

    recording: Recording
    layout: Layout
    units: np.ndarray
    notes: list[str]
    targets: dict[str, TargetValues]
    fill_means: np.ndarray | None = None


def design_session(
    source: Source, config: SpikeDataConfig, *, scratch: Path | None = None, fill: bool = True, inspecting: bool = False
) -> Design:
    """Read and check a session, and choose its units and rows. Only with `fill` may a row lack some of its units.

    `scratch` is the cache entry that is being made. It gets the content by which later runs will know the recording.
    """
    recording = load(source, config, inspecting=inspecting)
    with reading(source):
        if scratch:
            ids = units_digest(source.id, recording.units.index.tolist())
            own = Seen(session=source.id, content=earlier.content_of(recording), units=ids)
            if source.lineage:
                own = replace(own, digest=source.digest())
                own = replace(own, same_as=earlier.inherit(recording, own, source.lineage))
            (scratch / SEEN).write_bytes(Lineage.of([own]).stored)
        return design_recording(recording, config, scratch, fill=fill)


def design_recording(
    recording: Recording, config: SpikeDataConfig, scratch: Path | None = None, *, fill: bool = True
) -> Design:
    config = config.model_copy(update={"bin_size": recording.bin_size})
    notes, table = recording.notes, recording.units
    if not table.spikes.any():
        raise InputError("has no spikes. Leave it out of --data.")
    as_read = replace(recording, notes=list(notes))
    units, observed = unobserved.choose(recording, np.flatnonzero(table.kept), notes, fill=fill)
    for name in config.signals or []:
        notes += signal(recording, name).notes()
    for name in config.trial_columns or []:
        trials.column(recording.trials, name, "data.trial_columns")
    targets = read_targets(recording, config, notes)
    layout = labelled.labelled_layout(recording, observed, targets, config)
    gaps, fill_means = fill and unobserved.has_gaps(recording, units, layout.rows), None
    if gaps and config.supervised and labelled.gaps_follow_targets(recording, units, layout.rows, targets):
        as_read.notes.append("Which units were observed gives a target away, so only wholly observed data is used.")
        return design_recording(as_read, config, scratch, fill=False)
    if config.min_rate or gaps:
        means = unobserved.mean_counts(recording, layout.rows[layout.rows.splits == TRAIN], scratch)
        units = unobserved.fillable(units, means, notes)
        units = selection.by_rate(units, means / config.bin_size, config.min_rate, notes)
        if gaps and unobserved.has_gaps(recording, units, layout.rows):
            fill_means = means[units]
            notes.append(unobserved.FILL_NOTE)
    if silent := np.sum(table.spikes.iloc[units] == 0):
        notes.append(f"{silent} of {len(units)} units never fire. data.min_rate can leave them out.")
    if unplaced := np.sum(table.region.iloc[units] == ""):
        placed = (table.region != "").any()
        notes.append(f"{unplaced} of {len(units)} units have no region." if placed else "It has no regions.")
    return Design(recording, layout, units, notes, targets, fill_means)


def read_recordings(data: Sequence[Path] | Mapping[str, Any], config: SpikeDataConfig) -> list[Recording]:
    if unused := sorted(config.model_fields_set & set(WINDOW_KEYS)):
        raise InputError(f"{unused[0]} applies to a task's windows, and a Recording has none. Leave it out.")
    found = list(each_session(data, config, load))
    kept = originals([one.id for one in found], [fingerprint(one, config) for one in found], LOGGER.warning)
    return [found[index] for index in kept]


def signal(recording: Recording, name: str) -> Signal:
    if name not in recording.signals:
        recording.variables.refuse_unused(name)
        offer = suggest(name, recording.signals) if recording.signals else "It has none."
        raise InputError(f"has no signal {name!r}. {offer}")
    return recording.signals[name]


def fingerprint(recording: Recording, config: SpikeDataConfig) -> Fingerprint:
    """A copy that has trials or labels outranks one that hasn't, and any outranks a sorter's raw output."""
    if config.keep_duplicates:
        return Fingerprint()
    pairs = zip(recording.activity.unit_spikes.tolist(), recording.activity.unit_marks.tolist(), strict=True)
    extras = [recording.file_trials, (recording.units.region != "").any(), not recording.units.kept.all()]
    rank = 2 * sum(map(bool, extras)) - ("sorter_output" in recording.id)
    return Fingerprint(marks=[keyed_seed(*pair) for pair in pairs if pair[0] >= MARKED_SPIKES], rank=rank)
