"""The expression language, and the units and derived targets that it chooses."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro import InputError, predict, read
from raytrain_neuro.data.spikes.expressions import Expression, Operand
from raytrain_neuro.data.spikes.selection import meeting
from tests.local_run import local_run
from tests.loops import tiny
from tests.spike_sessions import prepare, refusal

NUMBERS = {name: np.random.default_rng(seed).integers(-3, 4, 30) + 0.0 for seed, name in enumerate("abc")}
SUMS = st.recursive(
    st.sampled_from([*NUMBERS, "2", "0.5"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner) | inner.map("abs({})".format),
    max_leaves=5,
)
CONDITIONS = st.recursive(
    st.builds("a + {} {} {}".format, SUMS, st.sampled_from(["<", "<=", "==", "!=", ">"]), SUMS),
    lambda inner: st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or", "and not"]), inner),
    max_leaves=4,
)


def evaluated(text):
    return Expression(text, NUMBERS, lambda name: Operand(NUMBERS[name][:, None], name), "key").evaluate().values[:, 0]


@given(CONDITIONS)
def test_conditions_mean_what_they_do_in_python(text):
    rows = [dict(zip(NUMBERS, row, strict=True)) for row in zip(*NUMBERS.values(), strict=True)]
    assert evaluated(text).tolist() == [eval(text, {}, row) for row in rows]


PIECES = [*NUMBERS, *"()[],|=<-*/.'`:_{}@\\#\0é", "1", "**", " in ", " or ", "norm", "derivative", "lambda ", "_0", " "]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_text_gives_values_or_our_own_message(text):
    try:
        assert len(evaluated(text)) == 30
    except InputError as error:
        assert str(error).startswith("key")


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('true')",
        "a.real",
        "[x for x in a]",
        "a[abs]",
        "(" * 500 + "a" + ")" * 500,
        "-" * 900 + "a",
        "a+" * 2000,
    ],
)
def test_nothing_runs_as_code(text):
    with pytest.raises(InputError, match=r"^key"):
        evaluated(text)


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("stim type = face-happy|dot (large)", [0, 2]),
        ("(stim_type != no go) and size (deg) > 1", [2]),
        ("stim type = ''", [3]),
        ("stim type not in (face-happy, 'dot (large)', VISp2/3, NOT) or id < 0", [1]),
        ("not size (deg) > 1", [0]),
        ("size (deg) > 2 or id = 12345679", [1, 2]),
        ("norm(place) = 5 and place[0] < 4", [0]),
    ],
)
def test_names_and_values_as_files_have_them(condition, kept):
    table = pd.DataFrame({"stim type": ["face-happy", "no go", "dot (large)", None], "size (deg)": [1, 2, 3, np.nan]})
    table["id"], table["place"] = 12345678 + np.arange(4), [[3, 4], [4, 3], [0, 0], [1, 1]]
    assert np.flatnonzero(meeting(table, [condition], "trial", [])[0]).tolist() == kept


def session(**more):
    counts = np.random.default_rng(0).poisson(0.5, (60, 20, 6))
    return {"s": {"counts": counts, "regions": ["CA1", "V1", "CA1", "V1", "MOs", "V1"], **more}}


def test_units_are_chosen_by_any_column_and_predicted_from_the_whole_file(tmp_path):
    assert prepare(session(), unit_filter="region in [CA1, MOs] and id > 0").session.unit_ids == ["2", "4"]
    assert "no unit of any session has the value 'V2'" in refusal(session(), unit_filter="region = V1|V2")
    assert "region has the values CA1, MOs, V1" in refusal(session(), unit_filter="region = V2")
    run = local_run(tmp_path, tiny("mtm"), data=session(), overrides={"data.unit_filter": "region = V1"})
    with np.load(predict(run, data=session())[0]) as written:
        assert written["unit_ids"].tolist() == ["1", "3", "5"] and written["rates"].shape == (1200, 3)


def test_a_trials_target_may_compare_two_columns():
    left, right = np.random.default_rng(1).integers(0, 3, (2, 60))
    made = prepare(session(left=left, right=right), targets="sign(right - left)")
    assert made.info["targets"]["sign(right - left)"]["classes"] == [-1, 0, 1]
    assert [row.columns["sign(right - left)"] - 1 for row in made.rows] == np.sign(right - left).tolist()
    assert "Did you mean left?" in refusal(session(left=left, right=right), targets="right - lefft")


def test_derived_signals_of_real_recordings_agree_with_the_files_own(real_data):
    def derived(path, text):
        (recording,) = read(path, targets=text)
        return recording, recording.layout.targets[text]

    reaching, starts = next((real_data / "perich2018").glob("*.h5")), np.arange(100, 160, 0.02)
    recording, speed = derived(reaching, "norm(derivative(cursor/pos))")
    velocity = recording.signals["cursor/vel"].resample(starts, 0.02)
    assert np.corrcoef(speed.of_bins(starts, 0.02), np.linalg.norm(velocity, axis=1))[0, 1] > 0.99
    np.testing.assert_allclose(derived(reaching, "cursor/vel[1]")[1].of_bins(starts, 0.02), velocity[:, 1], atol=1e-6)
    assert derived(reaching, "angle(cursor/vel)")[1].target.kind == "angle"
    turning = derived(real_data / "head-direction", "derivative(ry)")[1]
    assert turning.target.kind == "continuous" and np.nanmax(np.abs(turning.values.values)) < 200  # A wrap gives 377.
    degrees = derived(real_data / "head-direction", "180 - ry * 180 / pi")[1].target
    assert (degrees.kind, degrees.period) == ("angle", pytest.approx(360))
    assert np.nanmax(np.abs(derived(real_data / "head-direction", "derivative(-2 * ry)")[1].values.values)) < 400


def test_no_derivative_is_taken_from_one_trial_into_the_next():
    ramps = np.arange(20)[:, None] * 0.02 + np.random.default_rng(0).normal(size=(60, 1, 2))
    slopes = np.array(
        [row.columns["derivative(pos)"] for row in prepare(session(pos=ramps), targets="derivative(pos)").rows]
    )
    assert np.isnan(slopes[:, [0, -1]]).all() and slopes[:, 1:-1] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("condition", "words"),
    [("left = -1 or 1", "has 1 by itself"), ("side not in [left]", "both a trial column and a value")],
)
def test_a_condition_that_reads_two_ways_is_refused(condition, words):
    with pytest.raises(InputError, match=words):
        meeting(pd.DataFrame({"side": ["left", "right"], "left": [-1, 0]}), [condition], "trial", [])
