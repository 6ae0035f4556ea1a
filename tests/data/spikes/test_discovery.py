import shutil

import numpy as np
import pytest

from raytrain_neuro import InputError
from tests.spike_files import make_spikes, write_every_format, write_phy
from tests.spike_sessions import inspect, prepare, refusal, sources

IDS = ["arrays", "bench_session", "brainset_session", "columns", "commas", "curated", "ibl", "latents", "tabs", "units"]


@pytest.fixture(scope="module")
def every_format(tmp_path_factory):
    pytest.importorskip("torch_brain")
    folder = tmp_path_factory.mktemp("formats")
    return folder, write_every_format(folder)


def save(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, counts=np.ones((10, 10, 2), int), bin_size=0.02)
    return path


def ids(data, **settings):
    return [source.id for source in sources(data, **settings)]


def test_every_format_holds_the_same_spikes_and_nothing_is_written_beside_them(every_format):
    folder, paths = every_format
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    for path in paths:
        session = prepare(path, file_bin_size=0.02)
        session.assert_holds(*make_spikes())
        assert all(session.session.rows.values())
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_folder_a_glob_and_their_mix_find_each_session_once(every_format):
    folder, paths = every_format
    for data in (folder, folder / "*", folder / "**" / "*", paths, [folder, *paths]):
        assert sorted(ids(data, file_bin_size=0.02)) == IDS


def test_a_moved_folder_keeps_its_ids_and_digests(every_format, tmp_path):
    moved = shutil.copytree(every_format[0], tmp_path / "moved [copy]")
    old, new = (
        {s.id: s.digest() for s in sources(data, file_bin_size=0.02)} for data in (every_format[0], moved / "*")
    )
    assert old == new and len(set(old.values())) == len(IDS)


def test_every_truncated_binary_file_is_refused_before_reading(every_format, tmp_path):
    for path in every_format[1]:
        if path.suffix not in (".csv", ".tsv"):
            copy = (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / path.name)
            victim = next(copy.glob("spike*times.npy")) if path.is_dir() else copy
            victim.write_bytes(victim.read_bytes()[: victim.stat().st_size // 2])
            with pytest.raises(InputError, match="truncated") as caught:
                sources(copy, file_bin_size=0.02)
            assert str(copy) in str(caught.value)


def test_one_bad_file_stops_the_run_unless_skipped_or_not_picked(tmp_path, caplog):
    save(tmp_path / "good.npz")
    (tmp_path / "bad.npz").write_bytes(b"PK junk")
    message = refusal(tmp_path)
    assert "bad.npz" in message and "data.skip_bad_files" in message
    assert ids(tmp_path, skip_bad_files=True) == ["good"] and "bad.npz" in caplog.text
    assert ids(tmp_path, sessions="good") == ["good"]


def test_inspect_reports_a_file_that_proves_bad_only_when_read(tmp_path):
    save(tmp_path / "good.npz")
    np.savez(tmp_path / "rates.npz", counts=np.full((9, 9, 2), 0.5), bin_size=0.02)
    summary = inspect(tmp_path, skip_bad_files=True)
    assert [session["id"] for session in summary["sessions"]] == ["good"] and "rates.npz" in summary["warnings"][0]


def test_other_files_in_a_folder_are_passed_over_but_not_when_named(tmp_path):
    save(tmp_path / "deep" / "good.npz")
    for name in ("behaviour.csv", "._good.npz", "README.txt", "notes.md", "raw.bin"):
        (tmp_path / name).write_text("trial,choice\n1,left\n")
    save(tmp_path / "runs" / "first" / "good.npz").with_name("run.json").touch()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    (warning,) = inspect(tmp_path)["warnings"]
    assert "behaviour.csv" in warning
    assert "time and a unit column" in refusal([tmp_path / "deep", tmp_path / "behaviour.csv"])


def test_two_sessions_with_one_id_are_both_named(tmp_path):
    first, second = save(tmp_path / "a" / "day1.npz"), save(tmp_path / "b" / "day1.npz")
    message = refusal(tmp_path)
    assert str(first) in message and str(second) in message


def test_sorter_folders_take_their_session_s_name(tmp_path):
    for day in ("day1", "day2"):
        write_phy(tmp_path / day / "kilosort4" / "sorter_output", *make_spikes(2))
    assert ids(tmp_path) == ["day1_kilosort4_sorter_output", "day2_kilosort4_sorter_output"]


def test_sessions_are_picked_by_name_or_pattern(tmp_path):
    for name in ("cori_1", "cori_2", "hench_1"):
        save(tmp_path / f"{name}.npz")
    assert ids(tmp_path, sessions=["cori*"]) == ["cori_1", "cori_2"]
    assert "Did you mean hench_1?" in refusal([tmp_path], sessions=["hench1"])


def test_paths_with_nothing_to_read(tmp_path):
    assert "no such file" in refusal(tmp_path / "missing")
    assert "no file matches" in refusal(tmp_path / "*.nwb")
    assert "no spike recording" in refusal(tmp_path)
    (tmp_path / "annexed.nwb").symlink_to(tmp_path / "nowhere")
    assert "broken link" in refusal(tmp_path / "annexed.nwb")
    (tmp_path / "pointer.nwb").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(tmp_path / "pointer.nwb")
