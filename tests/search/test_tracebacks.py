import traceback

import pytest

from raytrain_neuro import RunError
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.search.tracebacks import PACKAGE, Failures, own_frames, with_source

FAULT, ODD = {"cause": "KeyError: 'lr'", "traceback": "here"}, {"cause": "ValueError: odd", "traceback": "there"}


def watched(*trials):
    """The error after these trials, if it has ended the search, and the notices."""
    records, notices = {}, []
    failures = Failures(records, notices.append)
    for number, fields in enumerate(trials):
        records[number] = TrialRecord(number=number, params={}, **{"status": "failed", **fields})
        if records[number].finished:
            failures.ended(records[number])
    return failures, notices


@pytest.mark.parametrize(
    "trials",
    [
        [FAULT],
        [ODD] * 3,
        [{"cause": "The metric loss was never reported."}],
        [{"status": "pruned", "steps": 2}, FAULT | {"steps": 4}],
    ],
)
def test_an_error_that_no_trial_gets_past_ends_the_search(trials):
    failures, notices = watched(*trials)
    assert not notices and not watched(*trials[:-1])[0].fatal
    with pytest.raises(RunError, match=trials[-1]["cause"]):
        failures.raise_any()


@pytest.mark.parametrize("good", [{"status": "completed"}, {"status": "running", "steps": 1}])
def test_an_error_of_some_values_is_shown_once(good):
    failures, notices = watched(ODD, good, ODD, ODD, ODD)
    failures.raise_any()
    assert notices == ["Trial 0 failed: ValueError: odd\nTraceback (most recent call last):\nthere"]


def test_a_short_search_in_which_all_fail_has_the_traceback():
    with pytest.raises(RunError, match="there"):
        watched(ODD, ODD)[0].raise_any()


def test_only_the_labs_frames_are_shown_with_their_source():
    files = ["ray.py", f"{PACKAGE}/worker.py", __file__, f"{PACKAGE}/api.py"]
    frames = own_frames([traceback.FrameSummary(file, 1, "f", line="") for file in files])
    assert with_source(frames) == f'  File "{__file__}", line 1, in f\n    import traceback\n'


def test_a_tasks_error_is_shown_and_ends_no_search():
    record, notices = TrialRecord(number=0, params={}, status="failed", **FAULT), []
    (failures := Failures({0: record}, notices.append, may_end=False)).ended(record)
    failures.raise_any()
    assert len(notices) == 1 and notices[0].endswith("here")
