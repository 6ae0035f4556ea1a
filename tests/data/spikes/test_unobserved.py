"""Units that were observed for only part of a session."""

import numpy as np
import pytest

from tests.spike_files import make_spikes, reference_counts, write_nwb
from tests.spike_sessions import inspect, prepare


def with_gaps(bins=4000, units=16):
    """Each unit lacks a different 5% of the time."""
    counts = np.random.default_rng(0).poisson(np.linspace(0.5, 4, units), (bins, units)).astype(float)
    for unit in range(units):
        counts[unit * bins // 20 : (unit + 1) * bins // 20, unit] = np.nan
    return counts


def joined(prepared, name):
    return np.concatenate([row.columns[name] for row in prepared.rows])


def bins_of(prepared):
    return np.concatenate([round(row.start / 0.02) + np.arange(len(row.counts)) for row in prepared.rows])


@pytest.mark.parametrize("shape", [(4000, 16), (80, 50, 16)])
def test_gaps_in_counts_are_masked_and_filled_and_cost_no_time(shape):
    counts = with_gaps()
    prepared = prepare({"day": counts.reshape(shape)}, masked=True)
    whole = prepare({"day": np.nan_to_num(counts).reshape(shape)}, masked=True)
    assert prepared.spans() == whole.spans()
    assert "observed" not in whole.session.columns
    real, observed = counts[bins_of(prepared)], joined(prepared, "observed").astype(bool)
    np.testing.assert_array_equal(observed, np.isfinite(real))
    np.testing.assert_array_equal(prepared.counts[observed], real[observed])
    draws = np.where(observed, np.nan, prepared.counts)
    np.testing.assert_allclose(np.nanmean(draws, axis=0), np.linspace(0.5, 4, 16), rtol=0.25)
    np.testing.assert_allclose(np.nanvar(draws, axis=0), np.linspace(0.5, 4, 16), rtol=0.4)
    assert inspect({"day": counts.reshape(shape)})["sessions"][0]["windows"] == prepared.session.windows


def test_held_out_counts_have_no_effect_on_the_draws():
    counts = with_gaps()
    first = prepare({"day": counts}, masked=True)
    for start, end in first.spans("val") + first.spans("test"):
        counts[round(start / 0.02) : round(end / 0.02)] += 9
    gaps = joined(first, "observed") == 0
    np.testing.assert_array_equal(prepare({"day": counts}, masked=True).counts[gaps], first.counts[gaps])


def test_obs_intervals_are_masked_too(tmp_path):
    times, units = make_spikes()
    own = [[[0.0, 4.0 * unit + 2.01], [4.0 * unit + 4, 40.0]] for unit in range(8)]
    prepared = prepare(write_nwb(tmp_path / "day.nwb", times, units, obs_intervals=own), masked=True)
    bins, observed = bins_of(prepared), joined(prepared, "observed").astype(bool)
    np.testing.assert_array_equal(~observed, bins[:, None] // 100 == 2 * np.arange(8) + 1)
    np.testing.assert_array_equal(prepared.counts[observed], reference_counts(times, units, 0, 2000, 8)[bins][observed])


def test_a_task_that_has_no_mask_gets_only_real_counts():
    counts = with_gaps()
    prepared = prepare({"day": counts})
    assert "observed" not in prepared.session.columns
    np.testing.assert_array_equal(prepared.counts, counts[bins_of(prepared)][:, [*map(int, prepared.info["unit_ids"])]])


def test_a_rate_is_of_the_time_in_which_the_unit_was_observed():
    counts = np.ones((4000, 4))
    counts[np.arange(4000) % 100 < 50, 0] = np.nan
    assert len(prepare({"day": counts}, masked=True, min_rate=49).info["unit_ids"]) == 4


@pytest.mark.parametrize(
    ("gap", "units", "end"),
    [(np.s_[200:, 2:], 2, 80), (np.s_[1000:, 1:], 16, 20), (np.s_[3990:, :8], 16, 79.8)],
    ids=["units seen briefly", "time with one unit", "a probe that stops a moment early"],
)
def test_what_was_hardly_observed_is_left_out_and_needs_no_mask(gap, units, end):
    counts = np.ones((4000, 16))
    counts[gap] = np.nan
    prepared = prepare({"day": counts}, masked=True, val_fraction=0, test_fraction=0)
    assert (len(prepared.info["unit_ids"]), prepared.spans()[-1][1]) == (units, end)
    assert "observed" not in prepared.session.columns
    assert "left out" in prepared.notes
