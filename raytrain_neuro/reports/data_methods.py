"""The methods paragraph's sentences on the data: what was kept, and how it was split. They import no task."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from raytrain_neuro.data.session import SPLITS, Session, Split
from raytrain_neuro.messages import count
from raytrain_neuro.runs.records import RunRecord

USES: dict[Split, str] = {"train": "training", "val": "validation", "test": "testing"}
# By `data.` key, what it chooses if it is set.
CHOICES = {
    "sessions": "the sessions named {}",
    "epochs": "the time in the epochs {}",
    "trial_filter": "the trials with {}",
    "quality": "the units labelled {}",
    "min_rate": "the units that fired at {} Hz or more in the training split",
    "layer": "the matrix {} of each file",
}
FILE_SPLITS = "The file's own splits are"


def joined(items: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _span(values: Iterable[float]) -> str:
    """One number, or the range of several."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:,g}" for value in (ordered[0], ordered[-1])))


def _contents(sessions: Sequence[Session]) -> Iterator[str]:
    units = sum(len(one.unit_ids) for one in sessions)
    in_files = sum(len(one.spikes.file_unit_ids or one.unit_ids) for one in sessions)
    subjects = {one.subject for one in sessions}
    text = f"The data were {count(len(sessions), 'session')}"
    text += f" of {count(len(subjects), 'subject')}" if all(subjects) else ""
    text += f" with {count(units, 'unit')}" if units else ""
    if binned := [one for one in sessions if one.bin_size and one.window]:
        text += f", in bins of {_span(1000 * one.bin_size for one in binned)} ms"
        text += f" and windows of {_span((one.window or 1) * one.bin_size for one in binned)} s"
    yield f"{text}."
    if in_files > units:
        yield f"We left out {in_files - units:,} of the files' {in_files:,} units."
    if masked := sum("observed" in one.columns for one in sessions):
        yield f"In {count(masked, 'session')}, bins in which a unit wasn't observed were neither trained on nor scored."


def _choices(sessions: Sequence[Session], settings: Mapping[str, Any]) -> Iterator[str]:
    chosen = []
    for key, words in CHOICES.items():
        if value := settings.get(f"data.{key}"):
            parts = [f"“{one}”" for one in value] if isinstance(value, list) else [str(value)]
            chosen.append(words.format(joined(parts, "and" if key == "trial_filter" else "or")))
    if span := settings.get("data.time_range"):
        chosen.append(f"the time from {span[0]:g} to {span[1]:g} s")
    if (table := settings.get("data.intervals")) and table != "all":
        chosen.append(f"the intervals of the table {table}")
    if chosen:
        yield f"We used only {joined(chosen)}."
    if event := settings.get("data.align_to"):
        span = settings.get("data.align_window")
        yield f"Trials were aligned to {event}" + (f", from {span[0]:g} to {span[1]:g} s." if span else ".")
    if lengths := [one.spikes.trial_bins * one.bin_size for one in sessions if one.spikes.trial_bins]:
        yield (
            f"Every trial of a session was decoded from the same length of time, {_span(lengths)} s from "
            f"{'the start of its aligned span' if event else 'its start'}, so that no model saw a trial's duration."
        )


def _shares(amounts: Mapping[Split, float], unit: str) -> str:
    total = sum(amounts.values())
    parts = [
        f"{amount:,.{1 if amount % 1 and amount < 100 else 0}f}{'' if place else f' {unit}'} ({amount / total:.0%}) "
        f"for {USES[split]}"
        for place, (split, amount) in enumerate(amounts.items())
        if amount
    ]
    return joined(parts)


def _stretches(sessions: Sequence[Session]) -> str:
    """A stretch is held-out data of one split, with no data of another in between."""
    stretches, gaps = Counter[Split](), []
    for session in sessions:
        spans = sorted((start, end, split) for split, own in session.intervals.items() for start, end in own)
        stretches.update(split for split, _ in itertools.groupby(span[2] for span in spans))
        pairs = (pair for pair in itertools.pairwise(spans) if (pair[0][2] == "train") != (pair[1][2] == "train"))
        gaps += [after[0] - before[1] for before, after in pairs]
    if not gaps:
        return ""
    held = joined([f"{stretches[split]:,} for {USES[split]}" for split in SPLITS[1:] if stretches[split]])
    gap = math.floor(100 * min(gaps) + 1e-6) / 100
    apart = f"at least {gap:g} s from any training data" if gap > 0 else "some of which adjoined training data"
    return f"The scored data lay in separate stretches of time ({held}), {apart}."


def _splits(record: RunRecord, settings: Mapping[str, Any]) -> Iterator[str]:
    sessions = record.sessions
    if all(one.spikes.trials for one in sessions):
        trials = {split: sum(one.rows[split] for one in sessions) for split in SPLITS}
        yield f"Whole trials were assigned to the splits: {_shares(trials, 'trials')}."
    elif all(one.intervals for one in sessions):
        spans = {split: [span for one in sessions for span in one.intervals.get(split, ())] for split in SPLITS}
        seconds = {split: round(sum(end - start for start, end in own), 6) for split, own in spans.items()}
        yield f"We used {_shares(seconds, 's')}."
    else:
        samples = {split: sum(one.sample_count(split) for one in sessions) for split in SPLITS}
        yield f"We used {_shares(samples, record.sample_name)}."
    if all(one.intervals for one in sessions):
        yield _stretches(sessions)
    if own := sum(any(note.startswith(FILE_SPLITS) for note in one.notes) for one in sessions):
        yield f"In {count(own, 'session')}, the splits followed the file's own as far as it had them."
    if (share := settings.get("data.train_fraction", 1)) < 1:
        yield f"That training data was the first {share:.0%} of the training split."


def data_sentences(record: RunRecord, settings: Mapping[str, Any]) -> list[str]:
    return [*_contents(record.sessions), *_choices(record.sessions, settings), *_splits(record, settings)]
