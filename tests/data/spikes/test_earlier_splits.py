"""A recording is known by its content, and earlier runs' splits land on the same spikes."""

from dataclasses import replace

import numpy as np
import pytest

import raytrain_neuro
from raytrain_neuro import InputError
from raytrain_neuro.data.lineage import Lineage, Seen
from raytrain_neuro.data.spikes import earlier

SPLITS = {"train": [[0, 60], [100, 200]], "val": [[60, 80]], "test": [[80, 100]]}


def spikes(seed=0, start=0, end=200, units=20):
    random = np.random.default_rng(seed)
    count = 8 * units * (end - start)
    return np.sort(random.uniform(start, end, count)), random.integers(0, units, count)


TIMES, UNITS = spikes()


def timed(times=TIMES, units=UNITS, kept=slice(None)):
    return {"spike_times": times[kept], "spike_units": units[kept]}


def binned(size, start=0.0):
    edges = np.arange(start, 200 + 1e-9, size)
    return {"counts": np.histogram2d(TIMES, UNITS, [edges, np.arange(21)])[0].astype(int), "bin_size": size}


def trials(chosen=slice(None), units=slice(None), bins=10):
    return {"counts": binned(0.02)["counts"].reshape(-1, bins, 20)[chosen][..., units], "bin_size": 0.02}


def read(arrays, name):
    size = {"bin_size": arrays.get("bin_size", 0.02)}
    (recording,) = raytrain_neuro.read({name: arrays}, **size)
    return recording, Seen(run="first", session=name, digest=name, content=earlier.content_of(recording))


def inherited(old, new, *, weights=True):
    seen = replace(read(old, "old")[1], splits={name: np.array(part, float) for name, part in SPLITS.items()})
    recording, own = read(new, "new")
    earlier.inherit(recording, own, Lineage.of([seen if weights else seen.for_settings()]))
    return recording


LATER = spikes(1, 200, 300)
SHIFTED = {
    "renamed": (timed(), timed(), 0),
    "float32": (timed(), timed(TIMES.astype(np.float32)), 0),
    "rounded to milliseconds": (timed(), timed(TIMES.round(3)), 0),
    "units reordered": (timed(), timed(units=19 - UNITS), 0),
    "one unit": (timed(), timed(kept=UNITS == 7), 0),
    "another clock": (timed(), timed(TIMES + 1234.5678), 1234.5678),
    "cropped": (timed(), timed(TIMES - 70.003, kept=(TIMES > 71) & (TIMES < 90)), -70.003),
    "extended": (timed(), timed(np.r_[TIMES, LATER[0]], np.r_[UNITS, LATER[1]]), 0),
    "binned": (timed(), binned(0.02), 0),
    "binned from a later start": (timed(), binned(0.05, 13.0), -13),
    "the times of counts": (binned(0.02), timed(TIMES + 5.007), 5.007),
    "wider bins": (binned(0.01), binned(0.05), 0),
    "narrower bins": (binned(0.05), binned(0.01, 0.02), -0.02),
    "bins that don't nest": (binned(0.02), binned(0.05), 0),
    "trials laid end to end": (trials(), binned(0.02), 0),
    "some units of trials": (trials(), trials(units=slice(3, 6)), 0),
}


@pytest.mark.parametrize("change", SHIFTED)
def test_the_splits_land_on_the_same_spikes(change):
    old, new, shift = SHIFTED[change]
    found = inherited(old, new).earlier_splits
    for name, part in SPLITS.items():
        np.testing.assert_allclose(found[name], np.add(part, shift), atol=0.002, rtol=0)


@pytest.mark.parametrize(("bins", "unit_order"), [(4, 1), (10, -1), (250, -1)])
def test_binned_trials_are_found_in_any_selection_and_order(bins, unit_order):
    count, seconds = 10_000 // bins, bins * 0.02
    chosen = np.random.default_rng(0).permutation(count)[: count // 2]
    found = inherited(trials(bins=bins), trials(chosen, slice(None, None, unit_order), bins)).earlier_splits
    middles = (np.arange(len(chosen)) + 0.5) * seconds
    for name, part in SPLITS.items():
        was, now = (
            ((times[:, None] > np.array(spans)[:, 0]) & (times[:, None] < np.array(spans)[:, 1])).any(axis=1)
            for times, spans in (((chosen + 0.5) * seconds, part), (middles, found[name]))
        )
        np.testing.assert_array_equal(now, was)


def bursts(seed):
    times, units = spikes(seed)
    burst = np.concatenate([start + np.arange(40) * 0.004 for start in np.random.default_rng(seed).uniform(0, 190, 8)])
    return timed(np.r_[times, burst], np.r_[units, np.zeros(len(burst), int)])


REGULAR = np.arange(4000) * 0.05


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (timed(), timed(*spikes(2))),
        (timed(kept=TIMES < 100), timed(TIMES - 100, kept=TIMES >= 100)),
        (trials(slice(500)), trials(slice(500, None))),
        (bursts(3), bursts(4)),
        (timed(REGULAR, np.arange(4000) % 4), timed(REGULAR + 0.01, np.arange(4000) % 5)),
    ],
    ids=["another recording", "a later stretch", "later trials", "bursts", "clockwork"],
)
def test_other_data_inherits_nothing(old, new):
    assert not inherited(old, new).earlier_splits


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (timed(), trials(slice(None, None, 2), bins=250)),
        (trials(bins=250), trials(slice(None, None, -1), slice(5), 250)),
        (trials(), trials(slice(None, None, -1), slice(5))),
        (timed(), timed(TIMES - 20 * (TIMES > 70), kept=(TIMES < 50) | (TIMES > 70))),
    ],
    ids=["trials cut from it", "some units of reordered trials", "the same of short trials", "its middle taken out"],
)
def test_the_same_recording_on_a_clock_that_cannot_be_mapped_is_refused(old, new):
    with pytest.raises(InputError, match=r"same recording as session old of the run first.*cut up or reordered"):
        inherited(old, new)
    assert "The settings were chosen on session old" in inherited(old, new, weights=False).notes[-1]


def test_a_recording_that_is_searched_in_groups_of_units_gives_the_same(monkeypatch):
    monkeypatch.setattr(earlier, "HELD_SPIKES", 5000)
    assert inherited(timed(), timed(TIMES + 3)).earlier_splits["val"].round(6).tolist() == [[63, 83]]


def test_what_is_stored_does_not_grow_with_the_recording():
    short, long = (len(Lineage.of([read(timed(*spikes(end=end)), "a")[1]]).stored) for end in (200, 2000))
    assert long < 1.1 * short < 40_000
