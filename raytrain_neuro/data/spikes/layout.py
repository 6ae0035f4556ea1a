"""Decides a session's rows: where each starts, how long it is, and which split has it."""

from dataclasses import dataclass, replace

import numpy as np

from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.spikes import intervals, limits
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.segments import Segments
from raytrain_neuro.data.spikes.splits import TRAIN, assign_splits
from raytrain_neuro.errors import InputError

DEFAULT_WINDOW = 1.0
ROW_BINS = 4096
# Intervals this few and this long are a session's phases, not its trials.
PHASES, PHASE_SECONDS = 10, 60.0


@dataclass(frozen=True)
class Layout:
    """`window` is in bins. `trials` is True when every row is a trial, from that trial's start."""

    rows: Segments
    window: int
    trials: bool


def lay_out(
    session_id: str,
    recording: Recording,
    observed: np.ndarray,
    config: SpikeDataConfig,
    notes: list[str],
    *,
    whole: bool = False,
) -> Layout:
    """Rows of observed time. With `whole`, nothing is held out and all are in the test split."""
    spans = observed if recording.trials is None else _separate_trials(recording.trials, notes)
    pieces, origins = intervals.clip(spans, observed)
    if not len(pieces):
        if recording.trials is None or not len(observed):
            raise InputError("has no time in which its units were observed. Leave it out of --data.")
        raise InputError(
            "none of its trials lies in the time that was recorded. Check data.time_unit, or set data.intervals "
            "to another table or to `all`."
        )
    limits.check_size(intervals.duration(pieces) / config.bin_size, len(recording.unit_ids))
    if (used := intervals.duration(pieces)) < (recorded := intervals.duration(observed)) / 2:
        notes.append(f"Only its trials are used: {used:,.0f} of {recorded:,.0f} s. data.intervals=all uses the rest.")
    by_trial = recording.trials is not None and not _are_phases(pieces, origins, config, notes)
    window = _window(intervals.whole_bins(pieces, config.bin_size), by_trial, config, notes)

    own = {} if whole else _own_splits(recording.splits, notes)
    parts = []
    for split, domain in (own or {"test" if whole else "train": observed}).items():
        inside, index = intervals.clip(pieces, domain)
        bins = intervals.whole_bins(inside, config.bin_size)
        parts.append(Segments(inside[:, 0], bins, origins[index], np.full(len(bins), SPLITS.index(split))))
    rows = Segments.join(parts)
    rows = _long_enough(rows, window, config, "trials" if by_trial else "stretches", len(spans), notes)
    if by_trial:
        rows = _one_split_a_trial(rows)
    if not whole:
        rows = _hold_out(rows, window, by_trial, session_id, config, notes)
    rows = rows.cut(max(1, ROW_BINS // window) * window, window, config.bin_size)
    aligned = by_trial and np.allclose(rows.starts, spans[rows.origins, 0], rtol=0, atol=config.bin_size / 100)
    return Layout(rows, window, bool(aligned))


def _separate_trials(trials: np.ndarray, notes: list[str]) -> np.ndarray:
    """Trials in time order, each ending by the next one's start, so that no bin is in two."""
    valid = trials[np.isfinite(trials).all(axis=1) & (trials[:, 1] > trials[:, 0])]
    if len(valid) < len(trials):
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


def _window(bins: np.ndarray, by_trial: bool, config: SpikeDataConfig, notes: list[str]) -> int:
    seconds = config.window or DEFAULT_WINDOW
    window = max(1, int(seconds / config.bin_size + 1e-6))
    if config.window is None:
        # A few aborted trials shouldn't shorten everyone's window.
        fitting = np.quantile(bins, 0.1, method="lower") if by_trial else bins.max()
        return int(min(window, max(fitting, np.median(bins) // 2, 1)))
    if not np.isclose(window * config.bin_size, seconds):
        notes.append(f"data.window is rounded down to {window} whole bins.")
    return window


def _own_splits(splits: dict[Split, np.ndarray], notes: list[str]) -> dict[Split, np.ndarray]:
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
    rows: Segments, window: int, config: SpikeDataConfig, kind: str, total: int, notes: list[str]
) -> Segments:
    kept = rows[rows.bins >= window]
    if not len(kept):
        raise InputError(
            f"is too short for a window of {window * config.bin_size:g} s: the longest of its {kind} has "
            f"{rows.bins.max(initial=0) * config.bin_size:g} s. "
            f"Lower data.window or data.bin_size{', set data.intervals' if kind == 'trials' else ''}, or leave it out."
        )
    if lost := total - len(np.unique(kept.origins)):
        notes.append(f"{lost} of {total} {kind} are left out: they have less than a window of usable time.")
    return kept


def _one_split_a_trial(rows: Segments) -> Segments:
    """Where a file's splits cut through a trial, keep only what is in the split of its longest piece."""
    owners = np.zeros(rows.origins.max() + 1, np.int64)
    by_length = np.argsort(rows.bins, kind="stable")
    owners[rows.origins[by_length]] = rows.splits[by_length]
    return rows[rows.splits == owners[rows.origins]]


def _hold_out(
    rows: Segments, window: int, by_trial: bool, session_id: str, config: SpikeDataConfig, notes: list[str]
) -> Segments:
    """Take the splits that the file lacks from its training part."""
    train, held = rows[rows.splits == TRAIN], rows[rows.splits != TRAIN]
    if not len(train):
        raise InputError(f"its own training split has no stretch of {window * config.bin_size:g} s. Lower data.window.")
    fractions: dict[Split, float] = {"val": config.val_fraction, "test": config.test_fraction}
    scale = rows.bins.sum() / train.bins.sum()
    shares = {
        name: min(fraction * scale, max(fraction, 0.5))
        for name, fraction in fractions.items()
        if fraction and SPLITS.index(name) not in held.splits
    }
    key = ("split", config.split_seed, session_id)
    if by_trial:
        trials, index = np.unique(train.origins, return_inverse=True)
        train = replace(train, splits=assign_splits(len(trials), shares, key)[index])
    else:
        blocks = train.blocks(window, config.bin_size)
        train = replace(blocks, splits=assign_splits(len(blocks), shares, key)).close_gaps(config.bin_size)
    for name in shares:
        if SPLITS.index(name) not in train.splits:
            notes.append(f"It is too short for a {name} split, so it adds nothing to the {name} score.")
        elif len(held):
            notes.append(f"The {name} split is set aside from the file's training part.")
    return Segments.join([train, held])
