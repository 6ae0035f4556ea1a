import tracemalloc

import anndata
import chardet
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from benchmarks.streaming_preparation import CELL_FORMATS, IMAGE_FORMATS, write_cells, write_images
from raytrain_neuro.data import spool
from raytrain_neuro.data.blocks import read_block
from raytrain_neuro.data.files import tables, text
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.cells.task import CellsTask
from raytrain_neuro.tasks.snn.task import SnnTask

COUNTS = np.random.default_rng(0).poisson(0.7, (40, 9)).astype(float)
COUNTS[[0, 7, 8, -1]] = COUNTS[:, 4] = 0
FORMS = [np.asarray, sparse.csr_matrix, sparse.csc_matrix]


@pytest.fixture
def small_chunks(monkeypatch):
    def use(values=20):
        monkeypatch.setattr(spool, "CHUNK_VALUES", values)
        monkeypatch.setattr(tables, "BLOCK_CHARACTERS", 8 * values)
        monkeypatch.setattr(text, "MAX_LINE", 1 << 16)

    return use


def prepare(task, data, folder, block_bytes=1000, **settings):
    folder.mkdir()
    config, writer = task.Config(data=settings), SessionWriter(folder, block_bytes=block_bytes)
    (source,) = task.sources(data, config)
    task.read(source, config, writer)
    return writer.close("session", "")


def blocks(folder):
    return {path.name: read_block(path) for path in folder.iterdir()}


def written(path, rows, width):
    (write_cells if path.name in CELL_FORMATS else write_images)(path, rows, width)
    return CellsTask if path.name in CELL_FORMATS else SnnTask


def saved(path, values, cells=range(40)):
    obs = pd.DataFrame(index=[f"cell{number}" for number in cells])
    anndata.AnnData(values, obs, pd.DataFrame(index=[f"{path.stem}{n}" for n in range(9)])).write_h5ad(path)
    return path


@pytest.mark.parametrize("name", CELL_FORMATS + IMAGE_FORMATS)
def test_small_chunks_give_the_same_blocks_and_leave_no_other_files(tmp_path, small_chunks, name):
    task = written(tmp_path / name, 200, 16)
    expected = prepare(task, [tmp_path / name], tmp_path / "one")
    small_chunks(50)
    assert prepare(task, [tmp_path / name], tmp_path / "many") == expected
    assert blocks(tmp_path / "many") == blocks(tmp_path / "one")
    assert set(blocks(tmp_path / "many")) == {block.file for split in expected.blocks.values() for block in split}


@pytest.mark.parametrize("name", CELL_FORMATS + IMAGE_FORMATS[:3])
def test_preparation_allocates_far_less_than_the_session(tmp_path, small_chunks, name):
    shape = (1500, 2000) if name in CELL_FORMATS else (20_000, 120) if name.endswith(".csv") else (4000, 3600)
    small_chunks(1 << 14)

    def traced(rows, folder):
        task = written(tmp_path / name, rows, shape[1])
        if name.endswith(".csv"):
            # Tables are slow to trace. One fraction makes this one's images float32, and so four times as large.
            with (tmp_path / name).open("a") as file:
                file.write("0" + ",0.5" * shape[1])
        tracemalloc.start()
        manifest = prepare(task, [tmp_path / name], tmp_path / folder, block_bytes=1 << 17)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, sum(block.bytes for split in manifest.blocks.values() for block in split)

    chardet.detect(b"caf\xe9")  # This loads its models, once.
    # pandas spends some memory on each column of a table, however few rows it has.
    fixed = traced(1400, "few")[0] if name.endswith(".csv") else 0
    peak, size = traced(shape[0], "all")
    assert peak - fixed < size / 3


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("last", [3, 0.5, -1, 2**31])
def test_paired_files_match_matrices_in_memory_whatever_the_last_chunk_holds(tmp_path, small_chunks, form, last):
    rna, order = COUNTS.copy(), np.random.default_rng(0).permutation(40)
    rna[-2, -1] = last
    paths = [saved(tmp_path / "a_atac.h5ad", form(COUNTS)), saved(tmp_path / "a_rna.h5ad", form(rna[order]), order)]
    given = {"atac": anndata.read_h5ad(paths[0]), "rna": anndata.read_h5ad(paths[1])[order.argsort()].copy()}
    expected = prepare(CellsTask, {"a": given}, tmp_path / "memory", layer="X")
    small_chunks()
    info = prepare(CellsTask, paths, tmp_path / "files", layer="X").session.info
    assert info == expected.session.info and blocks(tmp_path / "files") == blocks(tmp_path / "memory")
    assert (info["modalities"]["rna"]["counts"], info["modalities"]["rna"]["negative"]) == (last > 1, last < 0)


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize(
    ("part", "value", "cause"), [("data", np.nan, "NaN"), ("indices", 99, "damaged"), ("indptr", 1, "damaged")]
)
def test_a_fault_in_the_last_chunk_is_refused(tmp_path, small_chunks, form, part, value, cause):
    with h5py.File(path := saved(tmp_path / "a.h5ad", form(COUNTS)), "r+") as file:
        file["X"][part][-1] = value
    small_chunks()
    with pytest.raises(InputError, match=f"a.h5ad.*{cause}"):
        prepare(CellsTask, [path], tmp_path / "blocks", layer="X")


def test_a_tables_last_row_decides_its_type_and_is_named_if_bad(tmp_path, small_chunks):
    small_chunks()
    rows = "label,a,b,c\n" + "0,1,2,3\n1,4,5,6\n" * 20
    (path := tmp_path / "a.csv").write_text(rows + "1,4,5,0.5\n")
    prepare(SnnTask, [path], tmp_path / "good")
    pixels = [block["image"].chunk(0).values.to_numpy() for block in blocks(tmp_path / "good").values()]
    assert {part.dtype.name for part in pixels} == {"float32"} and sum(map(np.sum, pixels)) == 429.5
    path.write_text(rows + "1,4,5,\n")
    with pytest.raises(InputError, match="image 41 has a missing"):
        prepare(SnnTask, [path], tmp_path / "bad")
