import numpy as np
import pytest

from raytrain_neuro.data.cells import CellDataConfig, find_cell_sources
from tests.tasks.cells.matrices import IDS, SYMBOLS, WHITELIST, Sample, droplets, read, sizes

RAW, CELLS = droplets()
NUMBERS = [str(number) for number in range(50)]


def test_starsolo_gives_each_samples_filtered_cells(tmp_path, caplog):
    for seed, name in enumerate(["s1/Solo.out", "s2_Solo.out"]):
        raw, cells = droplets(seed)
        for counted, more in (("Gene", 0), ("GeneFull", 0.3)):
            for kind, sample in (("raw", raw), ("filtered", cells)):
                introns = np.random.default_rng(0).poisson(more * sample.counts)
                Sample(sample.counts + introns, sample.cells).mtx(tmp_path / name / counted / kind)
        raw.mtx(tmp_path / name / "SJ/raw", ["chr1\t1\t9"] * 40)
    assert sizes(tmp_path) == {"s1": 50, "s2": 50}
    assert "s1/Solo.out/Gene/raw/matrix.mtx" in caplog.text and "GeneFull/filtered/matrix.mtx (50 cells)" in caplog.text
    assert sizes(tmp_path / "s1/Solo.out/Gene/raw") == {"s1": 300}


def test_cellbender_gives_its_filtered_cells(tmp_path, caplog):
    RAW.h5(tmp_path / "liver/output.h5")
    CELLS.h5(tmp_path / "liver/output_filtered.h5")
    assert sizes(tmp_path) == sizes(tmp_path / "*/*.h5") == {"liver": 50} and "output.h5" in caplog.text


@pytest.mark.parametrize("pool", ["multi/count/raw_feature_bc_matrix.h5", "filtered_feature_bc_matrix.h5"])
def test_cellranger_multi_gives_a_session_a_sample(tmp_path, pool):
    outs = tmp_path / "run/outs"
    (RAW if "raw" in pool else CELLS).h5(outs / pool)
    RAW.h5(tmp_path / "run/SC_MULTI_CS/fork0/files/matrix.h5")
    for name, cells in (("left", CELLS[:20]), ("right", CELLS[20:])):
        cells.h5(outs / f"per_sample_outs/{name}/count/sample_filtered_feature_bc_matrix.h5")
        cells.mtx(outs / f"per_sample_outs/{name}/count/sample_filtered_feature_bc_matrix")
        RAW.h5(outs / f"per_sample_outs/{name}/count/sample_raw_probe_bc_matrix.h5", [f"p{n}" for n in range(40)])
    assert sizes(tmp_path) == sizes(outs) == {"left": 20, "right": 30}


def corrected(counts):
    return np.random.default_rng(0).binomial(counts, 0.85)


@pytest.mark.parametrize(
    "export",
    [
        lambda path: CELLS.h5ad(path),
        lambda path: CELLS[::-1].h5ad(path),
        lambda path: CELLS[:3].h5ad(path),
        lambda path: CELLS.h5ad(path, IDS),
        lambda path: Sample(CELLS.counts[:, 30:5:-1], CELLS.cells).h5ad(path, SYMBOLS[30:5:-1]),
        lambda path: Sample(CELLS.counts, [f"liver_{name[:-2]}" for name in CELLS.cells]).h5ad(path),
        lambda path: Sample(corrected(CELLS.counts), CELLS.cells).h5ad(path),
    ],
)
@pytest.mark.parametrize("write", [RAW.h5, RAW.mtx])
def test_an_export_is_known_by_its_content(tmp_path, caplog, export, write):
    write(tmp_path / "everything.h5")
    export(tmp_path / "kept.h5ad")
    assert list(read(tmp_path)) == ["kept"]
    assert "(300 cells) is left out, because it repeats cells of" in caplog.text
    assert list(sizes(tmp_path / "everything.h5").values()) == [300]


def test_a_copy_with_other_cell_names_is_known_by_its_order(tmp_path):
    CELLS.h5(tmp_path / "a.h5")
    Sample(CELLS.counts, NUMBERS).h5ad(tmp_path / "a copy.h5ad", NUMBERS[:40])
    assert sizes(tmp_path) == {"a": 50}


def test_the_copy_that_has_the_batches_is_kept(tmp_path):
    CELLS[:45].h5(tmp_path / "a.h5")
    CELLS.h5ad(tmp_path / "b.h5ad", obs={"donor": ["x", "y"] * 25})
    assert sizes(tmp_path) == {"a": 45} and sizes(tmp_path, batch_key="donor") == {"b": 50}


@pytest.mark.parametrize("names", [None, NUMBERS, WHITELIST[:50]])
def test_samples_that_only_share_cell_names_are_all_read(tmp_path, caplog, names):
    for seed in range(6):
        raw, cells = droplets(seed)
        (Sample(cells.counts, names) if names else raw).h5(tmp_path / f"s{seed}.h5")
    assert len(read(tmp_path)) == 6 and not caplog.text


def test_one_samples_cells_are_not_found_in_anothers_raw_matrix(tmp_path):
    CELLS.h5(tmp_path / "a.h5")
    droplets(1)[0].h5(tmp_path / "b.h5")
    assert sizes(tmp_path) == {"a": 50, "b": 300}


def test_files_that_overlap_a_little_are_both_read_with_a_warning(tmp_path, caplog):
    CELLS[:30].h5(tmp_path / "a.h5")
    CELLS[20:].h5(tmp_path / "b.h5")
    assert sizes(tmp_path) == {"a": 30, "b": 30} and "repeats about 33% of the cells" in caplog.text


def test_a_copy_beside_a_session_leaves_its_digest_alone(tmp_path):
    CELLS.h5(tmp_path / "a.h5")
    (alone,) = find_cell_sources([tmp_path], CellDataConfig())
    RAW.h5(tmp_path / "b.h5")
    assert [source.digest() for source in find_cell_sources([tmp_path], CellDataConfig())] == [alone.digest()]
