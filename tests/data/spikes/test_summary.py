import io
import json
import subprocess
import sys

import numpy as np
import pytest
from rich.console import Console

from raytrain_neuro.cli.terminal import show_inspection
from tests.spike_sessions import inspect, prepare, refusal


def shown(summary, **options):
    console = Console(file=io.StringIO(), no_color=True, **options)
    show_inspection(summary, console)
    return console.file.getvalue()


@pytest.mark.parametrize(
    ("name", "units", "spikes", "trials", "regions"),
    [
        ("nwb/sub-4_ses-4_ecephys+image.nwb", 35, 214_278, 0, {"hippocampus_right": 25, "amygdala_right": 10}),
        ("nwb/sub-Jenkins_ses-small_desc-test_ecephys.nwb", 107, 32_897, 100, {"PMd": 107}),
        ("phy-bombcell", 15, 94_565, 0, {}),
    ],
)
def test_real_files_give_their_published_counts(real_data, name, units, spikes, trials, regions):
    (found,) = inspect(real_data / name, sample_rate=30_000 if name == "phy-bombcell" else None)["sessions"]
    assert (found["units"], found["spikes"], found["trials"], found["regions"]) == (units, spikes, trials, regions)
    assert prepare(real_data / name, sample_rate=30_000, whole=True).counts.sum() == spikes


def test_real_steinmetz_sessions(real_data):
    sessions = inspect(real_data / "steinmetz2019")["sessions"]
    assert (len(sessions), *(sum(found[key] for found in sessions) for key in ("units", "trials"))) == (
        12,
        11_925,
        3495,
    )


def test_real_sorter_output_without_a_sample_rate_asks_for_it(real_data):
    assert "data.sample_rate" in refusal(real_data / "phy-bombcell")


def test_counts_describe_the_file_before_any_filter():
    counts = np.ones((20, 20, 3), int) * [1, 0, 2]
    summary = json.loads(json.dumps(inspect({"s": {"counts": counts, "regions": ["a", "b", "a"]}}, min_rate=1)))
    assert summary["sessions"][0] == {
        "subject": "",
        "signals": {},
        "trial_columns": [],
        "id": "s",
        "units": 3,
        "spikes": 1200,
        "seconds": 8.0,
        "trials": 20,
        "regions": {"a": 2, "b": 1},
        "kept_units": 2,
        "window": 0.4,
        "windows": {"train": 14, "val": 3, "test": 3},
        "variables": {"counts": {"role": "spikes"}},
        "unused": {},
        "warnings": ["data.min_rate leaves out 1 of 3 units."],
    }


def test_piped_output_is_one_plain_line_a_session():
    lines = shown(inspect({"a" * 90: np.ones((20, 20, 3), int)}), width=40).splitlines()
    assert (
        lines[0] == "a" * 90 + ": units 3, spikes 1,200, length 8.0 s, trials 20, window 0.4 s, train 14, val 3, test 3"
    )


@pytest.mark.parametrize("terminal", [False, True])
def test_names_stay_text(terminal):
    name = "[red]x[/b]:smile:\x1b]0;y\x07\n"
    text = shown(
        inspect({name: {"counts": np.ones((20, 20, 1), int), "regions": [name]}}), force_terminal=terminal, width=160
    )
    assert text.count("[red]x[/b]:smile:\\x1b]0;y\\x07") == 3 and "\x1b]" not in text


def test_inspect_needs_neither_ray_nor_torch():
    script = (
        "import sys, raytrain_neuro.cli.main\n"
        "from raytrain_neuro.data.spikes import SpikeDataConfig, inspect_sessions\n"
        "inspect_sessions([], SpikeDataConfig())\n"
        "assert not {'ray', 'torch', 'h5py'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_simulator_is_seeded_and_its_rates_explain_its_counts():
    assert len({session["units"] for session in inspect([])["sessions"]}) == 4
    session, again = (prepare([], sessions="simulated-1") for _ in range(2))
    np.testing.assert_array_equal(session.counts, again.counts)
    assert "simulated" in session.notes and len(set(session.info["regions"])) == 3
    rates = np.concatenate([row.columns["true_rates"] for row in session.rows])
    assert rates.dtype == np.float32
    assert np.mean((session.counts - rates) ** 2 / rates) == pytest.approx(1, abs=0.03)


def test_the_simulator_honours_the_bin_size_and_window():
    session = prepare([], sessions="simulated-1", bin_size=0.05, window=2)
    assert (session.session.window, session.rows[0].counts.shape) == (40, (40, 48))
