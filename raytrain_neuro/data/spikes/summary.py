"""What a run would train on, worked out without Ray or torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raytrain_neuro.data.duplicates import originals
from raytrain_neuro.data.plan import window_counts
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.spikes import trials
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.discovery import each_session
from raytrain_neuro.data.spikes.sessions import Design, design_session, fingerprint


def inspect_sessions(data: Sequence[Path] | Mapping[str, Any], config: SpikeDataConfig) -> dict[str, Any]:
    """JSON values: {"sessions": [...], "warnings": [...]}.

    A session's `units`, `spikes`, `seconds`, `trials`, `regions`, `signals` and `trial_columns` describe its file.
    Its `subject`, `kept_units`, `window` (seconds), `windows` (by split; one epoch for train) and `warnings`
    follow `config`.
    """
    warnings: list[str] = []
    sessions, prints = [], []
    for design in each_session(data, config, design_session, warnings.append):
        sessions.append({"id": design.recording.id} | _describe(design, config))
        prints.append(fingerprint(design.recording, config))
    kept = originals([session["id"] for session in sessions], prints, warnings.append)
    return {"sessions": [sessions[index] for index in kept], "warnings": warnings}


def _describe(design: Design, config: SpikeDataConfig) -> dict[str, Any]:
    recording, rows, window = design.recording, design.layout.rows, design.layout.window
    lengths = {split: rows.bins[rows.splits == number].tolist() for number, split in enumerate(SPLITS)}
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
        "warnings": design.notes,
    }
