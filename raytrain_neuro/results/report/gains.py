"""What a search bought over its defaults, and whether more time is likely to help."""

from raytrain_neuro.results.records import CEILING
from raytrain_neuro.results.report.tables import Table, score
from raytrain_neuro.results.snapshot import Snapshot

# More time is worth trying if the later half of the trials raised the score by this share.
NOTABLE_GAIN = 0.01
FEWEST_TRIALS = 6


def search_gains(run: Snapshot) -> Table:
    """The gains have no interval. The same data chose the winner, so even a search that gained nothing shows one."""
    ranking, name, merit = run.ranking(), run.objective.score_name, run.objective.merit
    default = next((one for one in ranking if one.number == 0), None)
    if run.record.kind != "tune" or not run.validated or not default:
        return Table([], [])

    def row(model: str, value: float, seconds: float | None) -> list[str]:
        gain = score(merit(value - (default.objective or 0)))
        return [model, score(value), gain, "-" if seconds is None else f"{seconds:.0f}"]

    winner = ranking[0]
    rows = [
        ["the defaults", score(default.objective), "-", f"{default.seconds:.0f}"],
        row(f"best single model (trial {winner.number})", winner.objective or 0, winner.seconds),
    ]
    if ensemble := run.ensemble:
        rows.append(row(f"ensemble of {len(ensemble['trials'])}", ensemble["scores"][name], ensemble["seconds"]))
    scores = {one: entry["scores"].get(name) for one, entry in run.baselines.items() if one != CEILING}
    if rivals := {one: value for one, value in scores.items() if value is not None}:
        best = max(rivals, key=lambda one: merit(rivals[one]))
        rows.append(row(f"best baseline ({best})", rivals[best], None))
    return Table(["model", f"validation {name}", "difference", "training seconds"], rows)


def outlook(run: Snapshot) -> str:
    trials = sorted((one for one in run.ranking() if one.repeats is None), key=lambda one: one.number)
    if len(trials) < FEWEST_TRIALS:
        return "So few trials have a score that more time is likely to help."
    merits = [run.objective.merit(one.objective or 0) for one in trials]
    early, best = max(merits[: len(merits) // 2]), max(merits)
    if best - early > NOTABLE_GAIN * abs(early):
        return f"The later half of the trials still gained {score(best - early)}, so more time is likely to help."
    return f"The later half of the trials gained under {NOTABLE_GAIN:.0%}, so more time is unlikely to help much."
