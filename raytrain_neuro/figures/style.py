"""The look that all figures share. It applies only while one is built or drawn, so the user's own style stays."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from raytrain_neuro.messages import InputError, printable

INK, MUTED, RULE = "#1c2530", "#5d6b7a", "#e6eaef"
WINNER, COMPLETED, PRUNED, BROKEN = "#1257c4", "#7c9cc6", "#e3a03c", "#cc3b3b"
SERIES = [WINNER, PRUNED, "#2f9e77", "#b06ab3", BROKEN, "#49b6d6", "#8d97a3", "#7a5230", "#a3b52c", INK]
HALF, FULL = 5.4, 11.2

# Journals refuse the default, Type 3.
_FONTS: Any = {"pdf.fonttype": 42, "ps.fonttype": 42}
_STYLE: dict[str, Any] = {
    "font.sans-serif": ["Inter", "Helvetica Neue", "Arial", "DejaVu Sans"],
    "font.size": 9.5,
    "text.color": INK,
    "axes.edgecolor": "#b8c1cc",
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # A fixed place spares measuring every label again.
    "axes.formatter.useoffset": False,
    "grid.color": RULE,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.4,
    "svg.fonttype": "none",
    "svg.hashsalt": "raytrain-neuro",
}


class NothingToPlotError(InputError):
    """The run doesn't hold what a figure shows. The message says why."""


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE, _FONTS]):
        yield


class StyledFigure(Figure):
    """Keeps its style when it is drawn later, and shows in a notebook without pyplot."""

    def draw(self, renderer: Any) -> None:
        with styled():
            super().draw(renderer)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context(_FONTS):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=110)
        return picture.getvalue()


def new_figure(width: float = HALF, height: float = 3.5) -> Figure:
    return StyledFigure(figsize=(width, height), layout="constrained")


def label(text: object, longest: int = 36) -> str:
    """A user's text for a figure: on one line, cut in the middle if it is long, and never read as mathematics."""
    plain = printable(text).replace("\n", " ")
    if len(plain) > longest:
        plain = f"{plain[: longest // 2]}…{plain[1 - longest // 2 :]}"
    return plain.replace("$", r"\$")


def add_legend(figure: Figure, axes: Axes, columns: int = 4) -> None:
    """One entry for each label, under the figure, where it hides no data."""
    handles, names = axes.get_legend_handles_labels()
    entries = dict(zip(names, handles, strict=True))
    if entries:
        figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns)
