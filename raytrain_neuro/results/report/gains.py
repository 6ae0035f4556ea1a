"""What a search bought over its defaults, and whether more time is likely to help."""

from collections.abc import Mapping

import numpy as np
from scipy import stats

from raytrain_neuro.results.records import CEILING, TrialRecord
from raytrain_neuro.results.report.tables import Table, score
from raytrain_neuro.results.snapshot import Snapshot

# More time is worth trying if the later half of the trials raised the score by this share.
NOTABLE_GAIN = 0.01
FEWEST_TRIALS = 6
BySession = Mapping[str, Mapping[str, float | None]]


def _interval(values: list[float]) -> str:
    if len(values) < 2:
        return "-"
    reach = stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values))
    return f"{score(np.mean(values) - reach)} to {score(np.mean(values) + reach)}"


def search_gains(run: Snapshot) -> Table:
    """The interval is of the paired gain over sessions. With one session, the winner's seeds give one."""
    ranking, name, merit = run.ranking(), run.objective.score_name, run.objective.merit
    default = next((one for one in ranking if one.number == 0), None)
    if run.record.kind != "tune" or not run.validated or not default:
        return Table([], [])

    def row(
        model: str, value: float, by_session: BySession, seconds: float | None, seeds: list[TrialRecord]
    ) -> list[str]:
        pairs = [(by_session.get(session, {}).get(name), own.get(name)) for session, own in default.by_session.items()]
        gains = [merit(one - other) for one, other in pairs if one is not None and other is not None]
        gains = gains if len(gains) > 1 else [merit((one.objective or 0) - (default.objective or 0)) for one in seeds]
        cost = "-" if seconds is None else f"{seconds:.0f}"
        return [model, score(value), score(merit(value - (default.objective or 0))), _interval(gains), cost]

    winner = ranking[0]
    seeds = [one for one in ranking if one.repeats == winner.original and one.status == "completed"]
    rows = [
        ["the defaults", score(default.objective), "-", "-", f"{default.seconds:.0f}"],
        row(
            f"best single model (trial {winner.number})",
            winner.objective or 0,
            winner.by_session,
            winner.seconds,
            seeds,
        ),
    ]
    if ensemble := run.ensemble:
        model = f"ensemble of {len(ensemble['trials'])}"
        rows.append(row(model, ensemble["scores"][name], ensemble["by_session"], ensemble["seconds"], []))
    if rivals := {
        one: entry for one, entry in run.baselines.items() if one != CEILING and entry["scores"].get(name) is not None
    }:
        best = max(rivals, key=lambda one: merit(rivals[one]["scores"][name]))
        rows.append(row(f"best baseline ({best})", rivals[best]["scores"][name], rivals[best]["by_session"], None, []))
    return Table(["model", f"validation {name}", "gain", "95% interval", "training seconds"], rows)


def outlook(run: Snapshot) -> str:
    trials = sorted((one for one in run.ranking() if one.repeats is None), key=lambda one: one.number)
    if len(trials) < FEWEST_TRIALS:
        return "So few trials have a score that more time is likely to help."
    merits = [run.objective.merit(one.objective or 0) for one in trials]
    early, best = max(merits[: len(merits) // 2]), max(merits)
    if best - early > NOTABLE_GAIN * abs(early):
        return f"The later half of the trials still gained {score(best - early)}, so more time is likely to help."
    return f"The later half of the trials gained under {NOTABLE_GAIN:.0%}, so more time is unlikely to help much."
