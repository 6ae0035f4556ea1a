import gzip
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import io, sparse

from raytrain_neuro.data.cells import CellDataConfig, CellTable, as_cell_table, find_cell_sources, read_cell_table
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.cells.config import CellsConfig
from raytrain_neuro.tasks.cells.task import CellsTask
from raytrain_neuro.training.preparation import local_store

COUNTS = np.random.default_rng(0).poisson(1.5, (20, 6))
CELLS = [f"cell{number}" for number in range(20)]
LEVELS = np.log1p(COUNTS)


def annotated(x=COUNTS, cells=CELLS, prefix="gene", **more):
    obs = pd.DataFrame({"batch": pd.Categorical(np.resize(["a", "b"], len(cells)))}, index=cells)
    var = pd.DataFrame(index=[f"{prefix}{number}" for number in range(x.shape[1])])
    return anndata.AnnData(x, obs, var, **more)


def saved(path, data):
    data.write_h5ad(path)
    return path


def tables(*paths, notes=None, **settings):
    config = CellDataConfig(**settings)
    notes = [] if notes is None else notes
    return {
        source.id: read_cell_table(source, config, notes, Path(tempfile.gettempdir()))
        for source in find_cell_sources(paths, config)
    }


def only_values(*paths, **settings):
    (table,) = tables(*paths, **settings).values()
    (modality,) = table.modalities.values()
    return modality.values.tocsr().toarray()


def write_folder(folder, prefix="", packed=True, types=("Gene Expression",) * 6, counts=COUNTS):
    folder.mkdir(parents=True, exist_ok=True)
    io.mmwrite(folder / f"{prefix}matrix.mtx", sparse.coo_matrix(counts.T))
    (folder / f"{prefix}barcodes.tsv").write_text("\n".join(CELLS) + "\n")
    rows = ["\t".join([f"id{n}", f"gene{n}", *(types[n : n + 1])]) for n in range(6)]
    (folder / f"{prefix}{'features' if types else 'genes'}.tsv").write_text("\r\n".join(rows))
    for path in list(folder.glob(f"{prefix}*")) if packed else []:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    return folder


def write_old_h5(path, indices=None, counts=COUNTS):
    matrix = sparse.csr_matrix(counts)
    with h5py.File(path, "w") as file:
        group = file.create_group("GRCh38")
        group.update(data=matrix.data, indices=matrix.indices if indices is None else indices, indptr=matrix.indptr)
        group.update(shape=[6, 20], barcodes=np.array(CELLS, "S"), gene_names=np.array(list("abcdee"), "S"))
    return path


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("place", ["X", "layer", "raw"])
def test_raw_counts_are_found_in_a_file_and_in_memory(tmp_path, form, place):
    counts = form(COUNTS.astype(np.float32))
    data = annotated(counts if place == "X" else form(LEVELS), layers={"counts": counts} if place == "layer" else {})
    if place == "raw":
        data.raw = annotated(counts)
        data = data[:, :3].copy()
    np.testing.assert_array_equal(only_values(saved(tmp_path / "a.h5ad", data)), COUNTS)
    np.testing.assert_array_equal(as_cell_table(data, CellDataConfig()).modalities["counts"].values.toarray(), COUNTS)


def test_counts_are_preferred_to_a_binary_x(tmp_path):
    data = annotated((COUNTS > 0).astype(float), layers={"counts": COUNTS})
    np.testing.assert_array_equal(only_values(saved(tmp_path / "a.h5ad", data)), COUNTS)


def test_a_file_without_counts_says_so_and_can_be_read_as_it_is(tmp_path):
    path = saved(tmp_path / "a.h5ad", annotated(LEVELS))
    with pytest.raises(InputError, match=r"a\.h5ad: has no raw counts.*data\.layer=X"):
        tables(path)
    np.testing.assert_allclose(only_values(path, layer="X"), LEVELS, rtol=1e-6)
    with pytest.raises(InputError, match=r"data\.layer=spliced"):
        tables(saved(path, annotated(LEVELS, layers={"spliced": COUNTS})))


def test_a_fraction_beyond_the_sampled_values_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_neuro.data.cells.cell_hdf5.SAMPLED_VALUES", 6)
    with pytest.raises(InputError, match="no raw counts"):
        tables(saved(tmp_path / "a.h5ad", annotated(np.vstack([COUNTS[:-1], LEVELS[-1:]]))))


def test_old_category_encodings(tmp_path):
    codes, names = np.resize(np.int8([1, 0]), 20), np.array(["x", "y"], "S")
    with h5py.File(tmp_path / "0.6.h5ad", "w") as file:
        file["X"] = COUNTS.astype(np.float32)
        file["obs"] = np.rec.fromarrays([np.array(CELLS, "S"), codes], names="index,batch")
        file["var"] = np.rec.fromarrays([np.array(list("abcdef"), "S")], names="index")
        file["uns/batch_categories"] = names
    with h5py.File(saved(tmp_path / "0.7.h5ad", annotated()), "r+") as file:
        del file["obs/batch"]
        file["obs"].attrs["encoding-version"] = "0.1.0"
        file["obs/batch"], file["obs/__categories/batch"] = codes, names.astype(object)
        file["obs/__categories/batch"].attrs["ordered"] = False
        file["obs/batch"].attrs["categories"] = file["obs/__categories/batch"].ref
    found = tables(tmp_path / "0.6.h5ad") | tables(tmp_path / "0.7.h5ad")
    assert {name: table.annotations["batch"][:2].tolist() for name, table in found.items()} == {
        "0.6": ["y", "x"],
        "0.7": ["y", "x"],
    }


def test_10x_layouts(tmp_path):
    write_folder(tmp_path / "mouse" / "outs" / "filtered_feature_bc_matrix")
    write_folder(tmp_path / "mouse" / "outs" / "raw_feature_bc_matrix")
    h5py.File(tmp_path / "mouse" / "outs" / "molecule_info.h5", "w").close()
    write_folder(tmp_path / "geo", "GSM1_", packed=False, types=(), counts=COUNTS[::-1])
    write_old_h5(tmp_path / "pbmc_filtered_gene_bc_matrices_h5.h5", counts=np.roll(COUNTS, 1, 0))
    found = tables(tmp_path)
    assert sorted(found) == ["GSM1", "mouse", "pbmc"]
    for name, counts in {"GSM1": COUNTS[::-1], "mouse": COUNTS, "pbmc": np.roll(COUNTS, 1, 0)}.items():
        np.testing.assert_array_equal(found[name].modalities["rna"].values.tocsr().toarray(), counts)
    assert found["pbmc"].modalities["rna"].features.tolist() == ["a", "b", "c", "d", "e", "e-1"]


def test_feature_types_become_modalities(tmp_path):
    (table,) = tables(write_folder(tmp_path, types=("Gene Expression",) * 4 + ("Antibody Capture",) * 2)).values()
    np.testing.assert_array_equal(table.modalities["protein"].values.tocsr().toarray(), COUNTS[:, 4:])
    assert table.modalities["rna"].features.tolist() == ["gene0", "gene1", "gene2", "gene3"]


def test_files_pair_by_cell_name_whatever_their_order(tmp_path):
    saved(tmp_path / "pbmc_rna.h5ad", annotated())
    saved(tmp_path / "pbmc_adt.h5ad", annotated(COUNTS[:2:-1] * 2, CELLS[:2:-1], "antibody"))
    saved(tmp_path / "other.h5ad", annotated(cells=[CELLS[0], *(f"other{n}" for n in range(19))], prefix="peak"))
    notes = []
    found = tables(tmp_path, notes=notes)
    assert sorted(found) == ["other", "pbmc"] and len(found["pbmc"].cells) == 17
    rna, protein = (found["pbmc"].modalities[name].values.tocsr().toarray() for name in ("rna", "protein"))
    np.testing.assert_array_equal(protein, 2 * rna)
    assert any("3 cells of pbmc_rna.h5ad are left out" in note for note in notes)


def test_the_same_features_or_unnamed_cells_never_pair(tmp_path):
    numbers = list(map(str, range(20)))
    saved(tmp_path / "a.h5ad", annotated())
    saved(tmp_path / "b.h5ad", annotated(COUNTS[::-1, :3]))
    saved(tmp_path / "c.h5ad", annotated(cells=numbers, prefix="peak"))
    saved(tmp_path / "d.h5ad", annotated(cells=numbers, prefix="antibody"))
    assert sorted(tables(tmp_path / "*.h5ad")) == ["a", "b", "c", "d"]
    saved(tmp_path / "e.h5ad", annotated(COUNTS[::-1], prefix="peak"))
    with pytest.raises(InputError, match="could pair with either"):
        tables(tmp_path)


def test_bad_files_are_named(tmp_path):
    whole = saved(tmp_path / "whole.h5ad", annotated())
    (tmp_path / "cut.h5ad").write_bytes(whole.read_bytes()[:900])
    (tmp_path / "notes.txt").write_text("hello")
    (write_folder(tmp_path / "lost") / "barcodes.tsv.gz").unlink()
    (write_folder(tmp_path / "short", packed=False) / "barcodes.tsv").write_text("one\n")
    write_old_h5(tmp_path / "wild.h5", np.full(np.count_nonzero(COUNTS), 10**6))
    for name, cause in {
        "cut.h5ad": "damaged",
        "notes.txt": "is not a cell matrix",
        "absent": "no such file",
        "lost": "barcodes.tsv.gz",
        "short": "names for 1 by 6",
        "wild.h5": "damaged",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            tables(tmp_path / name)
    with pytest.raises(InputError, match="Did you mean batch"):
        tables(whole, batch_key="Batch")
    assert len(find_cell_sources([whole, tmp_path / "cut.h5ad"], CellDataConfig(skip_bad_files=True))) == 2


def test_sparse_data_stays_sparse(tmp_path):
    cells, genes = 1000, 20_000
    counts = sparse.random(cells, genes, 0.001, "csr", np.float32, rng=0, data_rvs=np.ones)
    path = saved(tmp_path / "wide.h5ad", annotated(counts, [f"c{n}" for n in range(cells)]))
    tracemalloc.start()
    (data,) = local_store(CellsTask, CellsConfig(), [path], tmp_path / "cache", whole=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < cells * genes and sum(data.bytes.values()) < 12 * counts.nnz
    assert data.read("test", limit=1)["id"].tolist() == ["c0"]


def test_splits_ignore_the_files_order_and_drop_empty_cells(tmp_path):
    counts = COUNTS * (np.arange(20) > 0)[:, None]
    given = {"a": annotated(counts), "b": annotated(counts[::-1].copy(), CELLS[::-1])}
    given["b"].obs["batch"] = given["a"].obs["batch"]
    first, second = local_store(CellsTask, CellsConfig(), given, tmp_path)
    ids = [[set(data.read(split)["id"]) for split in ("train", "val", "test")] for data in (first, second)]
    assert ids[0] == ids[1] and sorted(set.union(*ids[0])) == sorted(CELLS[1:]) and sum(map(len, ids[0])) == 19


@given(st.lists(st.lists(st.integers(0, 70_000), min_size=3, max_size=3), min_size=1, max_size=6))
def test_arrays_in_memory_keep_their_values(rows):
    table = as_cell_table(
        {"rna": sparse.coo_array(np.array(rows, float)), "batch": ["x"] * len(rows)}, CellDataConfig()
    )
    assert CellTable.from_arrays(table.to_arrays()).modalities["rna"].values.toarray().tolist() == rows


def test_real_10x_layouts_agree(real_data, tmp_path):
    shutil.copytree(real_data / "10x" / "filtered_feature_bc_matrix", tmp_path / "text")
    values = only_values(real_data / "10x")
    assert values.shape == (1107, 507) and np.count_nonzero(values) == 23_866
    np.testing.assert_array_equal(values, only_values(tmp_path / "text"))


@pytest.mark.filterwarnings("ignore:Element .* without encoding metadata")
def test_real_bone_marrow_pairs_into_two_sessions(real_data):
    folder = real_data / "bmmc-neurips2021"
    cite, multiome = tables(folder).values()
    assert {name: one.values.shape for name, one in multiome.modalities.items()} == {
        "atac": (500, 600),
        "rna": (500, 600),
    }
    expected = anndata.read_h5ad(next(folder.glob("*cite*rna*")))[cite.cells].layers["counts"]
    assert (cite.modalities["rna"].values.tocsr() != expected).nnz == 0 and set(cite.modalities) == {"protein", "rna"}
