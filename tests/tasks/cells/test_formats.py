import h5py
import hdf5plugin
import pytest

from raytrain_neuro.messages import InputError
from tests.tasks.cells.matrices import FEATURES, IDS, SYMBOLS, Sample, assert_read, droplets, read, sizes

CELLS = droplets()[1]
PEAKS = [f"chr2:{start}-{start + 300}" for start in range(1000, 41_000, 1000)]
BED = [peak.replace(":", "\t").replace("-", "\t") for peak in PEAKS]


def lines(header, row):
    return [*header, *(row.format(n=n, r=n + 1, id=IDS[n], name=SYMBOLS[n], chr="12X"[n % 3]) for n in range(40))]


@pytest.mark.parametrize("codec", [hdf5plugin.Zstd(), hdf5plugin.Blosc(), hdf5plugin.LZ4()])
def test_hdf5_compression_plugins(tmp_path, codec):
    assert_read(CELLS.h5(tmp_path / "a.h5", **codec), CELLS)
    with h5py.File(CELLS.h5ad(tmp_path / "a.h5ad"), "r+") as file:
        file["X"].create_dataset("data", data=file["X"].pop("data")[:], **codec)
    assert_read(tmp_path / "a.h5ad", CELLS, "counts")


@pytest.mark.parametrize("name", ["a.h5", "a.hdf5", "a.h5ad"])
def test_hdf5_files_are_known_by_their_content(tmp_path, name):
    for write, modality in ((CELLS.h5ad, "counts"), (CELLS.h5, "rna")):
        write(tmp_path / name)
        assert_read(tmp_path / name, CELLS, modality)
        assert_read(tmp_path, CELLS, modality)


def test_other_hdf5_files_are_passed_over_unless_they_are_named(tmp_path):
    CELLS.h5(tmp_path / "a.h5")
    h5py.File(tmp_path / "molecule_info.h5", "w").close()
    assert sizes(tmp_path / "*.h5") == {"a": 50}
    with pytest.raises(InputError, match=r"molecule_info\.h5: isn't a 10x count matrix or an AnnData"):
        read(tmp_path / "molecule_info.h5")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("table", "header", "row"),
    [
        ("genes.tsv", ["ENSEMBL\tSYMBOL\tCHR"], "{id}\t{name}\t{chr}"),
        ("genes.tsv", [], "{id}\t{name}\t{chr}"),
        ("genes.tsv.gz", [], "{id}\t{name}\tprotein_coding"),
        ("genes.tsv", [], "{id}\t{name}\t{chr}\tGene Expression"),
        ("features.tsv", [], "{id}\t{name}\tGene Expression\tchr1\t5\t9"),
        ("features.tsv", ["gene_name\tgene_id"], "{name}\t{id}"),
        ("features.tsv", ['"V1"\t"V2"'], '"{r}"\t"{id}"\t"{name}"'),
        ("features.tsv", ["# mm10", "id\tname\tfeature_type"], "{id}\t{name}\tGene Expression"),
        ("features.tsv", [], "{id},{name},Gene Expression"),
        ("features.tsv", [], "{name}\tGene Expression"),
        ("genes.csv", [",gene_ids,gene_symbols"], "{n},{id},{name}"),
    ],
)
def test_tables_of_genes(tmp_path, table, header, row, transposed):
    assert_read(CELLS.mtx(tmp_path, lines(header, row), table, transposed=transposed), CELLS)


@pytest.mark.parametrize(
    ("header", "row"), [("barcode", "{1}"), ('"x"', '"{0}"\t"{1}"'), (",0", "{0},{1}"), ("cell_id\tsample", "{1}\ta")]
)
def test_barcodes_with_a_header(tmp_path, header, row):
    barcodes = [header, *(row.format(*numbered) for numbered in enumerate(CELLS.cells, 1))]
    assert_read(CELLS.mtx(tmp_path, barcodes=barcodes), CELLS)


def test_an_extra_name_is_never_taken_for_a_header(tmp_path):
    with pytest.raises(InputError, match=r"names for 51 by 40.*barcodes\.tsv"):
        read(CELLS.mtx(tmp_path, barcodes=["My cells", *CELLS.cells]))
    assert_read(CELLS.mtx(tmp_path), CELLS)


def test_a_bad_peak_is_named(tmp_path):
    with pytest.raises(InputError, match=r"peaks\.bed has the peak 'chr1 NA 9'"):
        read(CELLS.mtx(tmp_path, ["chr1\tNA\t9", *BED[1:]], "peaks.bed"))
    with pytest.raises(InputError, match="names for 50 by 41"):
        read(CELLS.mtx(tmp_path, ["chr1\t0\t300", *BED], "peaks.bed"))


def test_what_was_assumed_is_noted(tmp_path):
    notes = []
    read(CELLS.mtx(tmp_path, lines([], "{id}\t{name}\t{chr}"), transposed=True), notes=notes)
    assert "transposed" in notes[0] and "no column of feature types" in notes[1]


@pytest.mark.parametrize(
    ("table", "rows"),
    [
        ("peaks.bed", BED),
        ("peaks.bed.gz", ["# id=pbmc", "# reference=mm10", *BED]),
        ("peaks.bed", [row.replace("\t", " ") for row in BED]),
        ("peaks.bed", [row.replace("\t10000\t", "\t1e+04\t") for row in BED]),
        ("peaks.tsv", PEAKS),
        ("features.tsv", ["chrom\tstart\tend", *BED]),
    ],
)
def test_peaks(tmp_path, table, rows):
    assert_read(CELLS.mtx(tmp_path, rows, table), CELLS, "atac", PEAKS)


def test_cell_ranger_atac_gives_its_peaks_once(tmp_path):
    raw, outs = droplets()[0], tmp_path / "brain" / "outs"
    for name, sample in (("raw", raw), ("filtered", CELLS)):
        sample.h5(outs / f"{name}_peak_bc_matrix.h5", PEAKS, "Peaks")
        sample.mtx(outs / f"{name}_peak_bc_matrix", BED, "peaks.bed")
    Sample(CELLS.counts[:, :2], CELLS.cells).h5(outs / "filtered_tf_bc_matrix.h5", ["Fos", "Jun"], "Motifs")
    assert_read(tmp_path, CELLS, "atac", PEAKS)


@pytest.mark.parametrize("rows", ["features", "cells"])
def test_a_square_matrix_must_be_told_its_rows(tmp_path, rows):
    square = CELLS[:40]
    with pytest.raises(InputError, match=rf"matrix\.mtx: is square.*data\.matrix_rows={rows}"):
        read(square.mtx(tmp_path, transposed=rows == "cells"))
    assert_read(tmp_path, square, matrix_rows=rows)


def test_a_square_matrix_that_cell_ranger_signed_has_a_row_a_feature(tmp_path):
    path = CELLS[:40].mtx(tmp_path) / "matrix.mtx"
    path.write_text(path.read_text().replace("\n", '\n%metadata_json: {"format_version": 2}\n', 1))
    assert_read(tmp_path, CELLS[:40])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_saved(tmp_path, encoding):
    for path in CELLS.mtx(tmp_path).iterdir():
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_read(tmp_path, CELLS)


def test_tables_named_after_the_matrix(tmp_path):
    CELLS.mtx(tmp_path, transposed=True)
    for old, new in {"matrix.mtx": "a.mtx", "barcodes.tsv": "a.barcodes.txt", "features.tsv": "a.genes.txt"}.items():
        (tmp_path / old).rename(tmp_path / new)
    assert_read(tmp_path, CELLS)


def test_a_missing_table_is_asked_for_by_a_name_that_works(tmp_path):
    with pytest.raises(InputError, match=r"has no features\.tsv\.gz beside it"):
        read(CELLS.mtx(tmp_path, FEATURES, "rows.tsv"))
    assert_read(CELLS.mtx(tmp_path, FEATURES, "features.tsv.gz"), CELLS)


def test_the_layer_suggested_for_a_file_without_x_can_be_read(tmp_path):
    with h5py.File(path := Sample(CELLS.counts / 3, CELLS.cells).h5ad(tmp_path / "a.h5ad"), "r+") as file:
        file.move("X", "layers/scaled")
    with pytest.raises(InputError, match=r"data\.layer=scaled"):
        read(path)
    assert sizes(path, layer="scaled") == {"a": 50}
