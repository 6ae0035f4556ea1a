"""A recording's spikes, trials and signals on one time axis, where a wrong clock shows at a glance."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from raytrain_neuro.data.spikes import Recording, Signal
from raytrain_neuro.data.spikes.contents import MAX_LOADED_VALUES
from raytrain_neuro.figures.style import BROKEN, INK, SERIES, label, new_figure, styled
from raytrain_neuro.messages import InputError

SIGNALS, COLUMNS, POINTS, RASTER_BINS = 8, 4, 1500, 500


def save_recordings(recordings: Sequence[Recording], path: Path) -> None:
    """A variable whose clock is in doubt is drawn in red, with its times as the file has them."""
    shown = [(one, _signals(one)) for one in recordings]
    heights = [2.6 + 0.75 * len(signals) for _, signals in shown]
    with styled():
        figure = new_figure(11, sum(heights))
        parts = figure.subfigures(len(shown), squeeze=False, height_ratios=heights)[:, 0]
        for part, (recording, signals) in zip(parts, shown, strict=True):
            rows = part.subplots(2 + len(signals), sharex=True, height_ratios=[4, 0.8, *[1.5] * len(signals)])
            _raster(rows[0], recording)
            _trials(rows[1], recording)
            for axes, signal in zip(rows[2:], signals, strict=True):
                _trace(axes, signal, recording)
            rows[-1].set_xlabel("Time on the spikes' clock (s)")
        try:
            figure.savefig(path, dpi=130)
        except OSError as error:
            raise InputError(f"{path}: can't be written ({error.strerror}).") from error


def _signals(recording: Recording) -> list[Signal]:
    """Not the single columns of a table that is drawn whole."""
    every = recording.signals
    whole = [one for name, one in every.items() if not (one.series.table and name.rpartition("/")[0] in every)]
    return [one for one in whole if one.size <= MAX_LOADED_VALUES][:SIGNALS]


def _name(axes: Axes, name: str, *, in_doubt: bool = False) -> None:
    axes.set_ylabel(label(name, 24) + "\n(in doubt)" * in_doubt, rotation=0, ha="right", va="center")
    if in_doubt:
        axes.yaxis.label.set_color(BROKEN)


def _raster(axes: Axes, recording: Recording) -> None:
    """Each unit's counts against its own highest, so that quiet ones show too."""
    start, end = recording.observed[0, 0], recording.observed[-1, 1]
    size = recording.bin_size * math.ceil((end - start) / recording.bin_size / RASTER_BINS)
    bins = max(1, int((end - start) / size + 1e-6))
    (counts,) = recording.activity.rows(np.array([start]), np.array([bins]), size)
    shades = counts.T / np.maximum(np.quantile(counts, 0.99, axis=0), 1)[:, None]
    extent = (start, start + bins * size, len(shades), 0)
    axes.imshow(shades, cmap="Greys", vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="nearest")
    # Beside a clock that is a thousand times too long, the raster itself is too narrow to see.
    axes.plot([start, end], [0, 0], "|-", color=INK, clip_on=False)
    axes.set_yticks([0, len(shades)])
    axes.set_title(label(recording.id, 80))
    axes.grid(visible=False)
    _name(axes, "Units")


def _trials(axes: Axes, recording: Recording) -> None:
    trials, in_doubt = recording.trials, False
    if trials.empty and (unchecked := recording.variables.unchecked()).usual:
        try:
            trials, in_doubt = unchecked.tables[unchecked.usual](), True
        except InputError:
            in_doubt = True
    edges = trials[["start", "end"]].to_numpy()[:: len(trials) // 20_000 + 1]
    axes.hlines(
        np.arange(len(edges)) % 2, edges[:, 0], edges[:, 1], colors=BROKEN if in_doubt else SERIES[0], linewidth=7
    )
    axes.set(ylim=(-0.8, 1.8), yticks=[])
    _name(axes, f"{len(trials):,} trials", in_doubt=in_doubt)


def _trace(axes: Axes, signal: Signal, recording: Recording) -> None:
    in_doubt = False
    try:
        times, values = signal.overview(POINTS)
    except InputError:
        in_doubt = True
        try:
            times, values = signal.unchecked().overview(POINTS)
        except InputError:
            times, values = recording.observed[:1, 0], np.full((1, 1), np.nan)
    for color, column in zip(SERIES, values.T[:COLUMNS], strict=False):
        axes.plot(times, column, color=BROKEN if in_doubt else color, linewidth=0.7)
    _name(axes, signal.name, in_doubt=in_doubt)
