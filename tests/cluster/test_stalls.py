from types import SimpleNamespace

import pytest

from raytrain_neuro.cluster import stalls


def first_stall(monkeypatch, limit, place, cpu_share):
    """In seconds of a simulated hour."""
    watch = stalls.StallWatch(limit)
    for now in range(3600):
        monkeypatch.setattr(stalls, "time", SimpleNamespace(monotonic=lambda now=now: now))
        monkeypatch.setattr(stalls, "_cpu_seconds", lambda now=now: cpu_share * now)
        if watch.cause(place(now)):
            return now
    return None


@pytest.mark.parametrize(
    ("limit", "place", "cpu_share", "expected"),
    [
        (None, lambda now: 1, 0.01, 601),
        (None, lambda now: 1, 0.9, None),
        (None, lambda now: now // 500, 0.0, None),
        (None, lambda now: None, 0.0, None),
        (30, lambda now: 1, 0.9, 31),
        (30, lambda now: min(now, 100), 0.9, 131),
    ],
)
def test_when_a_trial_has_stalled(monkeypatch, limit, place, cpu_share, expected):
    assert first_stall(monkeypatch, limit, place, cpu_share) == expected
