"""A run's tables as plain text, for the report and the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raytrain_neuro.results.report.cautions import edge
from raytrain_neuro.results.snapshot import Snapshot, score_family
from raytrain_neuro.spaces.dimension import Dimension
from raytrain_neuro.wording import brief, listed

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


def spread(entry: dict[str, Any] | None) -> str:
    return "-" if not entry else score(entry["mean"]) + ("" if entry["sd"] is None else f" ± {entry['sd']:.4f}")


def _range(dimension: Dimension) -> str:
    ends = [setting(end) for end in dimension.extremes()]
    return ", ".join(ends) if dimension.choices else " to ".join(ends) + (", log" if dimension.log else "")


def winning_settings(run: Snapshot) -> Table:
    rows = []
    for key, dimension in run.stored_space.searched.items():
        value = run.winner().params[key]
        side = edge(dimension, value) if len(run.ranking()) > 1 else None
        shown = setting(value) + (f" ({side} edge)" if side else "")
        rows.append([key, shown, setting(run.stored_space.values[key]), _range(dimension)])
    return Table(["setting", "winner", "default", "searched"], rows)


def validation(run: Snapshot) -> Table:
    ours = run.winner().scores
    if not ours:
        return Table([], [])
    names = score_family(run.objective.score_name, ours)
    if len(names) == 1:
        names = list(dict.fromkeys([*names, *ours]))[:MOST_SCORES]
    models = [("winner", ours), *((name, entry["scores"]) for name, entry in run.baselines.items())]
    return Table(["model", *names], [[model, *(score(row.get(name)) for name in names)] for model, row in models], 1)


def trials(run: Snapshot) -> Table:
    ranking, keys = run.ranking(), list(run.stored_space.searched)
    ranked = {record.number for record in ranking}
    rows = [
        [
            r.number,
            r.status,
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
            len(one.info.get("unit_ids", [])) or "-",
            " / ".join(f"{one.rows[split]:,}" for split in ("train", "val", "test")),
            score(scores.get(one.id, {}).get(run.objective.score_name)),
            ", ".join(sorted(filter(None, set(one.info.get("regions", []))))),
            " ".join(one.notes),
        ]
        for one in run.record.sessions
    ]
    return Table(["session", "units", "rows: train / val / test", "score", "regions", "notes"], rows, prose=True)


def all_settings(run: Snapshot) -> Table:
    values = run.best_config if run.ranking() else dict(run.stored_space.values)
    values |= {f"search.{key}": value for key, value in run.stored_space.search.model_dump().items()}
    # Unrounded, since these are for reproducing the run.
    rows = [[key, value if isinstance(value, float) else setting(value)] for key, value in values.items()]
    return Table(["setting", "value"], rows, prose=True)


def evaluation(document: dict[str, Any]) -> dict[str, Table]:
    """The tables of evaluation/summary.json."""
    name, retrained, baselines = document["score"], document["trials"], document["baselines"]
    names, titles = score_family(name, retrained[0]["scores"]), [f"trial {one['trial']}" for one in retrained]
    scores = [[f"trial {one['trial']}", *(spread(one["scores"].get(n)) for n in names)] for one in retrained]
    scores += [[other, *(score(entry["scores"].get(n)) for n in names)] for other, entry in baselines.items()]
    by_session = [
        [session, *(spread(one["by_session"][session].get(name)) for one in retrained)]
        + [score(entry["by_session"][session].get(name)) for entry in baselines.values()]
        for session in retrained[0]["by_session"]
    ]
    gains = [
        [f"trial {one['trial']} over {other}", score(gain["gain"]), f"{score(gain['low'])} to {score(gain['high'])}"]
        for one in retrained
        for other, gain in one["gains"].items()
    ]
    lost = [
        [one["trial"], seed["seed"], seed["status"], seed["cause"] or ""]
        for one in retrained
        for seed in one["seeds"]
        if seed["status"] != "completed"
    ]
    return {
        "scores": Table(["model", *names], scores, 1),
        "gains": Table(["paired gain", name, f"95% interval, over {document['resampled']}"], gains),
        "by_session": Table(["session", *titles, *baselines], by_session),
        "lost": Table(["trial", "seed left out of the means", "status", "cause"], lost, prose=True),
    }
