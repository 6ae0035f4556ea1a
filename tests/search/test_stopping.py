import signal
import subprocess
import sys
import time

import pytest

from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.search import progress
from raytrain_neuro.search.stopping import OutOfTime, Stop
from raytrain_neuro.training.config import TRAINING_LOSS


def test_the_deadline_interrupts_any_wait():
    with pytest.raises(OutOfTime), Stop(time.monotonic(), 0.1).catching_signals(patiently=False):
        time.sleep(500)


def test_it_is_not_taken_for_ctrl_c_when_a_library_hides_its_kind():
    with pytest.raises(KeyboardInterrupt) as raised, Stop(time.monotonic(), 0.1).catching_signals(patiently=False):
        try:
            time.sleep(500)
        except OutOfTime:
            raise KeyboardInterrupt from None
    assert raised.type is OutOfTime


def test_but_running_trials_are_only_asked_to_stop():
    stop = Stop(time.monotonic(), 0.4)
    with stop.catching_signals(patiently=False), stop.catching_signals(patiently=True):
        time.sleep(0.6)
    assert stop() and not stop.signal


def test_a_program_that_ignores_a_signal_is_ended_with_the_message(tmp_path):
    code = """if True:
        import signal, sys, time
        from raytrain_neuro.search import stopping
        stopping.EXIT_SECONDS = 0.1
        stopping.exit_when_stuck(None)
        signal.signal(signal.SIGTERM, lambda *_: None)
        with stopping.on_abrupt_end("To go on: $(it) %s", [sys.argv[1]]):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(500)"""
    (tmp_path / "copies").mkdir()
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "copies"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + signal.SIGTERM, "To go on: $(it) %s\n")
    assert not (tmp_path / "copies").exists()


def test_no_wait_is_silent(capsys):
    shown = progress.PlainProgress()
    shown.doing("starting Ray")
    shown.remind(75)
    shown.begin(progress.SearchStatus(TRAINING_LOSS, 1, [], 40))
    shown.trial(TrialRecord(number=0, params={}, epochs=10, progress=0.25, seconds=30))
    shown.remind(3700)
    assert capsys.readouterr().out.splitlines() == [
        "[1:15] Still starting Ray.",
        "[1:01:40] 0/1 trials done; trial 0 at epoch 10/40; about 1:30 left.",
    ]
