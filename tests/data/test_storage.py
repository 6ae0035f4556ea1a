"""The same behaviour on a disk and on a real S3 server."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raytrain_neuro
from raytrain_neuro import InputError, api, load_run
from raytrain_neuro.data.storage import Storage, downloads
from tests.cluster.servers import SECRET
from tests.local_run import local_evaluation, local_run
from tests.loops import TOY, same_weights, tiny


@given(st.sampled_from(["s3", "gs"]), st.lists(st.text("ab -_*é", min_size=1), min_size=1, max_size=4))
def test_a_url_comes_back_as_it_was_given(scheme, parts):
    url = f"{scheme}://{'/'.join(parts)}"
    assert str(Storage.of(url)) == str(Storage.of(f"{url}/")) == str(Storage.of(url.replace("://", ":/"))) == url


@pytest.mark.parametrize("url", ["s3://id:hush@lab/run", "s3://id:hu/sh@lab/run", "s3://lab/run?secret_key=hush"])
def test_a_url_with_a_key_is_refused_without_repeating_it(url):
    with pytest.raises(InputError, match="environment") as refusal:
        Storage.of(url)
    assert "hu" not in str(refusal.value)


def test_files_are_written_listed_matched_and_deleted(place):
    for name in ("a/x.npz", "a/y é.csv.gz", "b/x.npz"):
        (place / name).write_bytes(name.encode())
    assert place.files() == ["a/x.npz", "a/y é.csv.gz", "b/x.npz"]
    assert (place / "a/y é.csv.gz").read_bytes() == "a/y é.csv.gz".encode()
    assert sorted(map(str, (place / "*/*.npz").glob())) == [f"{place}/a/x.npz", f"{place}/b/x.npz"]
    assert (place.download() / "b/x.npz").read_text() == "b/x.npz"
    for _ in range(2):
        (place / "b").delete()
    assert not (place.download() / "b/x.npz").exists() and not (place / "b/*").glob()
    with pytest.raises(FileNotFoundError):
        (place / "b/x.npz").read_bytes()


def test_a_write_that_fails_leaves_the_old_file(place):
    (place / "f").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), (place / "f").writing() as scratch:
        scratch.write_text("new"), 1 / 0
    assert place.files() == ["f"] and (place / "f").read_bytes() == b"old"


def forget_downloads():
    Storage.of(downloads() / "s3").delete()


def test_everything_that_takes_a_run_takes_a_url(s3, tmp_path):
    data, out = Storage.of(f"{s3.url}/recordings"), f"{s3.url}/runs/whole"
    for name in ("a", "b"):
        with (data / f"{name}.npz").writing() as file:
            np.savez(file, counts=np.random.default_rng(ord(name)).poisson(1, (20, 10, 4)), bin_size=0.02)
    assert [session["id"] for session in api.inspect(f"{data}/*.npz")["sessions"]] == ["a", "b"]
    local_run(out, tiny("mtm"), data=str(data), baselines=True)
    on_disk = local_run(tmp_path / "run", tiny("mtm"), data=data.download())
    forget_downloads()

    run = load_run(out)
    assert run.folder == out and run.record.data == [str(data)] and run.baselines
    assert run.history["val/bps"].equals(on_disk.history["val/bps"])
    assert same_weights(run.best_model().module.state_dict(), on_disk.best_model().module.state_dict())
    assert raytrain_neuro.report(out) == f"{out}/report.html"
    assert b"data is gone" not in run.files.report.read_bytes()
    for _ in range(2):
        assert raytrain_neuro.predict(out)[0] == f"{out}/predictions/a.npz"
    assert np.load((run.files.path / "predictions/a.npz").download())["rates"].size == 800
    assert local_evaluation(run, run.winner(), 1)[1].path == f"{out}/evaluation/summary.json"
    assert local_run(tmp_path / "tuned", None, kind="train", init_from=out, data=str(data)).record.init_from == out
    assert not any(SECRET.encode() in (run.files.path / name).read_bytes() for name in run.files.path.files())


def test_a_labs_own_code_is_imported_from_a_stored_run(s3):
    local_run(f"{s3.url}/runs/own", TOY)
    forget_downloads()
    assert load_run(f"{s3.url}/runs/own", trusted=True).best_model().heads


def test_a_message_names_the_url_and_not_our_copy(s3):
    Storage.of(f"{s3.url}/bad/cut.npz").write_bytes(b"PK\x03\x04")
    for name in ("cut.npz", "absent"):
        with pytest.raises(InputError, match=f"^{s3.url}/bad/{name}"):
            api.inspect(f"{s3.url}/bad/{name}")
    with pytest.raises(InputError, match=f"{s3.url}/bad holds no run"):
        load_run(f"{s3.url}/bad")


def test_a_large_file_is_read_in_parts(place, monkeypatch):
    monkeypatch.setattr("raytrain_neuro.data.storage.PART_BYTES", 1000)
    for name, content in {"large": np.random.default_rng(0).bytes(40_500), "empty": b""}.items():
        (place / name).write_bytes(content)
        assert (place / name).read_bytes() == (place / name).download().read_bytes() == content
    with pytest.raises(FileNotFoundError):
        (place / "missing").read_bytes()


@pytest.mark.parametrize("new", [b"a longer version", b"new"])
def test_an_object_that_is_replaced_while_it_is_read_is_never_cut_short(s3, monkeypatch, new):
    (file := Storage.of(f"{s3.url}/replaced")).write_bytes(b"the first")
    parts = Storage._parts

    def replacing(self, opened):
        if opened.size() == len(b"the first"):
            file.write_bytes(new)
        return parts(self, opened)

    monkeypatch.setattr(Storage, "_parts", replacing)
    assert file.read_bytes() == new
    file.write_bytes(b"the first")
    with pytest.raises(OSError, match="replaced while it was being read"):
        file.download()
