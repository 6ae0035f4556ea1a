"""Runs a model over all of a session, a batch at a time, so that each sample or bin comes out once."""

from collections.abc import Iterator

import numpy as np

from raytrain_neuro.data.session import CARRIED, SPLITS, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.inference.matching import Match
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.training.outputs import OutputLayout, Rows

SPLIT_NAMES = np.array([*SPLITS, "none"])
# The columns that say which sample or bin a row is.
LABELS = ("split", "sample", "id", "bin", "time", "trial")


def session_outputs(predictor: Predictor, data: SessionData, match: Match) -> Iterator[Rows]:
    # A lab's own reader may assign its rows to splits even when asked for the whole.
    splits: list[Split] = [split for split in SPLITS if data.session.rows[split]]
    for split in splits:
        for rows in (_by_bin if match.session.window else _by_sample)(predictor, data, split, match):
            yield ({"split": np.full(len(rows["sample"]), split)} if len(splits) > 1 else {}) | rows


def _by_sample(predictor: Predictor, data: SessionData, split: Split, match: Match) -> Iterator[Rows]:
    for batch, outputs in predictor.by_sample(data, split, match.session, match.apply):
        yield {"sample": batch.indices.rows} | ({"id": batch.texts["id"]} if "id" in batch.texts else {}) | outputs


def _by_bin(predictor: Predictor, data: SessionData, split: Split, match: Match) -> Iterator[Rows]:
    edges, stretches, bin_size = data.row_edges(split), data.session.spikes.stretches, data.session.bin_size
    ends = edges[[*stretches, -1]] if stretches else edges
    spans = np.column_stack([ends[:-1], ends[1:]])
    for bins, made in predictor.by_bin(data, split, spans, match.session, match.apply):
        rows = np.searchsorted(edges, bins, side="right") - 1
        distinct, places = np.unique(rows, return_inverse=True)
        fixed = data.gather_across(split, edges[distinct], 1)
        labels = {"sample": fixed.get(f"{CARRIED}sample", distinct)[places]}
        labels |= {"id": fixed["id"][places]} if "id" in fixed else {}
        labels["bin"] = bins - edges[rows]
        if "start" in fixed and bin_size:
            labels["time"] = fixed["start"][places] + labels["bin"] * bin_size
        if f"{CARRIED}split" in made:
            labels |= {"split": SPLIT_NAMES[made.pop(f"{CARRIED}split")], "trial": made.pop(f"{CARRIED}trial")}
        if (observed := made.pop(f"{CARRIED}observed", None)) is not None and f"{CARRIED}counts" in made:
            counts = made[f"{CARRIED}counts"].astype(np.float32)
            made[f"{CARRIED}counts"] = np.where(observed[:, match.units], counts, np.nan)
        carried = {name.removeprefix(CARRIED): made.pop(name) for name in list(made) if name.startswith(CARRIED)}
        yield labels | made | {name: values for name, values in carried.items() if name not in made}


class TrialMeans:
    """Takes the outputs that belong to whole trials out of the rows of bins, and averages them."""

    def __init__(self, layout: OutputLayout, trials: int, bin_size: float) -> None:
        self._layout, self._bin_size = layout, bin_size
        self._bins, self._sums = np.zeros(trials), Rows()
        self._starts, self._ends = np.full((2, trials), np.nan)
        self._splits = np.full(trials, SPLIT_NAMES[-1], SPLIT_NAMES.dtype)

    def without(self, rows: Rows) -> Rows:
        if self._layout.by_trial:
            inside = rows["trial"] >= 0
            trials, times = rows["trial"][inside], rows["time"][inside]
            np.add.at(self._bins, trials, 1)
            np.fmin.at(self._starts, trials, times)
            np.fmax.at(self._ends, trials, times + self._bin_size)
            used = rows["split"][inside] != SPLIT_NAMES[-1]
            self._splits[trials[used]] = rows["split"][inside][used]
            for name in self._layout.by_trial:
                sums = self._sums.setdefault(name, np.zeros((len(self._bins), *rows[name].shape[1:])))
                np.add.at(sums, trials, rows.pop(name)[inside])
        return rows

    def rows(self) -> Rows:
        """A row for each of the file's trials. One that wasn't observed has NaN."""
        bins = np.where(self._bins > 0, self._bins, np.nan)
        labels = {"trial": np.arange(len(bins)), "time": self._starts, "end": self._ends, "split": self._splits}
        return labels | self._layout.finish({name: (sums.T / bins).T for name, sums in self._sums.items()})
