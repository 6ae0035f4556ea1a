"""Trials and signals reach the spikes' clock rightly, or a message says what is in doubt. Nothing else may happen."""

import shlex

import numpy as np
import pandas as pd
import pynwb
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import raytrain_neuro
from raytrain_neuro import InputError, read
from raytrain_neuro.cli.main import main
from raytrain_neuro.data.spikes import signals
from tests.behaviour_files import (
    FORMATS,
    STANDARDS,
    STARTS,
    TICKS,
    TIMES,
    TRIALS,
    UNITS,
    Saved,
    assert_follows,
    assert_trials,
    walk,
)
from tests.spike_files import SAMPLE_RATE, new_nwb, reference_counts, write_nwb
from tests.spike_sessions import inspect, prepare, refusal

SPIKES = {"spike_times": TIMES, "spike_units": UNITS}
CLOCK = np.arange(3600) / 30


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=20)
@given(
    saved=st.builds(
        dict,
        unit=st.sampled_from(list(TICKS)),
        named=st.booleans(),
        offset=st.sampled_from([0, 0, 0, 400, -50_000, -1.7e9]),
        rate=st.sampled_from([10, 30, 120]),
        seconds=st.sampled_from([120, 120, 50]),
        turned=st.booleans(),
        y_first=st.booleans(),
        code=st.sampled_from([None, None, -1, 0, 777, 1023, -9999, 1e10]),
    )
)
def test_a_read_gives_the_original_or_asks(tmp_path_factory, format, saved):
    saved = Saved(format, **saved)
    data, starts = saved.write(tmp_path_factory.mktemp("clock")), STARTS[saved.seconds - 1 > STARTS]
    stated = saved.named and format not in STANDARDS and (saved.unit != "samples" or format == "phy")
    plain = not saved.offset and (saved.unit == "s" or stated)
    for name, check, sure in (
        ("trials", lambda: assert_trials(read(data)[0]), plain),
        (
            saved.signal,
            lambda: assert_follows(read(data, intervals="all")[0].signals[saved.signal], starts=starts),
            plain and saved.code not in (0, 777),
        ),
    ):
        try:
            check()
        except InputError as error:
            assert not sure and f"{name}: " in str(error) and "data.variables" in str(error)
    clock = {"rate": SAMPLE_RATE} if saved.unit == "samples" else {"time_unit": saved.unit}
    clock["offset"] = saved.offset
    (recording,) = read(data, variables={"trials": clock, saved.signal: clock | {"missing": saved.code}})
    assert_trials(recording)
    assert_follows(recording.signals[saved.signal], starts=starts)


@pytest.mark.parametrize("format", FORMATS)
def test_the_printed_declaration_reads_the_same(tmp_path, capsys, format):
    saved = Saved(format, "s" if format in (*STANDARDS, "phy") else "ms", code=-1)
    data = saved.write(tmp_path)
    variables = raytrain_neuro.inspect(data)["variables"]
    assert variables[saved.signal]["time_unit"] == saved.unit and variables[saved.signal]["missing"] == [-1]
    assert inspect(data, variables=variables)["variables"] == variables
    assert_trials(recording := read(data, variables=variables)[0])
    assert_follows(recording.signals[saved.signal])
    if format != "dict":
        main(["inspect", str(data)])
        printed = capsys.readouterr().out
        _, argument = shlex.split(printed[printed.index("--set") : printed.index("}}'") + 3])
        assert yaml.safe_load(argument.partition("=")[2]) == variables
        assert not main(["inspect", str(data), "--set", argument])


@pytest.mark.parametrize("format", FORMATS)
def test_a_doubt_stops_only_what_uses_it(tmp_path, format):
    data = (saved := Saved(format, offset=-1.7e9)).write(tmp_path)
    (session,) = raytrain_neuro.inspect(data, plot=tmp_path / "plot.png")["sessions"]
    assert sum("never meet" in warning for warning in session["warnings"]) == 2
    assert session["variables"]["trials"]["offset"] is None and (tmp_path / "plot.png").stat().st_size > 10_000
    prepare(data, intervals="all").assert_holds(TIMES, UNITS)
    prepare(data, variables={"trials": {"role": "unused"}}).assert_holds(TIMES, UNITS)
    assert "trials: read as s, it runs from 1,700,000,000" in refusal(data)
    assert "never meet" in refusal(data, intervals="all", targets=saved.signal)


def test_a_declaration_that_fits_nothing_is_refused(tmp_path):
    data = Saved("csv").write(tmp_path)
    for variables, words in (
        ({"positon": {"offset": 1}}, "names 'positon', which no session has"),
        ({"position": {"columns": ["x", "w"]}}, "has no column 'w'"),
        ({"trials": {"period": 360, "role": "trials"}}, "a period, which the role trials doesn't have"),
        ({"trials": {"start": "begin"}}, "has no column 'begin'"),
    ):
        with pytest.raises(InputError, match=words):
            read(data, variables=variables)


def test_sessions_have_offsets_of_their_own():
    def session(offset, seed):
        spikes = {"spike_times": np.sort(np.random.default_rng(seed).uniform(0, 120, 900)), "spike_units": UNITS[:900]}
        return spikes | {"position": walk(CLOCK), "position_timestamps": CLOCK + offset}

    variables = {"position": {"offset": -7}, "b:position": {"offset": -900}}
    for recording in read({"a": session(7, 0), "b": session(900, 1)}, variables=variables):
        assert_follows(recording.signals["position"])


@pytest.mark.parametrize("rate", [0.02, 50_000.0])
def test_a_rate_that_is_a_step_or_in_another_unit_is_asked_about(tmp_path, rate):
    (file := new_nwb()).add_acquisition(
        pynwb.TimeSeries(name="p", data=walk(np.arange(6000) / 50), rate=rate, unit="m")
    )
    path = write_nwb(tmp_path / "s.nwb", TIMES, UNITS, file=file)
    assert "rate: HZ" in refusal(path, signals="p")
    assert_follows(read(path, variables={"p": {"rate": 50}})[0].signals["p"])


@pytest.mark.parametrize("stamps", [100 + np.arange(6000) * 0.02, 100_010 + np.arange(6000) * 20.0])
def test_counts_with_a_clock_of_their_own(stamps):
    arrays = {"counts": reference_counts(TIMES, UNITS, 0, 6000, 3), "timestamps": stamps, "trials": 100 + TRIALS}
    (recording,) = read({"s": arrays | {"position": walk(CLOCK), "position_timestamps": 100 + CLOCK}})
    assert_trials(recording)
    assert_follows(recording.signals["position"])
    assert "aren't 0.02 s apart" in refusal({"s": arrays | {"timestamps": stamps + 50 * (np.arange(6000) > 99)}})


def test_durations_and_dates_are_times(tmp_path):
    durations = pd.to_timedelta(CLOCK, "s")
    for extra in (
        {"position": walk(CLOCK), "position_timestamps": durations.values},
        {"position": pd.DataFrame(walk(CLOCK), durations)},
        {"position": pd.DataFrame(walk(CLOCK), columns=["x", "y"]).assign(time_ms=1000 * CLOCK)},
    ):
        assert_follows(read({"s": SPIKES | extra})[0].signals["position"])
    data = Saved("parquet").write(tmp_path)
    dated = pd.DataFrame(walk(CLOCK), columns=["x", "y"]).assign(at=pd.Timestamp(10**9, unit="s", tz="UTC") + durations)
    dated.rename(columns={"at": "time"}).to_parquet(tmp_path / "s_position.parquet")
    assert "never meet" in refusal(data, signals="position")
    assert_follows(read(data, variables={"position": {"offset": -1e9}})[0].signals["position"])


@pytest.mark.parametrize(("edges", "cue"), [("_ms", ""), ("", "_ms"), ("_ms", "_s"), ("_samples", "")])
def test_an_event_is_in_the_unit_of_its_name_or_its_table(tmp_path, edges, cue):
    data, ticks = Saved("phy").write(tmp_path), [TICKS[one[1:] or "s"] for one in (edges, cue or edges)]
    table = pd.DataFrame(TRIALS * ticks[0], columns=[f"start{edges}", f"end{edges}"])
    table.assign(**{f"cue{cue}": (TRIALS[:, 0] + 0.3) * ticks[1]}).to_csv(tmp_path / "s_trials.csv")
    np.testing.assert_allclose(read(data, align_to=f"cue{cue}")[0].windows[:, 0], TRIALS[:, 0] + 0.3)


@pytest.mark.parametrize("format", ["npz", "nwb", "alf"])
@pytest.mark.parametrize("rate", [7, 500])
def test_a_signal_read_in_blocks_equals_one_read_whole(tmp_path, monkeypatch, format, rate):
    data = (saved := Saved(format, rate=rate, code=-1)).write(tmp_path)
    starts = np.random.default_rng(0).permutation(np.arange(-1, 121, 0.02))
    whole = read(data)[0].signals[saved.signal].resample(starts, 0.02)
    monkeypatch.setattr(signals, "WHOLE_VALUES", 0), monkeypatch.setattr(signals, "BLOCK_VALUES", 1400)
    np.testing.assert_allclose(read(data)[0].signals[saved.signal].resample(starts, 0.02), whole)


@pytest.mark.parametrize("format", ["npz", "csv", "parquet", "alf"])
def test_too_many_trials_are_refused_by_their_number(tmp_path, monkeypatch, format):
    data = Saved(format).write(tmp_path)
    monkeypatch.setattr("raytrain_neuro.data.spikes.contents.MAX_INTERVALS", len(TRIALS) - 1)
    with pytest.raises(InputError, match="39 rows"):
        read(data)
