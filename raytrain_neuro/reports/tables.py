"""A run's tables as plain text, for the report and the terminal."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain_neuro.config.dimension import Dimension
from raytrain_neuro.messages import brief, listed
from raytrain_neuro.reports.snapshot import Snapshot, score_family

MOST_TRIAL_NUMBERS = 12
MOST_SCORES = 4


@dataclass(frozen=True)
class Table:
    """The first `leaders` rows are stressed. A table of `prose` wraps its cells, and aligns them left."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    leaders: int = 0
    prose: bool = False


def score(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if abs(value) < 1e3 else f"{value:.7g}"


def setting(value: Any) -> str:
    """A value as a space file spells it."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else brief(value)


def _range(dimension: Dimension) -> str:
    ends = [setting(end) for end in dimension.extremes()]
    return ", ".join(ends) if dimension.choices else " to ".join(ends) + (", log" if dimension.log else "")


def winning_settings(run: Snapshot) -> Table:
    rows = []
    for key, dimension in run.stored_space.searched.items():
        value = run.winner().params[key]
        side = edge(dimension, value) if len(run.ranking()) > 1 else None
        shown = (
            setting(value) + (f" ({side} edge)" if side else "") if dimension.applies(run.best_config) else "not used"
        )
        rows.append([key, shown, setting(run.stored_space.values[key]), _range(dimension)])
    return Table(["setting", "winner", "default", "searched"], rows)


def shown_scores(objective: str, scores: Mapping[str, Any]) -> list[str]:
    names = score_family(objective, scores)
    return names if len(names) > 1 else list(dict.fromkeys([*names, *scores]))[:MOST_SCORES]


def validation(run: Snapshot) -> Table:
    ours = run.winner().scores
    if not ours:
        return Table([], [])
    names = shown_scores(run.objective.score_name, ours)
    others = ({"ensemble": run.ensemble} if run.ensemble else {}) | run.baselines
    models = [("winner", ours), *((name, entry["scores"]) for name, entry in others.items())]
    return Table(["model", *names], [[model, *(score(row.get(name)) for name in names)] for model, row in models], 1)


def trials(run: Snapshot) -> Table:
    ranking, keys = run.ranking(), list(run.stored_space.searched)
    ranked = {record.number for record in ranking}
    rows = [
        [
            r.number,
            r.status + ("" if r.repeats is None else f" (repeats {r.repeats})"),
            score(r.objective),
            r.epochs,
            f"{r.seconds:.1f}",
            *(setting(r.params.get(k)) for k in keys),
        ]
        for r in [*ranking, *(record for record in run.files.trial_records() if record.number not in ranked)]
    ]
    return Table(["trial", "status", run.objective.name, "epochs", "seconds", *keys], rows, min(1, len(ranking)))


def failures(run: Snapshot) -> Table:
    numbers: dict[tuple[str, str], list[str]] = {}
    for record in run.files.trial_records():
        if record.status in ("failed", "diverged"):
            numbers.setdefault((record.status, record.cause or "No cause was recorded."), []).append(str(record.number))
    rows = [[listed(found, MOST_TRIAL_NUMBERS), status, cause] for (status, cause), found in numbers.items()]
    return Table(["trials", "status", "cause"], rows, prose=True)


def sessions(run: Snapshot) -> Table:
    scores = run.winner().by_session if run.ranking() else {}
    rows = [
        [
            one.id,
            len(one.unit_ids) or "-",
            " / ".join(f"{one.sample_count(split):,}" for split in ("train", "val", "test")),
            score(scores.get(one.id, {}).get(run.objective.score_name)),
            ", ".join(sorted(filter(None, set(one.regions)))),
            " ".join(one.notes),
        ]
        for one in run.record.sessions
    ]
    return Table(
        ["session", "units", f"{run.record.sample_name}: train / val / test", "score", "regions", "notes"],
        rows,
        prose=True,
    )


def all_settings(run: Snapshot) -> Table:
    values = run.best_config if run.ranking() else dict(run.stored_space.values)
    values |= {f"search.{key}": value for key, value in run.stored_space.search.model_dump().items()}
    # Unrounded, since these are for reproducing the run.
    rows = [[key, value if isinstance(value, float) else setting(value)] for key, value in values.items()]
    return Table(["setting", "value"], rows, prose=True)


EDGE_SHARE = 0.05


def edge(dimension: Dimension, value: Any) -> str | None:
    """The end of its range, "low" or "high", that a value is at. Zero is no edge, since a range rarely goes lower."""
    ends = dimension.extremes()
    if dimension.choices is not None:
        numbers = all(isinstance(choice, int | float) and not isinstance(choice, bool) for choice in ends)
        if not numbers or len(ends) < 3:  # Of two choices, either is an end.
            return None
    elif (step := dimension.step or dimension.integer) and ends[1] - ends[0] < 2 * step:
        return None
    low, high = min(ends), max(ends)
    scale: Any = math.log if dimension.log else float
    place = (scale(value) - scale(low)) / (scale(high) - scale(low))
    margin = EDGE_SHARE if dimension.choices is None else 0
    return "high" if place >= 1 - margin else "low" if place <= margin and low != 0 else None
