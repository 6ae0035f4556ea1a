"""`read` and `inspect`: sessions as a run would have them, without Ray or torch."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from raytrain_neuro.data.config import SKIP_HINT
from raytrain_neuro.data.duplicates import originals
from raytrain_neuro.data.plan import window_counts
from raytrain_neuro.data.source import reading
from raytrain_neuro.data.spikes import selection
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.discovery import LOGGER, Warn, find_sources
from raytrain_neuro.data.spikes.layout import Layout, lay_out
from raytrain_neuro.data.spikes.recording import Recording, fingerprint, load_recording
from raytrain_neuro.data.spikes.unused_settings import refuse_unused
from raytrain_neuro.messages import InputError

WINDOW_KEYS = (
    *("window", "min_rate", "val_fraction", "test_fraction", "split_seed", "gap", "train_fraction", "folds", "fold"),
    *("targets", "target_kinds"),
)
Data = Sequence[Path] | Mapping[str, Any]
T = TypeVar("T")


def read_recordings(data: Data, config: SpikeDataConfig, given: Collection[str]) -> list[Recording]:
    """`given` has the keys that the user set, and `config` a space's too."""
    if unused := sorted({"signals", "trial_columns"} & set(given)):
        raise InputError(f"{unused[0]} adds to a task's batches, and a Recording has them all. Leave it out.")

    def checked(recording: Recording) -> Recording:
        """A recording that is only looked at may be too short for any window."""
        if set(given) & set(WINDOW_KEYS):
            _ = recording.layout
        return recording

    return _each_session(data, config, given, checked, LOGGER.warning)


def inspect_sessions(data: Data, config: SpikeDataConfig, each: Callable[[Recording], object] = id) -> dict[str, Any]:
    """The JSON values that docs/data.md describes. `each` is shown every recording."""

    def describe(recording: Recording) -> dict[str, Any]:
        description = _describe(layout := lay_out(recording, config))
        each(layout.recording)
        return description

    warnings: list[str] = []
    sessions = _each_session(data, config, config.model_fields_set, describe, warnings.append, inspecting=True)
    return {"sessions": sessions, "variables": _declaration(sessions), "warnings": warnings}


def _each_session(
    data: Data,
    config: SpikeDataConfig,
    given: Collection[str],
    make: Callable[[Recording], T],
    warn: Warn,
    *,
    inspecting: bool = False,
) -> list[T]:
    """What `make` makes of each. Copies are left out, and so are bad files if the settings say so."""
    sources, failures = find_sources(data, config, warn), []
    refuse_unused(sources, given)
    made, prints = {}, []
    for source in sources:
        try:
            with reading(source):
                made[source.id] = make(recording := load_recording(source, config, inspecting=inspecting))
            prints.append(fingerprint(recording, config))
        except InputError as error:
            if not config.skip_bad_files:
                raise InputError(f"{error}{SKIP_HINT if len(sources) > 1 else ''}") from error
            failures.append(error)
    if not made:
        raise failures[0]
    for failure in failures:
        warn(f"Skipped {failure}")
    ids = list(made)
    return [made[ids[index]] for index in originals(ids, prints, warn)]


def _declaration(sessions: list[dict[str, Any]]) -> dict[str, Any]:
    """A variable that isn't read in the same way in every session has an entry for each."""
    found: dict[str, Any] = {}
    for name in dict.fromkeys(name for session in sessions for name in session["variables"]):
        own = {f"{one['id']}:{name}": one["variables"][name] for one in sessions if name in one["variables"]}
        first, *others = own.values()
        alike = all(one == first for one in others) and (first.get("role") != "spikes" or len(own) == len(sessions))
        found |= {name: first} if alike else own
    return found


def _describe(layout: Layout) -> dict[str, Any]:
    recording, window, doubts = layout.recording, layout.window, list[str]()
    variables = recording.variables.decisions(doubts)
    return {
        "id": recording.id,
        "subject": recording.subject,
        "units": len(recording.units),
        "spikes": int(recording.units.spikes.sum()),
        "seconds": round(recording.file_seconds, 6),
        "trials": recording.file_trials,
        "regions": dict(Counter(sorted(filter(None, recording.units.region))).most_common()),
        "signals": {name: {"shape": list(one.shape), "unit": one.unit} for name, one in recording.signals.items()},
        "trial_columns": selection.trial_columns(recording.trials),
        "kept_units": len(layout.units),
        "window": round(window * recording.bin_size, 9),
        "windows": window_counts(layout.rows.lengths(), window),
        "variables": variables,
        "unused": recording.variables.unused,
        "warnings": list(dict.fromkeys([*recording.notes, *doubts])),
    }
