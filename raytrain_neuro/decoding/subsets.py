"""Linear decoders of a part of a session: some of its units, some of each trial's bins, or some of its trials."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.files.text import labels
from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.chance import Chance
from raytrain_neuro.decoding.estimates import Estimates, targets_of
from raytrain_neuro.decoding.held_out import SessionResult, decoded_result
from raytrain_neuro.decoding.linear import FEWEST_EXAMPLES, DecodingProblem, Fit, examples_of, fit_linear
from raytrain_neuro.decoding.timeline import TargetRows
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.messages import InputError, count, listed
from raytrain_neuro.models.statistics import even_sample
from raytrain_neuro.training.task import Task

MOST_CONDITIONS, MOST_WINDOWS = 6, 200
# By default a window is this share of a trial, and this share of the regions may have too few units to take part.
WINDOW_SHARE, SMALL_REGIONS = 0.25, 0.25


def _conditions(cells: np.ndarray) -> list[str]:
    """A file may have had a number in single precision."""
    return labels([float(f"{one:.7g}") for one in cells.ravel()] if cells.dtype.kind == "f" else cells)


@dataclass(frozen=True)
class Subset:
    """What one decoder sees. None is all.

    Attributes:
        units: So many are drawn at random, from the `region`.
        seconds: From and to, after each trial's first bin begins.
        column: The trial column that has the conditions `trained_on` and `tested_on`.
    """

    region: str | None = None
    units: int | None = None
    seconds: tuple[float, float] | None = None
    column: str | None = None
    trained_on: str | None = None
    tested_on: str | None = None

    def candidates(self, session: Session) -> np.ndarray:
        return np.flatnonzero([self.region in (None, region) for region in session.regions])

    def suits(self, session: Session) -> bool:
        return len(self.candidates(session)) >= (self.units or 1)

    def bins(self, session: Session) -> slice:
        """Those that lie wholly inside the window."""
        start, end = np.array(self.seconds or (0, session.bin_size * (session.window or 1))) / session.bin_size
        return slice(int(np.ceil(start - 1e-6)), int(end + 1e-6))

    def has(self, cells: dict[str, np.ndarray], split: Split) -> np.ndarray | slice:
        condition = self.tested_on if split == "test" else self.trained_on
        return np.array(_conditions(cells[self.column])) == condition if self.column else slice(None)


# Each gives the subsets to compare, and a sentence on how they were chosen.
Comparisons = tuple[list[Subset], str]


def by_region(sessions: Sequence[Session], units: int | None) -> Comparisons:
    sizes = Counter((session.id, region) for session in sessions for region in session.regions if region)
    if not sizes:
        raise InputError("--by region: no unit has a region. data.region_column names the column that has them.")
    units = units or sorted(sizes.values())[int(SMALL_REGIONS * len(sizes))]
    if not (kept := sorted({region for (_, region), size in sizes.items() if size >= units})):
        raise InputError(f"--units: the largest region of any session has {count(max(sizes.values()), 'unit')}.")
    small = sorted({region for _, region in sizes} - {*kept})
    text = f"Each region was decoded from random draws of {count(units, 'unit')}, in the sessions that had as many."
    return [Subset(region, units) for region in kept], text + f" Too few were recorded in {listed(small, 30)}." * bool(
        small
    )


def by_units(sessions: Sequence[Session]) -> Comparisons:
    most = min(len(session.unit_ids) for session in sessions)
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    return [Subset(units=one) for one in counts], "Units were drawn at random, up to as many as every session had."


def by_time(sessions: Sequence[Session], window: float | None) -> Comparisons:
    if not all(target.per_trial for target in targets_of(sessions[0]).values()):
        raise InputError("--by time is for targets with one value a trial. Decode those in a run of their own.")
    if any((one.spikes.trial_bins or one.window) != one.window for one in sessions):
        raise InputError("--by time needs a run whose windows are whole trials. Leave data.window out.")
    length, size = min((one.window or 1) * one.bin_size for one in sessions), max(one.bin_size for one in sessions)
    bins = max(1, round(WINDOW_SHARE * length / size)) if window is None else window / size
    if not (1 - 1e-6 < bins < length / size + 1e-6 and abs(bins - round(bins)) < 1e-6):
        raise InputError(f"--window must be a multiple of the bins' {size:g} s, up to the trials' {length:g} s.")
    last = int(length / size + 1e-6) - (bins := round(bins))
    starts = range(0, last + 1, max(1, bins // 2, last // MOST_WINDOWS))
    text = f"Each window of {bins * size:g} s had its own decoder, which saw no spike outside it."
    return [Subset(seconds=(round(one * size, 9), round((one + bins) * size, 9))) for one in starts], text


def by_column(sessions: Sequence[SessionData], column: str) -> Comparisons:
    if column in targets_of(sessions[0].session):
        raise InputError(f"--by: {column} is what is decoded, so each of its conditions has one value.")
    if lacking := [data.session.id for data in sessions if column not in data.session.columns]:
        raise InputError(f"--by: session {lacking[0]} has no trial column {column!r}.")
    cells = [data.columns("train", {column})[column] for data in sessions]
    conditions = sorted({label for one in cells for label in _conditions(one)} - {""})
    if not 2 <= len(conditions) <= MOST_CONDITIONS or any(one.ndim > 1 for one in cells):
        raise InputError(f"--by needs 2 to {MOST_CONDITIONS} conditions, and {column} has {len(conditions)}.")
    pairs = itertools.product(conditions, repeat=2)
    text = f"Decoders were trained on the trials of one {column}, whose numbers weren't matched, and tested on each."
    return [Subset(column=column, trained_on=first, tested_on=second) for first, second in pairs], text


class _LinearDecoder(nn.Module):
    """A module, so that it is also tried on spikes from another time."""

    def __init__(self, fits: dict[str, Fit], bins: slice, units: np.ndarray) -> None:
        super().__init__()
        self._fits, self._bins, self._units = fits, bins, units

    def forward(self, counts: torch.Tensor, recorded: torch.Tensor, _: Any) -> Estimates:
        roots = counts[:, self._bins][..., self._units].float().sqrt()
        return {name: fit(roots, recorded[:, self._bins].float()) for name, fit in self._fits.items()}


def subset_results(task: Task, data: SessionData, subset: Subset, draws: int, blocks: int) -> Iterator[SessionResult]:
    """On one fold's test split: of the chance baseline, and then of each draw of units. None without enough trials."""
    session, bins = data.session, subset.bins(data.session)
    if not all(session.rows.values()):
        return

    def rows_of(split: Split) -> np.ndarray | slice:
        return subset.has(data.columns(split, {subset.column or ""}), split)

    rows = TargetRows.of(data, "test")[rows_of("test")]
    splits: tuple[Split, ...] = ("train", "val")
    samples = {split: even_sample(data, split) for split in splits}
    # In a condition with one class, any guess of it is perfect.
    for name, split in itertools.product(targets_of(session), ("train", "test")):
        values = samples["train"][name][subset.has(samples["train"], split)]  # type: ignore[arg-type]
        if np.isfinite(values).sum() < FEWEST_EXAMPLES or np.nanmin(values) == np.nanmax(values):
            return
    for split, sample in samples.items():
        chosen = {name: values[subset.has(sample, split)] for name, values in sample.items()}
        samples[split] = chosen | {name: chosen[name][:, bins] for name in ("counts", "recorded")}
    if not len(rows.bins) or len(samples["train"]["counts"]) < FEWEST_EXAMPLES:
        return
    samples["val"] = samples["val"] if len(samples["val"]["counts"]) else samples["train"]
    yield decoded_result(Predictor(task, Chance(data, rows_of)), data, blocks, rows)
    candidates, causal = subset.candidates(session), bool(task.output_layout(session).warm_up)
    for draw in range(draws):
        if not draw or (subset.units or len(candidates)) < len(candidates):
            order = keyed_generator("units", session.id, subset.region or "", draw).permutation(candidates)
            units = np.sort(order[: subset.units])
            train, val = (examples_of(one | {"counts": one["counts"][..., units]}, session) for one in samples.values())
            if any(one.truths.isfinite().all(-1).sum() < FEWEST_EXAMPLES for one in train.values()):
                return
            fits = {
                name: fit_linear(DecodingProblem(target, train[name], val[name], session.bin_size, causal))
                for name, target in targets_of(session).items()
            }
            result = decoded_result(Predictor(task, _LinearDecoder(fits, bins, units)), data, blocks, rows)
        yield result
