"""Draws what `predict` wrote of a decoded signal over time, with how sure the decoder was."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from raytrain_neuro.figures import style
from raytrain_neuro.messages import InputError, suggest

MOST_COLUMNS = 4


def posterior_figure(
    arrays: Mapping[str, np.ndarray], target: str | None, start: float | None, seconds: float
) -> Figure:
    names = [name.removeprefix("decoded/") for name in arrays if name.startswith("decoded/")]
    names = [name for name in names if "bin" in arrays and len(arrays[f"decoded/{name}"]) == len(arrays["bin"])]
    if not names:
        raise InputError("The file has no decoded signal. A trial's value has no course over time to draw.")
    if (target := target or names[0]) not in names:
        raise InputError(f"The file has no decoded signal {target!r}. {suggest(target, names)}")
    times = arrays["time"]
    start, size = times[0] if start is None else start, np.median(np.diff(times))
    if not (shown := (times >= start) & (times < start + seconds)).any():
        raise InputError(
            f"No bin starts from {start:g} s on. The predictions run from {times[0]:g} to {times[-1]:g} s."
        )
    places = np.rint((times[shown] - times[shown][0]) / size).astype(int)
    edges = times[shown][0] + np.arange(places[-1] + 2) * size

    def column_of(kind: str, column: int) -> np.ndarray:
        """With NaN where there was no bin."""
        values = arrays[f"{kind}/{target}"][shown]
        values = values if kind == "probabilities" else values.reshape(len(values), columns, -1)[:, column]
        placed = np.full((len(edges) - 1, values.shape[1]), np.nan)
        placed[places] = values
        return placed

    classes, columns = arrays.get(f"classes/{target}"), arrays[f"decoded/{target}"][0].size
    figure, centres = style.new_figure(style.FULL, 1.0 + 2.0 * min(columns, MOST_COLUMNS)), edges[1:] - size / 2
    panels = figure.subplots(min(columns, MOST_COLUMNS), sharex=True, squeeze=False)[:, 0]
    for column, axes in enumerate(panels):
        axes.set(ylabel=style.label(target, 24) + f" {column}" * (columns > 1), xlim=edges[[0, -1]])
        if classes is not None or f"posterior/{target}" in arrays:
            grid = np.arange(len(classes)) if classes is not None else arrays[f"grid/{target}"][column]
            image = column_of("posterior" if classes is None else "probabilities", column).T
            mesh = axes.pcolormesh(centres, grid, image, cmap="Blues", vmin=0, vmax=np.nanquantile(image, 0.995))
            mesh.set_rasterized(True)
            figure.colorbar(mesh, ax=axes, label="posterior probability", pad=0.01)
            axes.grid(False)
        elif f"low/{target}" in arrays:
            low, high = (column_of(end, column)[:, 0] for end in ("low", "high"))
            axes.fill_between(centres, low, high, step="mid", color=style.WINNER, alpha=0.2, lw=0, label="90% interval")
        if classes is not None:
            axes.set_yticks(range(len(classes)), [style.label(one, 16) for one in classes])
            continue
        for kind, colour, name in (("signals", style.INK, "true"), ("decoded", style.PRUNED, "decoded")):
            if f"{kind}/{target}" in arrays and np.isfinite(values := column_of(kind, column)).any():
                axes.plot(centres, values, ".", color=colour, markersize=1.5, label=name)
    panels[-1].set_xlabel("time (s)")
    style.add_legend(figure, panels[0])
    return figure
