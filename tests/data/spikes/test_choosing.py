"""Choosing trials, epochs and times, and being told what the defaults leave out."""

import numpy as np
import pytest

from raytrain_neuro import InputError, read
from tests.spike_files import make_spikes, new_nwb, reference_counts, write_nwb
from tests.spike_sessions import inspect, prepare, refusal

TIMES, UNITS = make_spikes(units=4)
STARTS = np.arange(0.5, 38, 2)


@pytest.fixture(scope="module")
def nwb(tmp_path_factory):
    file = new_nwb()
    for name in ("rewarded", "side", "contrast", "cue_time", "delay"):
        file.add_trial_column(name, name)
    for number, start in enumerate(STARTS):
        columns = {"rewarded": number % 2 == 0, "side": ["Left", "right", "none"][number % 3], "delay": 0.3}
        cue = start + 0.3137 if number else np.nan
        file.add_trial(start, start + 1.2, contrast=np.float32(number / 10), cue_time=cue, **columns)
    file.add_epoch(0.0, 10.0, ["sleep", "home"])
    file.add_epoch(10.0, 40.0, ["wake"])
    return write_nwb(tmp_path_factory.mktemp("choosing") / "s.nwb", TIMES, UNITS, file=file)


@pytest.mark.parametrize(
    ("conditions", "kept"),
    [
        ("rewarded", range(0, 19, 2)),
        ("rewarded = false", range(1, 19, 2)),
        ("side==left", range(0, 19, 3)),
        ("side != left|'none'", range(1, 19, 3)),
        ("contrast = 0.1|1.2|1.5|1", [1, 10, 12, 15]),
        (["contrast >= 1", "rewarded"], range(10, 19, 2)),
        ("contrast != delay", [*range(3), *range(4, 19)]),
        ("`contrast` = `delay`", [3]),
        ("cue_time > delay", range(1, 19)),
        ("cue_time != nan", range(1, 19)),
        ("side = none or (rewarded and 0.2 < contrast <= 0.6)", [2, 4, 5, 6, 8, 11, 14, 17]),
        ("side in [left, 'none'] and not contrast * 10 >= 4 + 0", [0, 2, 3]),
        (
            "abs(cue_time - start - 0.3137) < 1e-3 and Side not in [right]",
            [one for one in range(2, 19) if one % 3 != 1],
        ),
    ],
)
def test_trials_by_their_columns(nwb, conditions, kept):
    session = prepare(nwb, trial_filter=conditions, trial_columns=["contrast", "side"])
    assert [row.start for row in session.rows] == STARTS[list(kept)].tolist()
    assert [row.columns["contrast"] for row in session.rows] == pytest.approx(np.array(kept) / 10)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"trial_filter": "reward"}, "Did you mean rewarded?"),
        ({"trial_filter": "side = up"}, "has the values Left, none, right"),
        ({"trial_filter": "side"}, "isn't true or false"),
        ({"trial_filter": "side > 1"}, "needs a number for each row"),
        ({"trial_filter": "contrast > high"}, "isn't a number"),
        ({"trial_filter": "contrast != dealy"}, "Did you mean delay?"),
        ({"trial_filter": "side != lfet"}, "no trial of any session has the value 'lfet'"),
        ({"trial_filter": "side = left|rigth"}, "no trial of any session has the value 'rigth'"),
        ({"epochs": "awake"}, "Did you mean wake?"),
        ({"time_range": [50, 60]}, "was recorded from 0 to 40 s"),
        ({"align_to": "delay"}, "aren't times on the spikes' clock"),
    ],
)
def test_choices_that_cannot_be_met(nwb, settings, words):
    assert words in refusal(nwb, **settings)


def test_a_word_that_is_both_a_column_and_a_value_has_to_be_marked():
    side, left = np.resize(["left", "right"], 20), np.resize(["left", "left", "right", "right"], 20)
    data = {"s": {"counts": np.ones((20, 10, 3)), "side": side, "left": left}}
    assert "both a trial column and a value" in refusal(data, trial_filter="side = left")
    for condition, kept in (("side = `left`", side == left), ("side = 'left'", side == "left")):
        starts = [row.start for row in prepare(data, trial_filter=condition).rows]
        assert starts == pytest.approx(0.2 * np.flatnonzero(kept))


def test_a_value_needs_to_occur_in_only_one_session():
    results = {"a": ["hit"] * 20, "b": ["hit", "aborted"] * 10}
    data = {name: {"counts": np.full((20, 10, 3), len(set(one))), "result": one} for name, one in results.items()}
    sessions = inspect(data, trial_filter="result != aborted")["sessions"]
    assert [sum(session["windows"].values()) for session in sessions] == [20, 10]


def test_epochs_and_a_time_range(nwb):
    assert "data.epochs can pick: home, sleep, wake" in prepare(nwb).notes
    assert prepare(nwb, epochs="wake").spans()[0] == (10.5, 11.7)
    assert prepare(nwb, epochs="sleep", intervals="all", whole=True).spans() == [(0, 10)]
    assert prepare(nwb, epochs="wake", time_range=[5, 15], intervals="all", whole=True).spans() == [(10, 15)]


def test_windows_round_an_event(nwb):
    session = prepare(nwb, align_to="cue_time", align_window=[-0.5, 1.0], trial_columns="contrast")
    session.assert_holds(TIMES, UNITS)
    assert (session.session.window, len(session.rows), session.info["trials"]) == (75, 18, True)
    assert session.spans()[0] == (2.3137, 3.8137) and session.rows[0].columns["contrast"] == pytest.approx(0.1)
    assert "1 of 19 trials are left out: they have no cue_time" in session.notes


def test_binned_trials_are_aligned_on_their_own_clocks_and_never_reach_into_each_other():
    counts = reference_counts(TIMES, UNITS, 0, 2000, 4).reshape(20, 100, 4)
    go = np.r_[np.full(19, 0.507), 1.9]
    session = prepare({"s": {"counts": counts, "go": go}}, align_to="go", align_window=[-0.2, 0.4])
    np.testing.assert_array_equal([row.counts for row in session.rows], counts[:19, 15:45])


def test_a_recordings_bins_are_missing_where_a_unit_was_not_observed(tmp_path):
    spans = [[[0.0, 10.0], [15.0, 40.0]]] * 3 + [[[0.0, 5.0]]]
    (recording,) = read(write_nwb(tmp_path / "s.nwb", TIMES, UNITS, obs_intervals=spans))
    expected = reference_counts(TIMES, UNITS, 0, 2000, 4).astype(float)
    expected[500:750] = expected[250:, 3] = np.nan
    np.testing.assert_array_equal(recording.bin()[1], expected)
    with pytest.raises(InputError, match="signals adds to a task's batches"):
        read(tmp_path, signals="speed")


def test_the_defaults_use_all_of_a_files_training_split_and_say_what_lies_in_none(real_data):
    def windows(**settings):
        sessions = inspect(real_data / "perich2018", **settings)["sessions"]
        return sum(one["windows"]["train"] for one in sessions), " ".join(sessions[0]["warnings"])

    (now, said), (anew, _) = (windows(), windows(use_file_splits=False, intervals="all"))
    assert now == 632 and anew > now
    assert "(24%) lie in none of the file's splits. data.use_file_splits=false" in said and "of 193 trials" not in said
