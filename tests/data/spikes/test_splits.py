import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro.data.splits import assign_splits
from tests.spike_files import make_spikes
from tests.spike_sessions import inspect, prepare, refusal

FRACTIONS = st.sampled_from([0, 0.01, 0.15, 0.45])


def numbered(*shape):
    """Counts that say which bin they are, so a bin can be traced into its row."""
    return np.arange(1, np.prod(shape) + 1).reshape(*shape, 1)


def timed(seconds=40, **extra):
    times, units = make_spikes(seconds)
    return {"s": {"spike_times": times, "spike_units": units, **extra}}


@given(st.integers(1, 400), FRACTIONS, FRACTIONS, st.integers(0, 5))
def test_dealing_gives_each_split_its_share_from_all_over(count, val, test, seed):
    splits = assign_splits(count, {"val": val, "test": test}, (seed,))
    assert (splits == 0).any()
    for number, share in ((1, val), (2, test)):
        chosen = np.flatnonzero(splits == number)
        assert abs(len(chosen) - share * count) <= 1
        assert bool(len(chosen)) == bool(share) or count < 3
    if len(chosen):
        assert np.diff(chosen, prepend=0, append=count).max() <= 2 * -(-count // len(chosen))


@given(st.integers(1, 3000), st.integers(1, 30), FRACTIONS, FRACTIONS)
def test_continuous_splits_share_no_bin_and_are_a_window_apart(bins, window, val, test):
    window = min(window, bins)
    session = prepare({"s": numbered(bins)}, window=window * 0.02, val_fraction=val, test_fraction=test)
    assert session.session.window == window and session.spans("train")
    for row in session.rows:
        assert row.counts[:, 0].tolist() == list(range(round(row.start / 0.02) + 1, round(row.end / 0.02) + 1))
        assert len(row.counts) >= window
    for before, after in itertools.pairwise(session.rows):
        assert round((after.start - before.end) / 0.02) == (0 if before.split == after.split else window)


def test_a_long_recording_gives_the_shares_asked_for():
    windows = inspect({"s": np.ones((100_000, 1), np.uint8)}, val_fraction=0.1, test_fraction=0.2)["sessions"][0][
        "windows"
    ]
    assert windows == pytest.approx({"train": 1400, "val": 200, "test": 400}, rel=0.1)


def test_trials_stay_whole_and_keep_their_clock():
    session = prepare({"s": numbered(40, 20)})
    assert session.session.rows == {"train": 28, "val": 6, "test": 6}
    assert (session.session.window, session.info["trials"]) == (20, True)
    assert [row.start for row in session.rows] == pytest.approx(np.arange(40) * 0.4)
    np.testing.assert_array_equal(session.counts, numbered(800))


def test_splits_follow_the_id_and_seed_and_test_ignores_val():
    def test_trials(name="s", **settings):
        return prepare({name: numbered(100, 5)}, **settings).spans("test")

    assert test_trials() == test_trials(val_fraction=0.3) == test_trials(min_rate=1)
    assert test_trials() != test_trials("other") and test_trials() != test_trials(split_seed=1)


def test_whole_keeps_every_bin_and_unit_as_test():
    counts = np.concatenate([numbered(9000), np.zeros((9000, 1), int)], axis=1)
    session = prepare({"s": counts}, whole=True, min_rate=5)
    assert {row.split for row in session.rows} == {"test"} and len(session.rows) > 1
    np.testing.assert_array_equal(session.counts, counts)


def test_a_trial_broken_by_unobserved_bins_stays_in_one_split():
    counts = numbered(30, 50).astype(float)
    counts[:, 20:25] = np.nan
    session = prepare({"s": counts}, window=0.2)
    assert len(session.rows) == 60 and not session.info["trials"] and session.counts.min() > 0
    assert [row.split for row in session.rows[::2]] == [row.split for row in session.rows[1::2]]


def test_overlapping_and_empty_trials_are_mended_and_reported():
    trials = [[start, start + 3] for start in range(0, 36, 2)] + [[np.nan, 5], [7, 7]]
    session = prepare(timed(trials=trials))
    assert session.spans()[:2] == [(0, 2), (2, 4)]
    assert "17 of 20 trials overlap" in session.notes and "2 of 20 trials are left out" in session.notes


def test_a_few_short_trials_do_not_shorten_the_window():
    trials = [[start, start + (0.1 if start == 5 else 0.58)] for start in range(39)]
    session = prepare(timed(trials=trials))
    assert (session.session.window, len(session.rows)) == (29, 38)
    assert "1 of 39 trials are left out" in session.notes
    assert "Only its trials are used: 12 of 40 s" in prepare(timed(trials=trials[6:27])).notes


def test_trials_after_the_last_spike_are_not_silence():
    session = prepare(timed(trials=[[start, start + 1] for start in range(0, 80, 2)]))
    assert (
        session.spans()[-1] == (38, 39)
        and "19 of 40 trials are left out: no spikes were being recorded" in session.notes
    )


def test_a_pause_and_a_stray_spike_are_not_silence():
    times, units = make_spikes(100)
    kept = (times < 30) | (times > 60)
    session = prepare(
        {"s": {"spike_times": np.r_[times[kept], 90_000.5], "spike_units": np.r_[units[kept], 0]}}, whole=True
    )
    assert np.array(session.spans()) == pytest.approx(np.array([[0, 30], [60, 100], [90_000.5] * 2]), abs=0.05)
    assert "2 pause(s)" in session.notes


def test_a_few_long_intervals_are_split_into_blocks():
    session = prepare(timed(200, trials=[[0, 90], [100, 200]]))
    assert all(session.session.rows.values()) and not session.info["trials"]
    assert not any(start < 100 and end > 90 for start, end in session.spans())


def test_sessions_too_short_to_split_or_to_use_say_so():
    session = prepare({"s": numbered(30)})
    assert session.session.rows == {"train": 1, "val": 0, "test": 0} and "too short for a val split" in session.notes
    assert "Lower data.window" in refusal({"s": numbered(10, 20)}, window=1)


def test_min_rate_looks_at_the_training_split_alone():
    counts = np.ones((40, 20, 3), int)
    counts[:, :, 1] = 0
    for row in prepare({"s": counts}).rows:
        counts[round(row.start / 0.4), :, 1] = 0 if row.split == "train" else 9
    session = prepare({"s": {"counts": counts, "regions": ["a", "b", "unknown"]}}, min_rate=1)
    assert (session.info["unit_ids"], session.info["regions"]) == (["0", "2"], ["a", ""])
    assert session.info["file_unit_ids"] == ["0", "1", "2"] and session.counts.shape[1] == 2
    assert "Lower data.min_rate" in refusal({"s": counts}, min_rate=51)
