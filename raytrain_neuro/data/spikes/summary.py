"""What a run would train on, worked out without Ray or torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raytrain_neuro.data.config import SKIP_HINT
from raytrain_neuro.data.plan import Extent, tile
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.discovery import find_sources
from raytrain_neuro.data.spikes.sessions import Design, design_session
from raytrain_neuro.errors import InputError


def inspect_sessions(data: Sequence[Path] | Mapping[str, Any], config: SpikeDataConfig) -> dict[str, Any]:
    """JSON values: {"sessions": [...], "warnings": [...]}.

    A session's `units`, `spikes`, `seconds`, `trials` and `regions` describe its file, before any filter.
    Its `kept_units`, `window` (seconds), `windows` (by split; one epoch for train) and `warnings` follow `config`.
    """
    warnings: list[str] = []
    sessions, failures = [], []
    sources = find_sources(data, config, warnings.append)
    for source in sources:
        try:
            sessions.append({"id": source.id} | _describe(design_session(source, config), config))
        except InputError as error:
            if not config.skip_bad_files:
                raise InputError(f"{error}{SKIP_HINT if len(sources) > 1 else ''}") from error
            failures.append(error)
    if not sessions:
        raise failures[0]
    return {"sessions": sessions, "warnings": warnings + [f"Skipped {error}" for error in failures]}


def _describe(design: Design, config: SpikeDataConfig) -> dict[str, Any]:
    recording, rows, window = design.recording, design.layout.rows, design.layout.window
    extents = {split: Extent(rows.bins[rows.splits == number], window) for number, split in enumerate(SPLITS)}
    windows = {split: len(tile(extents[split])[0]) for split in SPLITS[1:]}
    return {
        "units": len(design.unit_ids),
        "spikes": int(recording.activity.unit_spikes.sum()),
        "seconds": round(intervals.duration(recording.observed), 6),
        "trials": 0 if recording.trials is None else len(recording.trials),
        "regions": dict(sorted(Counter(filter(None, design.regions)).items(), key=lambda item: (-item[1], item[0]))),
        "kept_units": len(design.units),
        "window": round(window * config.bin_size, 9),
        "windows": {"train": int(extents["train"].training_windows().sum())} | windows,
        "warnings": design.notes,
    }
