import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro.data import spool
from raytrain_neuro.data.spikes import binning, intervals
from tests.spike_files import SAMPLE_RATE, make_spikes, reference_counts
from tests.spike_sessions import prepare


@given(
    seed=st.integers(0, 1000),
    bin_samples=st.sampled_from([30, 150, 600, 1000]),
    clock=st.sampled_from([0, 17, 1_234_567, 30_000 * 86_400]),
    rows=st.lists(st.tuples(st.integers(0, 50), st.integers(1, 40)), min_size=1, max_size=6),
    chunk=st.integers(20, 500),
)
def test_binning_is_exact_for_any_order_chunking_and_clock(seed, bin_samples, clock, rows, chunk):
    gaps, bins = np.array(rows).T
    starts = clock + np.cumsum(gaps + bins * bin_samples) - bins * bin_samples
    random = np.random.default_rng(seed)
    on_edges = random.choice(starts, 300) + random.integers(-1, 42, 300) * bin_samples
    times = (on_edges + random.integers(-1, 2, 300)) / SAMPLE_RATE
    units, bin_size = random.integers(0, 3, 300), bin_samples / SAMPLE_RATE
    chunks = [(times[at : at + chunk], units[at : at + chunk]) for at in range(0, 300, chunk)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(binning, "RUN_SPIKES", 50)
        patch.setattr(binning, "CHUNK_COUNTS", 40)
        patch.setattr(spool, "MEMORY_BYTES", 100)
        found = list(binning.bin_rows(chunks, 3, starts / SAMPLE_RATE, bins, bin_size))
    for counts, start, length in zip(found, starts / SAMPLE_RATE, bins, strict=True):
        np.testing.assert_array_equal(counts, reference_counts(times, units, start, length, 3, bin_size))


def test_cells_past_32_bits_land_in_the_right_place(monkeypatch):
    monkeypatch.setattr(binning, "narrow", lambda counts: counts)
    cells = [5, 2**32 - 1, 2**32 + 5]
    chunks = binning._chunks([np.array(cells)], 2**32 // 1000 + 10, 1000, None)
    size, found = binning.CHUNK_COUNTS // 1000 * 1000, []
    for number, chunk in enumerate(chunks):
        if number in {cell // size for cell in cells}:
            found += (number * size + np.flatnonzero(chunk)).tolist()
    assert found == cells


def test_a_span_holds_its_whole_bins():
    assert intervals.whole_bins(np.array([[0, 0.58], [0.1, 0.68], [0, 0.579]]), 0.02).tolist() == [29, 29, 28]


@pytest.mark.parametrize(("burst", "dtype"), [(255, np.uint8), (256, np.uint16), (70_000, np.uint32)])
def test_large_counts_survive_in_the_smallest_type(burst, dtype):
    times = np.r_[0.001, np.full(burst, 1.01), 1.99]
    counts = prepare({"s": {"spike_times": times, "spike_units": np.zeros(len(times), int)}}, whole=True).counts
    assert (counts[50, 0], counts.sum(), counts.dtype) == (burst, burst + 2, dtype)


def test_joining_bins_does_not_overflow():
    counts = np.full((4, 10, 2), 200, np.uint8)
    assert (prepare({"s": {"counts": counts, "bin_size": 0.01}}).counts == 400).all()


def test_a_clock_that_counts_from_1970_bins_like_any_other():
    times, units = make_spikes()
    early, late = (
        prepare({"s": {"spike_times": times + zero, "spike_units": units}}, whole=True) for zero in (9, 1.7e9)
    )
    np.testing.assert_array_equal(early.counts, late.counts)


def test_memory_does_not_grow_with_the_recording(monkeypatch):
    monkeypatch.setattr(binning, "RUN_SPIKES", 50_000)
    monkeypatch.setattr(binning, "CHUNK_COUNTS", 100_000)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 100_000)

    def peak(minutes):
        random = np.random.default_rng(0)
        chunks = ((random.uniform(0, 60 * minutes, 50_000), random.integers(0, 50, 50_000)) for _ in range(minutes))
        tracemalloc.start()
        rows = binning.bin_rows(chunks, 50, np.arange(minutes) * 60.0, np.full(minutes, 3000), 0.02)
        assert sum(int(row.sum()) for row in rows) == 50_000 * minutes
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(30) < 1.2 * peak(3)


SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=8)


@given(SPANS, SPANS)
def test_interval_arithmetic_agrees_with_sets(first, second):
    def points(spans):
        return {point for start, end in spans for point in range(int(start), int(end))}

    a, b = (intervals.merge(np.array(spans, float).reshape(-1, 2)) for spans in (first, second))
    assert points(a) == points(first) and intervals.duration(a) == len(points(first))
    assert points(intervals.intersect(a, b)) == points(first) & points(second)
    assert points(intervals.subtract(a, b)) == points(first) - points(second)
