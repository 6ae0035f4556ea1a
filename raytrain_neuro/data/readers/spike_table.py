"""CSV, TSV and Parquet tables with a row a spike: time, unit, and optionally session, region and trial."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from raytrain_neuro.data.readers.spike_columns import SpikeColumns, open_columns
from raytrain_neuro.data.readers.table_trials import TableTrials
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import choices, limits
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.observation import timed_recording
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.spelling import folded, usual_spellings
from raytrain_neuro.data.spikes.spool import Spool
from raytrain_neuro.data.spikes.times import scan, ticks_a_second
from raytrain_neuro.errors import InputError

SESSION_ROLES = ["subject", "session"]
UNIT_ROLES = ["unit", "site", "region", "quality"]
SPIKE = np.dtype([("time", np.float64), ("unit", np.int32), ("trial", np.int32)])
MAX_SESSIONS = 10_000
# Sorters that number units afresh on each channel find only a few there.
UNITS_A_CHANNEL = 10
Label = tuple[str, ...]


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    columns = open_columns(path, config.region_column)
    if columns.time_unit:
        ticks_a_second(columns.time_unit, config)
    rows: Counter[Label] = Counter()
    if set(SESSION_ROLES) & set(columns.roles):
        for _, index, keys in columns.batches(SESSION_ROLES):
            for key, count in zip(keys, np.bincount(index).tolist(), strict=True):
                rows[key] += count
            if len(rows) > MAX_SESSIONS:
                raise InputError(f"has more sessions than the limit of {MAX_SESSIONS:,}. Check its session column.")
    sessions = set(_respelt(rows))
    for role, values in zip(SESSION_ROLES, zip(*sessions, strict=True), strict=False):
        if any(values) and not all(values):
            raise InputError(f"some rows have no {role}. Fill in {columns.names[columns.roles[role]]!r} on every row.")
    stem = Path(path.name.removesuffix(".gz")).stem
    several_subjects = len({subject for subject, _ in sessions}) > 1
    sources = []
    for subject, session in sorted(sessions or {("", "")}, key=_natural):
        name = f"{subject}_{session or stem}" if several_subjects else session or stem
        sources.append(Source(name, (path,), {"format": "spike_table", "session": [folded(subject), folded(session)]}))
    return sources


def read(source: Source, config: SpikeDataConfig) -> Recording:
    notes: list[str] = []
    columns = open_columns(source.files[0], config.region_column)
    spool, found, trials = _parse(columns, tuple(source.options["session"]))
    units, index = _units(found, columns, notes)
    ticks = ticks_a_second(columns.time_unit or config.time_unit, config)
    shifts, spans = trials.on_one_clock(ticks, config.bin_size, notes)

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part in spool:
            yield part["time"] + shifts[part["trial"]], index[part["unit"]]

    spikes = scan(chunks, len(units), config, notes, ticks=ticks if columns.time_unit else None)
    if not shifts.any() and not choices.interval_table([] if spans is None else ["trials"], config.intervals, notes):
        spans = None
    ids, regions, quality = map(list, zip(*units, strict=True))
    recording = timed_recording(spikes, ids, config, notes, trials=spans, observed=spans)
    recording.regions, recording.quality = regions, quality
    return recording


def _parse(columns: SpikeColumns, session: Label) -> tuple[Spool, list[Label], TableTrials]:
    """One pass over the text, which is slow to parse, leaves the session's spikes in a form that is quick to reread."""
    spool, trials, fold = Spool(SPIKE), TableTrials(), functools.cache(folded)
    found: dict[Label, int] = {}
    rows: Counter[Label] = Counter()
    for times, index, keys in columns.batches([*SESSION_ROLES, "trial", *UNIT_ROLES]):
        units, trial_numbers = np.full(len(keys), -1), np.zeros(len(keys), np.int64)
        for number, (key, count) in enumerate(zip(keys, np.bincount(index).tolist(), strict=True)):
            if (fold(key[0]), fold(key[1])) == session:
                units[number], trial_numbers[number] = found.setdefault(key[3:], len(found)), trials.number(key[2])
                rows[key[3:]] += count
                if not key[3]:
                    time = times[index == number][0]
                    row = f"the spike at {time:g} has no unit" if time == time else "a row has no unit and no time"
                    raise InputError(f"{row}. Fill it in, or delete the row.")
        if len(found) > limits.MAX_UNITS:
            limits.check_units(len(found))
        mine = np.flatnonzero(units[index] >= 0)
        part = np.empty(len(mine), SPIKE)
        part["time"], part["unit"], part["trial"] = times[mine], units[index[mine]], trial_numbers[index[mine]]
        trials.add(part["trial"], part["time"])
        spool.append(part)
    if not found:
        raise InputError("has a header but no spikes. Copy or save it again.")
    return spool, _respelt(rows), trials


def _respelt(rows: Counter[Label]) -> list[Label]:
    """Each label in its column's usual spelling, so that one "ca1" among the "CA1"s isn't a region of its own."""
    columns = []
    for cells in zip(*rows, strict=True):
        uses: Counter[str] = Counter()
        for cell, count in zip(cells, rows.values(), strict=True):
            uses[cell] += count
        usual = usual_spellings(uses)
        columns.append([usual[folded(cell)] for cell in cells])
    return list(zip(*columns, strict=True))


def _natural(label: Label) -> list[list[str]]:
    """A sort key that puts unit 2 before unit 10."""
    return [[part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)] for text in label]


def _units(found: list[Label], columns: SpikeColumns, notes: list[str]) -> tuple[list[Label], np.ndarray]:
    """Each unit's (id, region, quality), in an order that the rows' order doesn't change, and the unit of `found`."""
    sites = defaultdict(set)
    for unit, site, _, _ in found:
        sites[unit].add(site)
    by_site = any(len(places - {""}) > 1 for places in sites.values())
    if by_site:
        name = columns.names[columns.roles["site"]]
        by_site = len(sites) <= UNITS_A_CHANNEL or not name.lower().startswith(("ch", "electrode"))
        notes.append(
            f"Some units have several values of {name!r}, and {'are split by it' if by_site else 'stay whole'}."
        )
    ids = [f"{site}/{unit}" if by_site else unit for unit, site, _, _ in found]
    regions = defaultdict(set)
    for unit, (_, _, region, _) in zip(ids, found, strict=True):
        regions[unit].update([region] if region else [])
    # An id in two regions is two units, while a region written on only some of a unit's rows holds for all of them.
    keys = [
        (unit, key[2] if len(regions[unit]) > 1 else "".join(regions[unit]))
        for unit, key in zip(ids, found, strict=True)
    ]
    quality = {unit: key[3] for unit, key in zip(keys, found, strict=True) if key[3]}
    order = {unit: number for number, unit in enumerate(sorted(set(keys), key=lambda key: (_natural(key), key)))}
    return [(*unit, quality.get(unit, "")) for unit in order], np.array([order[unit] for unit in keys])
