"""Draws decoding scores by region, time, number of units or condition."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from raytrain_neuro.figures import style
from raytrain_neuro.figures.style import label

LEVEL = 0.05
# A region may have one animal or two, and an interval over those says little.
INTERVAL = "95% interval, for these sessions"
SCORES = {"balanced_accuracy": "balanced accuracy", "r2": "R²", "circular_error": "mean error (degrees)"}


@style.styled()
def breakdown_figure(table: pd.DataFrame, events: Mapping[str, str], why_empty: str) -> Figure:
    if table.empty:
        raise style.NothingToPlotError(why_empty or "No session had enough data to compare.")
    groups = list(table.groupby(["by", "target"], sort=False))
    widths = [max(style.HALF, 0.2 * len(rows)) if by == "region" else style.HALF for (by, _), rows in groups]
    figure = style.new_figure(max(widths), 0.4 + 3.0 * len(groups))
    for axes, ((by, target), rows) in zip(figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
        score = SCORES[rows.score.iloc[0]]
        axes.set(title=label(target, 60), ylabel=score)
        if by == "region":
            rows = rows.sort_values("mean", ascending=rows.score.iloc[0] == "circular_error")
            _scores(axes, np.arange(len(rows)), rows, joined=False)
            names = [f"{label(one.region, 16)} ({one.sessions})" for one in rows.itertuples()]
            axes.set_xticks(range(len(rows)), names, rotation=90 * (len(rows) > 6))
            axes.set(
                xlabel=f"region (sessions), with {rows.units.iloc[0]:.0f} units each", xlim=(-0.7, len(rows) - 0.3)
            )
        elif by == "time":
            _scores(axes, rows.time.to_numpy(), rows)
            width = rows.end.iloc[0] - rows.start.iloc[0]
            axes.set(xlabel=f"time from {label(events[by])} (s), at the centre of a {width:g} s window")
        elif by == "units":
            _scores(axes, rows.units.to_numpy(), rows)
            axes.set(xscale="log", xlabel="units")
            ticks = rows.units[~(rows.units.shift(-1) < 1.3 * rows.units)]
            axes.set_xticks(ticks, [f"{one:.0f}" for one in ticks])
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            _conditions(axes, rows, label(str(by).removeprefix("trials/")), score)
    style.add_legend(figure, next((axes for axes in figure.axes if axes.get_legend_handles_labels()[0]), axes), 2)
    return figure


def _scores(axes: Axes, places: np.ndarray, rows: pd.DataFrame, *, joined: bool = True) -> None:
    found, means = (rows.p_corrected < LEVEL).to_numpy(), rows["mean"].to_numpy()
    if joined:
        axes.fill_between(
            places, rows.within_low, rows.within_high, color=style.WINNER, alpha=0.15, lw=0, label=INTERVAL
        )
        axes.plot(places, means, color=style.WINNER, linewidth=1.4)
    else:
        axes.vlines(places, rows.within_low, rows.within_high, color=style.COMPLETED, linewidth=1.6, label=INTERVAL)
    chance: dict[str, Any] = {"linestyle": (0, (4, 3))} if joined else {"linestyle": "", "marker": "_", "markersize": 9}
    axes.plot(places, rows.chance, color=style.MUTED, linewidth=1.1, label="chance", **chance)
    for chosen, face, name in ((found, style.WINNER, f"corrected p < {LEVEL}"), (~found, "white", "not significant")):
        axes.plot(places[chosen], means[chosen], "o", color=style.WINNER, mfc=face, markersize=5, label=name)


def _conditions(axes: Axes, rows: pd.DataFrame, column: str, score: str) -> None:
    means = rows.pivot_table("mean", "trained_on", "tested_on")
    picture = axes.imshow(means, cmap="Blues", alpha=0.6, aspect="auto")
    axes.figure.colorbar(picture, ax=axes, label=score)
    for one in rows.to_dict("records"):
        text = f"{one['mean']:.2f}{'*' * (one['p_corrected'] < LEVEL)}"
        text += f"\n{one['within_low']:.2f} to {one['within_high']:.2f}\nchance {one['chance']:.2f}" * (
            max(means.shape) <= 4
        )
        place = means.columns.tolist().index(one["tested_on"]), means.index.tolist().index(one["trained_on"])
        axes.text(*place, text, ha="center", va="center", size=8)
    axes.set_xticks(range(means.shape[1]), [label(one, 14) for one in means.columns])
    axes.set_yticks(range(means.shape[0]), [label(one, 14) for one in means.index])
    axes.set(xlabel=f"{column} tested on (* corrected p < {LEVEL})", ylabel=f"{column} trained on")
    axes.grid(False)
