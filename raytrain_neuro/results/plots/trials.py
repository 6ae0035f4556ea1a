"""How figures open a run, and mark its trials and baselines."""

from collections.abc import Callable
from functools import wraps
from itertools import cycle
from typing import Any, Concatenate, ParamSpec

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from raytrain_neuro.figures.style import BROKEN, COMPLETED, INK, PRUNED, WINNER, NothingToPlotError, styled
from raytrain_neuro.results.records import CEILING, TrialRecord
from raytrain_neuro.results.snapshot import RunLike, Snapshot

Options = ParamSpec("Options")
# Colour and marker, so that a figure also reads in grey.
STATUSES = {
    "winner": (WINNER, "*"),
    "completed": (COMPLETED, "o"),
    "pruned": (PRUNED, "X"),
    "running": ("#49a99a", ">"),
    "interrupted": ("#49a99a", "s"),
    "diverged": (BROKEN, "v"),
    "failed": (BROKEN, "P"),
}
BASELINES = [("#8d97a3", "s"), ("#b06ab3", "D"), ("#2f9e77", "^"), ("#b5763a", "v"), ("#d4608a", "P")]


def plot(draw: Callable[Concatenate[Snapshot, Options], Figure]) -> Callable[Concatenate[RunLike, Options], Figure]:
    """Lets a figure's function take a run or its folder, and gives it the style."""

    @wraps(draw)
    def drawn(run: RunLike, /, *arguments: Options.args, **options: Options.kwargs) -> Figure:
        with styled():
            return draw(Snapshot.of(run), *arguments, **options)

    return drawn


def ranking(run: Snapshot) -> list[TrialRecord]:
    if not (ranked := run.ranking()):
        raise NothingToPlotError("No trial has a score.")
    return ranked


def baseline_looks(run: Snapshot) -> dict[str, tuple[str, str]]:
    """Each baseline's colour and marker."""
    looks = cycle(BASELINES)
    return {name: (INK, "_") if name == CEILING else next(looks) for name in run.baselines}


def scatter_trials(axes: Axes, ranked: list[TrialRecord], place: Callable[[TrialRecord], float]) -> None:
    """Each trial's score above its `place`, marked by how it ended."""
    for status, (colour, marker) in STATUSES.items():
        won = status == "winner"
        if trials := ranked[:1] if won else [trial for trial in ranked[1:] if trial.status == status]:
            points: Any = [place(trial) for trial in trials], [trial.objective for trial in trials]
            look: dict[str, Any] = {
                "color": colour,
                "marker": marker,
                "markersize": 14 if won else 7,
                "zorder": 4 if won else 3,
            }
            axes.plot(*points, linestyle="", markeredgecolor="white", markeredgewidth=0.6, label=status, **look)
    axes.margins(0.07, 0.1)
