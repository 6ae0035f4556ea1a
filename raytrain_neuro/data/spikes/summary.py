"""What a run would train on, worked out without Ray or torch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from raytrain_neuro.data.duplicates import originals
from raytrain_neuro.data.plan import window_counts
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.spikes import trials
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.discovery import each_session
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.sessions import Design, design_session, fingerprint


def inspect_sessions(
    data: Sequence[Path] | Mapping[str, Any], config: SpikeDataConfig, each: Callable[[Recording], object] = id
) -> dict[str, Any]:
    """The JSON values that docs/data.md describes. `each` is shown every recording."""
    warnings: list[str] = []
    sessions, prints = [], []
    for design in each_session(data, config, partial(design_session, inspecting=True), warnings.append):
        sessions.append({"id": design.recording.id} | _describe(design, config))
        prints.append(fingerprint(design.recording, config))
        each(design.recording)
    sessions = [sessions[index] for index in originals([one["id"] for one in sessions], prints, warnings.append)]
    return {"sessions": sessions, "variables": _declaration(sessions), "warnings": warnings}


def _declaration(sessions: list[dict[str, Any]]) -> dict[str, Any]:
    """A variable that isn't read in the same way in every session has an entry for each."""
    found: dict[str, Any] = {}
    for name in dict.fromkeys(name for session in sessions for name in session["variables"]):
        own = {f"{one['id']}:{name}": one["variables"][name] for one in sessions if name in one["variables"]}
        first, *others = own.values()
        alike = all(one == first for one in others) and (first.get("role") != "spikes" or len(own) == len(sessions))
        found |= {name: first} if alike else own
    return found


def _describe(design: Design, config: SpikeDataConfig) -> dict[str, Any]:
    recording, rows, window = design.recording, design.layout.rows, design.layout.window
    lengths = {split: rows.bins[rows.splits == number].tolist() for number, split in enumerate(SPLITS)}
    doubts: list[str] = []
    variables = recording.variables.decisions(doubts)
    return {
        "subject": recording.subject,
        "units": len(recording.units),
        "spikes": int(recording.units.spikes.sum()),
        "seconds": round(recording.file_seconds, 6),
        "trials": recording.file_trials,
        "regions": dict(Counter(sorted(filter(None, recording.units.region))).most_common()),
        "signals": {name: {"shape": list(one.shape), "unit": one.unit} for name, one in recording.signals.items()},
        "trial_columns": trials.trial_columns(recording.trials),
        "kept_units": len(design.units),
        "window": round(window * recording.bin_size, 9),
        "windows": window_counts(lengths, window),
        "variables": variables,
        "unused": recording.variables.unused,
        "warnings": list(dict.fromkeys([*design.notes, *doubts])),
    }
