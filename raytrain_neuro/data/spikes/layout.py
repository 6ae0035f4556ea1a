"""Decides what is made of a recording: its units, where each row starts, how long it is, and which split has it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.spikes import intervals, selection, unobserved
from raytrain_neuro.data.spikes.config import DEFAULT_WINDOW, SpikeDataConfig
from raytrain_neuro.data.spikes.contents import check_size
from raytrain_neuro.data.spikes.holding_out import hold_out
from raytrain_neuro.data.spikes.intervals import NOTABLE_LOSS, Segments
from raytrain_neuro.data.spikes.names import TRIAL_TABLES
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.targets import Targets, labelled_time, read_targets
from raytrain_neuro.data.splits import TRAIN
from raytrain_neuro.messages import InputError

ROW_BINS = 4096
SHORTER = "A shorter data.window loses less"
# Intervals this few and this long are a session's phases, not its trials.
PHASES, PHASE_SECONDS = 10, 60.0
# Wide bins get a longer default window.
FEWEST_BINS = 20
# A decoder's default window in continuous data: seconds, and at least this many bins.
DECODING_WINDOW, DECODING_BINS = 4.0, 40
# A trial is taken to be aborted if it has less than this share of what nine in ten have.
ABORTED = 0.8


@dataclass
class Layout:
    """What is made of a recording.

    Attributes:
        units: The places of those that are kept.
        window: In bins.
        trials: True when every row is a trial, from that trial's start.
        within_trials: True when no row reaches outside a trial.
        trial_bins: Set where a trial's value is decoded, always from so many of its first bins.
        with_context: For a decoder of continuous data: the rows, with the held-out ones reaching into their gaps.
        fill_means: Set if a kept unit is unobserved in some row. It has each one's mean count in the training split.
    """

    recording: Recording
    units: np.ndarray
    rows: Segments
    window: int
    trials: bool
    within_trials: bool
    targets: Targets = field(default_factory=dict)
    trial_bins: int | None = None
    with_context: Segments | None = None
    fill_means: np.ndarray | None = None


def lay_out(recording: Recording, config: SpikeDataConfig, scratch: Path | None = None, *, fill: bool = True) -> Layout:
    """Only with `fill` may a row lack some of its units. `scratch` is a folder for temporary files."""
    config = config.model_copy(update={"bin_size": recording.bin_size})
    notes, table, as_read = recording.notes, recording.units, replace(recording, notes=list(recording.notes))
    if not table.spikes.any():
        raise InputError("has no spikes. Leave it out of --data.")
    units, observed = unobserved.choose(recording, np.flatnonzero(table.kept), fill=fill)
    for name in config.signals or []:
        notes += recording.variables.signal(name).notes()
    for name in config.trial_columns or []:
        selection.column(recording.trials, name, "data.trial_columns")
    targets = read_targets(recording, config)
    if config.supervised:
        observed = labelled_time(recording, observed, targets, config)
    layout = _split_rows(recording, units, observed, targets, config)

    rows = layout.rows
    gaps = fill and unobserved.has_gaps(recording, units, rows)
    if gaps and config.supervised and unobserved.gaps_follow_targets(recording, units, rows, targets):
        as_read.notes.append("Which units were observed gives a target away, so only wholly observed data is used.")
        return lay_out(as_read, config, scratch, fill=False)
    if config.min_rate or gaps:
        means = unobserved.mean_counts(recording, rows[rows.splits == TRAIN], scratch)
        units = unobserved.fillable(units, means, notes)
        layout.units = units = selection.by_rate(units, means / config.bin_size, config.min_rate, notes)
        if gaps and unobserved.has_gaps(recording, units, rows):
            layout.fill_means = means[units]
            notes.append(unobserved.FILL_NOTE)
    if silent := np.sum(table.spikes.iloc[units] == 0):
        notes.append(f"{silent} of {len(units)} units never fire. data.min_rate can leave them out.")
    if unplaced := np.sum(table.region.iloc[units] == ""):
        placed = (table.region != "").any()
        notes.append(f"{unplaced} of {len(units)} units have no region." if placed else "It has no regions.")
    return layout


def _split_rows(
    recording: Recording, units: np.ndarray, observed: np.ndarray, targets: Targets, config: SpikeDataConfig
) -> Layout:
    notes, size, decoded = recording.notes, config.bin_size, targets if config.supervised else {}
    per_trial = [name for name, one in targets.items() if one.target.per_trial]
    # Where a trial's value is decoded, each row is the same part of its trial, so that none shows a duration.
    one_length = bool(decoded and per_trial)

    trials = None if _splits_replace_trials(recording, config) else recording.windows
    spans, pieces, origins = observed_pieces(recording, trials, observed, config, notes)
    used, recorded = intervals.duration(pieces), intervals.duration(observed)
    if used < recorded * (1 - NOTABLE_LOSS) and not (config.trial_filter or config.align_to or recording.own_clocks):
        notes.append(f"Only its trials are used: {used:,.0f} of {recorded:,.0f} s. data.intervals=all uses the rest.")
    kind, chosen = "stretches" if trials is None else "trials", config.epochs or config.time_range or config.supervised
    if (outside := len(spans) - len(np.unique(origins))) and not chosen:
        notes.append(f"{outside} of {len(spans)} {kind} are left out: no spikes were being recorded then.")
    by_trial = trials is not None and bool(
        config.align_to or one_length or not _are_phases(pieces, origins, config, notes)
    )
    window = _window(intervals.whole_bins(pieces, size), by_trial, one_length, config, notes)

    parts, claimed = [], 0.0
    for split, domain in (_own_splits(recording.file_splits, notes) or {"train": observed}).items():
        inside, index = intervals.clip(pieces, domain)
        bins, claimed = intervals.whole_bins(inside, size), claimed + intervals.duration(inside)
        parts.append(Segments(inside[:, 0], bins, origins[index], np.full(len(bins), SPLITS.index(split))))
    remedy = "data.use_file_splits=false" + (" with data.intervals=all" if trials is not recording.windows else "")
    _note_loss(used - claimed, used, f"lie in none of the file's splits. {remedy} uses them", notes)
    usable, shortest, trial_bins = Segments.join(parts), 1 if decoded else window, None
    if one_length and by_trial:
        shortest = trial_bins = int(
            intervals.whole_bins(np.array([config.align_window or [0, window * size]]), size)[0]
        )
        usable = _first_bins(usable, spans, trial_bins, size, notes)
    usable = _long_enough(usable, shortest, config, kind, notes, other_tables=not recording.own_clocks)
    usable = _one_split_a_trial(usable) if by_trial else usable

    rows = hold_out(usable, window, by_trial, recording, decoded, config)
    held, total = rows.bins[rows.splits != TRAIN], usable.bins.sum()
    remedy = SHORTER if config.gap is None else "A smaller data.gap loses less"
    remedy = "Each lasts as long as the targets stay correlated, and at least data.gap" if decoded else remedy
    _note_loss((total - rows.bins.sum()) * size, total * size, f"are gaps that keep the splits apart. {remedy}", notes)
    unscored = f"that are held out go unscored, being past a trial's last window. {SHORTER}"
    _note_loss(np.sum(held % shortest) * size, held.sum() * size, unscored, notes)
    if per_trial and trials is None:
        raise InputError(f"{per_trial[0]} belongs to trials, but the windows don't. Train with data.intervals=trials.")

    def finished(whole: Segments) -> Segments:
        earliest = _earliest(whole, shortest, by_trial, config.train_fraction)
        return earliest.cut(max(1, ROW_BINS // window) * window, window, size)

    context = finished(_with_context(rows, usable, window // 2, size)) if decoded and not by_trial else None
    rows = finished(rows)
    aligned = by_trial and np.allclose(rows.starts, spans[rows.origins, 0], rtol=0, atol=size / 100)
    return Layout(recording, units, rows, window, bool(aligned), trials is not None, targets, trial_bins, context)


def observed_pieces(
    recording: Recording, trials: np.ndarray | None, observed: np.ndarray, config: SpikeDataConfig, notes: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The trials or else the observed stretches, their parts that were observed, and which one each part is of."""
    spans = observed if trials is None else _separate_trials(trials, notes, aligned=bool(config.align_to))
    pieces, origins = intervals.clip(spans, observed)
    if not len(pieces):
        if trials is None or not len(observed):
            raise InputError("has no time in which its units were observed. Leave it out of --data.")
        raise InputError(
            "none of its trials lies in the time that was recorded or chosen. Check that they are on the spikes' "
            "clock, or set data.intervals to another table or to `all`."
        )
    check_size(intervals.duration(pieces) / config.bin_size, len(recording.units))
    return spans, pieces, origins


def shortest_trial(bins: np.ndarray) -> int:
    """Apart from a few aborted ones, which shouldn't shorten everyone's window."""
    return max(1, int(bins[bins >= ABORTED * np.quantile(bins, 0.1)].min()))


def _first_bins(rows: Segments, trials: np.ndarray, bins: int, bin_size: float, notes: list[str]) -> Segments:
    """At most so many of each trial, and none of one whose start wasn't observed."""
    kept = np.where(rows.starts - trials[rows.origins, 0] > bin_size / 100, 0, np.minimum(rows.bins, bins))
    if (unused := 1 - np.minimum(rows.bins, bins).sum() / max(1, rows.bins.sum())) > NOTABLE_LOSS:
        notes.append(
            f"Each trial is decoded from its first {bins * bin_size:g} s, so that its length can't give its label "
            f"away. That leaves out {unused:.0%} of the trials' time. data.align_to can pick another part."
        )
    return replace(rows, bins=kept)


def _note_loss(lost: float, total: float, cause: str, notes: list[str]) -> None:
    if lost > NOTABLE_LOSS * total:
        notes.append(f"{lost:,.4g} of the {total:,.4g} s ({lost / total:.0%}) {cause}.")


def _splits_replace_trials(recording: Recording, config: SpikeDataConfig) -> bool:
    """A training split that runs on between the trials says that this time is meant to be trained on."""
    drawn_up_for_training = TRIAL_TABLES[0] in recording.variables.tables
    if recording.windows is None or drawn_up_for_training or config.needs_trials or config.supervised:
        return False
    train = intervals.intersect(recording.observed, intervals.merge(recording.file_splits.get("train", intervals.NONE)))
    return intervals.duration(intervals.subtract(train, recording.windows)) > NOTABLE_LOSS * intervals.duration(train)


def _separate_trials(trials: np.ndarray, notes: list[str], *, aligned: bool) -> np.ndarray:
    """Trials in time order, each ending by the next one's start, so that no bin is in two."""
    valid = trials[np.isfinite(trials).all(axis=1) & (trials[:, 1] > trials[:, 0])]
    if len(valid) < len(trials) and not aligned:
        notes.append(f"{len(trials) - len(valid)} of {len(trials)} trials are left out: they have no start or end.")
    starts, ends = valid[np.lexsort(valid.T[::-1])].T
    clipped = np.minimum(ends, np.r_[starts[1:], np.inf][: len(ends)])
    if overlapping := np.sum(ends - clipped > 1e-6):
        notes.append(f"{overlapping} of {len(trials)} trials overlap the next one, and are ended where it starts.")
    return np.column_stack([starts, clipped])


def _are_phases(pieces: np.ndarray, origins: np.ndarray, config: SpikeDataConfig, notes: list[str]) -> bool:
    count = len(np.unique(origins))
    seconds = intervals.duration(pieces) / count
    too_few = count < len(SPLITS) and seconds >= 5 * (config.window or DEFAULT_WINDOW)
    if too_few or (count < PHASES and seconds > PHASE_SECONDS):
        notes.append(f"Its intervals are few ({count}) and long, so they are split into blocks, not kept as trials.")
        return True
    return False


def _window(bins: np.ndarray, by_trial: bool, one_length: bool, config: SpikeDataConfig, notes: list[str]) -> int:
    seconds = config.window or DEFAULT_WINDOW
    window = max(1, int(seconds / config.bin_size + 1e-6))
    if config.window is None and config.align_window:
        return int(intervals.whole_bins(np.array([config.align_window]), config.bin_size)[0])
    if config.window is None and one_length and by_trial:
        return shortest_trial(bins)
    if config.window is None and config.supervised:
        # One overlong trial shouldn't have all the others padded.
        longest = bins[bins <= 2 * np.quantile(bins, 0.9)].max() if by_trial else bins.max()
        usual = max(round(DECODING_WINDOW / config.bin_size), DECODING_BINS)
        return max(1, int(min(longest, usual)))
    if config.window is None:
        window = max(window, FEWEST_BINS) if config.keep_wider_bins else window
        # A few aborted trials shouldn't shorten everyone's window.
        fitting = np.quantile(bins, 0.1, method="lower") if by_trial else bins.max()
        return int(min(window, max(fitting, np.median(bins) // 2, 1)))
    if not np.isclose(window * config.bin_size, seconds):
        notes.append(f"data.window is rounded down to {window} whole bins.")
    return window


def _own_splits(splits: Mapping[str, np.ndarray], notes: list[str]) -> dict[Split, np.ndarray]:
    """The file's splits, made disjoint. Time that two of them claim is held out."""
    merged = {name: domain for name in SPLITS[::-1] if len(domain := intervals.merge(splits.get(name, intervals.NONE)))}
    own: dict[Split, np.ndarray] = {}
    for name, domain in merged.items():
        own[name] = intervals.subtract(domain, np.concatenate([intervals.NONE, *own.values()]))
        if (shared := intervals.duration(domain) - intervals.duration(own[name])) > 1e-6:
            notes.append(f"{shared:.4g} s of the file's {name} split are also in another, and are taken out of it.")
    if own and not len(own.get("train", ())):
        notes.append("The file's own splits have no training part, so it is split anew.")
        return {}
    if own:
        notes.append(f"The file's own splits are used: {', '.join(reversed(own))}.")
    return own


def _long_enough(
    rows: Segments, window: int, config: SpikeDataConfig, kind: str, notes: list[str], *, other_tables: bool
) -> Segments:
    kept, key = rows[rows.bins >= window], "data.align_window" if config.align_window else "data.window"
    if not len(kept):
        raise InputError(
            f"is too short for a window of {window * config.bin_size:g} s: the longest of its {kind} has "
            f"{rows.bins.max(initial=0) * config.bin_size:g} s. Lower {key} or data.bin_size"
            f"{', set data.intervals' if kind == 'trials' and other_tables else ''}, or leave it out."
        )
    total, share = len(np.unique(rows.origins)), 1 - kept.bins.sum() / rows.bins.sum()
    remedy = f" That is {share:.0%} of the time, and a shorter {key} keeps more." if share > NOTABLE_LOSS else ""
    if lost := total - len(np.unique(kept.origins)):
        notes.append(f"{lost} of {total} {kind} are left out: they have less than a window of usable time.{remedy}")
    elif remedy:
        notes.append(f"Pauses or the file's splits leave pieces of less than a window, which are left out.{remedy}")
    return kept


def _one_split_a_trial(rows: Segments) -> Segments:
    """Where a file's splits cut through a trial, keep only what is in the split of its longest piece."""
    owners = np.zeros(rows.origins.max() + 1, np.int64)
    by_length = np.argsort(rows.bins, kind="stable")
    owners[rows.origins[by_length]] = rows.splits[by_length]
    return rows[rows.splits == owners[rows.origins]]


def _with_context(rows: Segments, usable: Segments, most: int, bin_size: float) -> Segments:
    """Held-out rows take up to `most` bins of the gap on each side, since `predict` has spikes there too."""
    (starts, ends), held = rows.spans(bin_size).T, rows.splits != TRAIN
    lowest, highest = usable.spans(bin_size)[np.searchsorted(usable.starts, starts + bin_size / 2) - 1].T
    # Two held-out rows share the gap between them.
    gaps = (starts[1:] - ends[:-1]) / (1 + (held[1:] & held[:-1]))
    before, after = (
        held * np.floor(room / bin_size + 1e-3).clip(0, most).astype(np.int64)
        for room in (np.minimum(starts - lowest, np.r_[np.inf, gaps]), np.minimum(highest - ends, np.r_[gaps, np.inf]))
    )
    return replace(rows, starts=starts - before * bin_size, bins=rows.bins + before + after)


def _earliest(rows: Segments, shortest: int, by_trial: bool, share: float) -> Segments:
    """Keep only the first `share` of the training data, as a day's calibration would."""
    train = np.where(rows.splits == TRAIN, rows.bins, 0)
    room = max(round(share * train.sum()), shortest) - (np.cumsum(train) - train)
    bins = rows.bins if by_trial else np.where(train > 0, np.minimum(rows.bins, room), rows.bins)
    return replace(rows, bins=bins)[(train == 0) | (room >= shortest)]
