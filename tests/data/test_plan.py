from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro.data.plan import Extent, Planner, assign_sessions, shard, tile

SCHEDULES = ["shuffled", "round_robin", "longest", "shortest", "sequential"]
sizes = st.lists(st.integers(0, 30), min_size=1, max_size=5)


def planner(rows, batch_size=4, **options):
    return Planner([Extent(np.ones(count, np.int64), 1) for count in rows], batch_size, **options)


def samples(steps):
    return [(piece.session, int(row)) for step in steps for piece in step for row in piece.rows]


def order(steps):
    return [piece.session for step in steps for piece in step]


@given(
    sizes,
    st.integers(1, 9),
    st.sampled_from(["shuffled", "round_robin", "sequential"]),
    st.sampled_from([1, 3, "round"]),
)
def test_every_sample_is_used_once(rows, batch_size, schedule, per_step):
    steps = planner(rows, batch_size, schedule=schedule, batches_per_step=per_step).epoch(2)
    assert sorted(samples(steps)) == [(s, row) for s, count in enumerate(rows) for row in range(count)]


@given(sizes, st.sampled_from(SCHEDULES), st.booleans(), st.integers(0, 9))
def test_a_plan_depends_only_on_seed_and_epoch_and_keeps_its_length(rows, schedule, drop_last, seed):
    first, second = (planner(rows, schedule=schedule, drop_last=drop_last, seed=seed) for _ in range(2))
    assert len({len(first.epoch(epoch)) for epoch in range(4)}) == 1
    assert samples(first.epoch(3)) == samples(second.epoch(3))


def test_epochs_and_seeds_shuffle_differently():
    plans = [samples(planner([30, 30], seed=seed).epoch(epoch)) for seed, epoch in [(0, 0), (0, 1), (1, 0)]]
    assert plans[0] != plans[1] and plans[0] != plans[2]


@pytest.mark.parametrize(
    ("schedule", "batches"), [("longest", [5, 5, 0, 5]), ("shortest", [1, 1, 0, 1]), ("round_robin", [5, 2, 0, 1])]
)
def test_rounds_hold_each_session_once_and_pass_over_an_empty_one(schedule, batches):
    steps = planner([20, 7, 0, 3], schedule=schedule, batches_per_step="round").epoch(0)
    assert [order(steps).count(session) for session in range(4)] == batches
    assert all(len({piece.session for piece in step}) == len(step) for step in steps)


def test_longest_uses_up_a_short_session_before_it_starts_again():
    used = Counter(row for session, row in samples(planner([16, 8], schedule="longest").epoch(0)) if session == 1)
    assert used == dict.fromkeys(range(8), 2)


def test_sequential_takes_one_session_after_another():
    assert order(planner([8, 4, 8], schedule="sequential").epoch(0)) == [0, 0, 1, 2, 2]


@given(st.integers(1, 60), st.integers(1, 9), st.booleans())
def test_even_batches_hold_the_same_samples_and_differ_by_at_most_one(count, batch_size, drop_last):
    usual, even = (planner([count], batch_size, drop_last=drop_last, even_batches=on).epoch(1) for on in (False, True))
    assert samples(even) == samples(usual) and len(even) == len(usual)
    lengths = [len(piece) for (piece,) in even]
    assert max(lengths) <= min(batch_size, min(lengths) + 1)


def test_drop_last_keeps_a_session_smaller_than_a_batch():
    steps = planner([10, 3], drop_last=True, schedule="sequential").epoch(0)
    assert [len(step[0]) for step in steps] == [4, 4, 3]


@given(st.lists(st.integers(1, 90), min_size=1, max_size=6), st.integers(1, 25), st.integers(0, 5))
def test_training_windows_lie_inside_their_rows_without_overlap(lengths, window, epoch):
    steps = Planner([Extent(np.array(lengths), window)], 3).epoch(epoch)
    bins = [
        (row, b) for (p,) in steps for row, at in zip(p.rows, p.offsets, strict=True) for b in range(at, at + window)
    ]
    assert len(set(bins)) == len(bins)
    assert all(0 <= b < lengths[row] for row, b in bins)
    assert {row for row, _ in bins} == {row for row, length in enumerate(lengths) if length >= window}


def test_offsets_are_fresh_each_epoch_even_when_windows_fit_exactly():
    plan = Planner([Extent(np.array([100]), 10)], 64)
    assert len({int(plan.epoch(epoch)[0][0].offsets.min()) for epoch in range(20)}) > 4


def test_exam_windows_are_in_sequence_and_can_cover_the_end():
    extent = Extent(np.array([25, 4, 10]), 10)
    assert [part.tolist() for part in tile(extent)] == [[0, 0, 2], [0, 10, 0]]
    assert [part.tolist() for part in tile(extent, cover=True)] == [[0, 0, 0, 2], [0, 10, 15, 0]]


@given(sizes, st.integers(2, 5))
def test_an_owner_gets_all_of_its_sessions_batches_and_no_others(rows, ranks):
    owners = assign_sessions(rows, ranks) or [session % ranks for session in range(len(rows))]
    for step in planner(rows, 5, batches_per_step="round").epoch(0):
        shards = [shard(step, rank, ranks, owners) for rank in range(ranks)]
        assert sorted(samples(shards)) == sorted(samples([step]))
        assert all(owners[piece.session] == rank for rank, mine in enumerate(shards) for piece in mine)


def test_sessions_are_owned_only_where_that_keeps_every_rank_busy():
    assert assign_sessions([5, 1, 4, 2], 2) == [0, 0, 1, 1]
    assert assign_sessions([5, 5], 3) is assign_sessions([100, 1, 1], 2) is None


@given(sizes, st.integers(1, 7))
def test_ranks_share_out_a_whole_step_evenly(rows, ranks):
    for step in planner(rows, 5, batches_per_step=2).epoch(0):
        shares = [shard(step, rank, ranks) for rank in range(ranks)]
        assert samples(shares) == samples([step])
        loads = [sum(map(len, mine)) for mine in shares]
        assert max(loads) - min(loads) <= 1
