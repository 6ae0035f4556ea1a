import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro.data.files import tables
from tests.spike_files import make_spikes
from tests.spike_sessions import inspect, prepare, refusal, sources

TIMES, UNITS = make_spikes(5, units=3)
TIMES = TIMES + 998
REGIONS = np.array(["CA1", "Área 2, left", "Área 2, left"])


@pytest.fixture
def table(tmp_path):
    def save(content=None, name="s.csv", **columns):
        content = pd.DataFrame(columns).to_csv(index=False) if content is None else content
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@given(
    separator=st.sampled_from([",", ";", "\t", "|", ", "]),
    marks=st.sampled_from([".", ",", ".,", ",.", ", ", ".'"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([("time", "unit", "region", "", ""), (" Spike Time (s)", "ClusterID", "BRAIN_AREA")]),
    title=st.sampled_from([[], ["sep=;"], ["Spike times, by unit", "", ";;"]]),
    between=st.sampled_from([None, "", "# a comment, with; marks", "header"]),
    block=st.sampled_from([700, 1 << 22]),
    zipped=st.booleans(),
)
def test_a_table_reads_the_same_however_it_is_saved(
    tmp_path_factory, separator, marks, encoding, line_end, header, title, between, block, zipped
):
    def line(*cells):
        return separator.join(f'"{cell}"' if separator[0] in cell else cell for cell in cells)

    numbers = str.maketrans({".": marks[0], ",": marks[1:]})
    lines = [line(f"{t:,.10f}".translate(numbers), str(u), REGIONS[u]) for t, u in zip(TIMES, UNITS, strict=True)]
    if between is not None:
        lines.insert(90, line(*header) if between == "header" else between)
    content = line_end.join([*title, line(*header), *lines]).encode(encoding)
    path = tmp_path_factory.mktemp("table") / ("s.csv.gz" if zipped else "s.csv")
    path.write_bytes(gzip.compress(content) if zipped else content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "BLOCK_CHARACTERS", block)
        session = prepare(path, whole=True)
    session.assert_holds(TIMES, UNITS)
    assert (session.session.id, session.counts.sum(), session.info["regions"]) == ("s", len(TIMES), list(REGIONS))


def test_tables_from_numpy_r_and_pandas(tmp_path, table):
    np.savetxt(tmp_path / "numpy.txt", np.column_stack([TIMES, UNITS]), header="time unit")
    np.savetxt(tmp_path / "numpy.csv", np.column_stack([TIMES, UNITS]), header="time,unit", delimiter=",")
    rows = "".join(f'"{row}" {t} {u}\n' for row, (t, u) in enumerate(zip(TIMES, UNITS, strict=True), 1))
    frame = pd.DataFrame({"unit": pd.Categorical(UNITS), "time": pd.to_timedelta(TIMES, "s")})
    frame.sample(frac=1, random_state=0).to_parquet(tmp_path / "s.parquet")
    for path in (*tmp_path.iterdir(), table('"time" "unit"\n' + rows)):
        session = prepare(path)
        session.assert_holds(TIMES, UNITS)
        assert session.info["unit_ids"] == ["0", "1", "2"]


@pytest.mark.parametrize(("name", "ticks"), [("time_ms", 1e3), ("Time [µs]", 1e6), ("sample", 3e4), ("timeMs", 1e3)])
def test_the_header_can_give_the_time_unit(table, name, ticks):
    prepare(table(**{name: TIMES * ticks}, neuron=UNITS), sample_rate=30_000).assert_holds(TIMES, UNITS)


def test_a_session_column_makes_several_sessions_whatever_its_spelling(table):
    names = np.where(UNITS == 2, "Day 10", "Day 9").astype(object)
    regions = REGIONS[UNITS].astype(object)
    names[np.flatnonzero(UNITS == 2)[0]] = "day\u00a010."
    regions[np.flatnonzero(UNITS == 0)[:2]] = "ca1", ""
    path = table(session=names, time=TIMES, unit=UNITS, region=regions)
    path.write_text(path.read_text() + "Total,12.5,3,\n")
    first, second = inspect(path)["sessions"]
    assert (first["id"], first["regions"]) == ("Day 9", {"CA1": 1, REGIONS[1]: 1})
    assert (second["id"], second["spikes"]) == ("Day 10", np.sum(UNITS == 2))


def test_subjects_and_tetrodes_keep_equal_ids_apart(table):
    assert [s.id for s in sources(table(mouse=UNITS % 2, session=1, time=TIMES, unit=UNITS))] == ["0_1", "1_1"]
    session = prepare(table(tetrode=UNITS // 2, unit=UNITS % 2, time=TIMES))
    session.assert_holds(TIMES, UNITS)
    assert session.info["unit_ids"] == ["0/0", "0/1", "1/0"]


@pytest.mark.parametrize("own_clocks", [True, False])
def test_a_trial_column_keeps_trials_apart(table, own_clocks):
    times, units = make_spikes(20, rate=60)
    trial = np.floor(times).astype(int)
    session = prepare(table(trial=trial, time=times - (trial + 0.2) * own_clocks, unit=units))
    session.assert_holds(times, units)
    assert len(session.rows) >= 19 and session.info["trials"] and session.session.window >= 49


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("time;unit\n1,234;1\n2,345;1\n", "line 2: the column 'time' has '1,234', which may be thousands or decimals"),
        ("time;unit\n950;1\n1.234;1\n", "may be thousands or decimals"),
        ("time;unit\n0,5;1\n1.5;1\n", "line 3: the column 'time' has '1.5', but other cells use ','"),
        ("time,unit\n0,5,1\n1,5,1\n", "commas are both separators and decimal marks"),
        ("time,unit\n0.5,1\n\n03-Jan,1\n", "line 4: the column 'time' has '03-Jan', which isn't a number"),
        ("time,unit\n0.5,1\n,1\n", "data.drop_invalid_times"),
        ("time,unit\n0.5,1\n0.7\n", "line 3: has no unit"),
        ("time,unit\n0.5,1\n1e12,1\n", "can't be seconds"),
        ("time,unit\n0.5,1\n1e9,1\n", "30 days"),
        ("time,timestamp,unit\n0.5,1,1\n", "could each be the time"),
        ("time,unit,session\n0.5,1,a\n0.6,1,\n", "no session"),
        ("0.5,1\n0.7,2\n", "no header"),
        ("time,unit\n", "no spikes"),
        ("", "is empty"),
    ],
)
def test_ambiguous_and_bad_tables_name_the_cause(table, text, words):
    assert words in refusal(table(text))


def test_text_that_unpacks_without_end_is_refused(table):
    ten_gigabytes = gzip.compress(b"time,unit\n") + gzip.compress(b"\n" * 10**7) * 10**3
    assert "Unpack it first" in refusal(table(ten_gigabytes, "s.csv.gz"))
    assert "has a line of over" in refusal(table("time,unit\n" + "1" * 9_000_000))
