"""How often `predict` refuses the right units, or takes the wrong ones, in files that have no unit ids.

    python -m benchmarks.unit_matching RECORDINGS...

Training is the first four fifths of each recording, or else its first fifth, which tests change over time.
"""

import sys
from collections import defaultdict

import numpy as np

import raytrain_neuro
from raytrain_neuro.data.spikes import Profiler, are_other_units

BIN_SIZE, DRAWS = 0.2, 10


def profile(counts: np.ndarray) -> dict:
    profiler = Profiler(counts.shape[1], len(counts), BIN_SIZE, 1)
    profiler.add(counts)
    return dict(profiler.profile())


def main(paths: list[str]) -> None:
    random, sessions = np.random.default_rng(0), []
    for recording in raytrain_neuro.read(paths, bin_size=BIN_SIZE):
        counts = recording.bin()[1]
        sessions.append(counts[np.isfinite(counts).all(axis=1)])
    refused = defaultdict(list)
    for counts, size in [(counts, size) for counts in sessions for size in (None, 15) for _ in range(DRAWS)]:
        counts = counts[:, np.sort(random.permutation(counts.shape[1])[:size])]
        units, fifth = counts.shape[1], len(counts) // 5
        last, start = counts[-fifth:], random.integers(max(1, fifth - 50))
        others = [one for one in sessions if one.shape[1] >= units and one.shape[0] != len(counts)]
        cases = {
            "same units, last fifth": (counts[:-fifth], last),
            "same units, first fifth against last": (counts[:fifth], last),
            "same units, last fifth against first": (last, counts[:fifth]),
            "same units, 10 s": (counts[:-fifth], last[start : start + 50]),
            "same units, 1 s": (counts[:-fifth], last[start : start + 5]),
            "permuted columns": (counts[:-fifth], last[:, random.permutation(units)]),
            "columns shifted by one": (counts[:-fifth], np.roll(last, 1, axis=1)),
            "permuted columns, 10 s": (counts[:-fifth], last[start : start + 50, random.permutation(units)]),
        }
        if others:
            cases["another session"] = (counts[:-fifth], others[random.integers(len(others))][:, :units])
        for name, (trained, new) in cases.items():
            full, now = profile(trained), profile(new)
            for known, kept in (("", full), (", from rates alone", {"means": full["means"]})):
                refused[f"{name}, {size or 'all'} units{known}"].append(are_other_units(kept, now))
    for name, results in sorted(refused.items()):
        print(f"{name}: {sum(results)} of {len(results)} refused")


if __name__ == "__main__":
    main(sys.argv[1:])
