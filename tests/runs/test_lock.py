import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raytrain_neuro import InputError, RunError
from raytrain_neuro.runs import lock
from raytrain_neuro.runs.lock import LOCKS, RunLock


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.3)


def test_a_second_command_is_refused_until_the_first_has_ended(place):
    with RunLock(place) as first:
        with pytest.raises(InputError, match="being written by another command"), RunLock(place):
            pass
        first.check()
    with RunLock(place):
        assert len((place / LOCKS).files()) == 1
    assert not place.files()


def test_of_commands_that_start_together_no_two_hold_the_folder(place):
    def held_from_to(_):
        try:
            with RunLock(place):
                start = time.monotonic()
                time.sleep(0.5)
                return [(start, time.monotonic())]
        except InputError:
            return []

    with ThreadPoolExecutor(4) as pool:
        spans = sorted(span for spans in pool.map(held_from_to, range(8)) for span in spans)
    assert all(spans[number][1] <= spans[number + 1][0] for number in range(len(spans) - 1))


def test_a_lock_from_another_machine_expires(place, monkeypatch, caplog):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 2)
    (place / LOCKS / "elsewhere.1-77-abcdef01").write_bytes(b"")
    with RunLock(place):
        assert "elsewhere" not in str((place / LOCKS).files()) and "expires" in caplog.text


def test_a_killed_commands_lock_is_taken_at_once_on_its_machine(tmp_path, caplog):
    code = "from raytrain_neuro.runs.lock import *; RunLock(Storage.of(input())).__enter__(); os._exit(0)"
    subprocess.run([sys.executable, "-c", code], input=bytes(tmp_path), check=True)
    assert list((tmp_path / LOCKS).iterdir())
    with RunLock(lock.Storage.of(tmp_path)):
        assert not caplog.text


def test_a_command_that_was_frozen_past_its_lock_writes_no_more(place, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 2)
    with monkeypatch.context() as frozen:
        frozen.setattr(RunLock, "_keep_renewing", lambda self: None)
        first = RunLock(place).__enter__()
    with RunLock(place) as second:
        with pytest.raises(RunError, match="took"):
            first.check()
        first.release()
        second.check()
