"""Small samples in every single-cell format."""

import gzip
import tempfile
from dataclasses import dataclass
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import io, sparse

from raytrain_neuro.data.cells import CellDataConfig, find_cell_sources, read_cell_table

SYMBOLS = [f"Sym{number}" for number in range(40)]
IDS = [f"ENSMUSG{number:05}" for number in range(40)]
FEATURES = [f"{id}\t{symbol}\tGene Expression" for id, symbol in zip(IDS, SYMBOLS, strict=True)]
WHITELIST = ["".join(row) + "-1" for row in np.random.default_rng(0).choice(list("ACGT"), (300, 16))]


@dataclass
class Sample:
    counts: np.ndarray
    cells: list[str]

    def __getitem__(self, rows):
        return Sample(self.counts[rows], np.array(self.cells)[rows].tolist())

    def mtx(self, folder, features=FEATURES, table="features.tsv", barcodes=None, transposed=False):
        folder.mkdir(parents=True, exist_ok=True)
        io.mmwrite(folder / "matrix.mtx", sparse.coo_matrix(self.counts if transposed else self.counts.T))
        (folder / "barcodes.tsv").write_text("\n".join(barcodes or self.cells) + "\n")
        text = "\n".join(features).encode()
        (folder / table).write_bytes(gzip.compress(text) if table.endswith(".gz") else text)
        return folder

    def h5(self, path, names=SYMBOLS, kind="Gene Expression", **compression):
        path.parent.mkdir(parents=True, exist_ok=True)
        matrix = sparse.csr_matrix(self.counts)
        parts = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": matrix.shape[::-1]}
        words = {"barcodes": self.cells, "features/name": names, "features/id": IDS if names is SYMBOLS else names}
        words["features/feature_type"] = [kind] * len(names)
        with h5py.File(path, "w") as file:
            for name, values in (parts | {name: np.array(text, "S") for name, text in words.items()}).items():
                file.create_dataset(f"matrix/{name}", data=values, **compression)
        return path

    def h5ad(self, path, names=SYMBOLS, obs=None, **compression):
        path.parent.mkdir(parents=True, exist_ok=True)
        frames = pd.DataFrame(obs, index=self.cells), pd.DataFrame(index=names)
        anndata.AnnData(sparse.csr_matrix(self.counts), *frames).write_h5ad(path, **compression)
        return path


def droplets(seed=0):
    """A sample's raw matrix over the whole whitelist, and its 50 cells, which are of three types."""
    random = np.random.default_rng(seed)
    types = np.random.default_rng(99).gamma(1, 3, (3, 40))
    counts, rows = random.poisson(0.02, (300, 40)), np.sort(random.choice(300, 50, replace=False))
    counts[rows] = random.poisson(types[np.arange(50) % 3])
    raw = Sample(counts, WHITELIST)
    return raw, raw[rows]


def read(*paths, notes=None, **settings):
    config, notes = CellDataConfig(**settings), [] if notes is None else notes
    folder = Path(tempfile.gettempdir())
    return {source.id: read_cell_table(source, config, notes, folder) for source in find_cell_sources(paths, config)}


def sizes(*paths, **settings):
    return {name: len(table.cells) for name, table in read(*paths, **settings).items()}


def assert_read(path, sample, modality="rna", features=SYMBOLS, **settings):
    (table,) = read(path, **settings).values()
    assert list(table.modalities) == [modality] and table.cells.tolist() == sample.cells
    assert table.modalities[modality].features.tolist() == features
    np.testing.assert_array_equal(table.modalities[modality].values.tocsr().toarray(), sample.counts)
