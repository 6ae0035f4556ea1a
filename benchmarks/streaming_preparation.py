"""Peak memory while the cells and snn tasks read a session, and one ten times larger.

    python benchmarks/streaming_preparation.py [FORMAT ...]

Each session is read in a process of its own, which maps no data. The figure is the rise of its peak resident memory
over what the imports left. It needs Linux, and 3 GB in the temporary folder.
"""

import gzip
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

CELLS, GENES, DENSITY = 5_000, 4_000, 0.5
IMAGES, PIXELS = 20_000, 784
CELL_FORMATS = ("csr.h5ad", "csc.h5ad", "dense.h5ad", "10x.h5")
IMAGE_FORMATS = ("plain.npz", "compressed.npz", "table.csv", "table.csv.gz")


def write_cells(path: Path, cells: int, genes: int = GENES) -> None:
    random = np.random.default_rng(0)
    counts = random.integers(1, 20, (100, genes)) * (random.random((100, genes)) < DENSITY)
    matrix = sparse.csr_matrix(counts.astype(np.float32))[random.integers(100, size=cells)]
    barcodes, names = [f"cell{number}" for number in range(cells)], [f"gene{number}" for number in range(genes)]
    if path.suffix == ".h5ad":
        forms = {"csr": matrix.tocsr, "csc": matrix.tocsc, "dense": matrix.toarray}
        anndata.AnnData(forms[path.stem](), pd.DataFrame(index=barcodes), pd.DataFrame(index=names)).write_h5ad(path)
        return
    types = np.where(np.arange(genes) < 0.9 * genes, b"Gene Expression", b"Antibody Capture")
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix")
        group.update(data=matrix.data.astype(np.int32), indices=matrix.indices, indptr=matrix.indptr)
        group.update(shape=[genes, cells], barcodes=np.array(barcodes, "S"))
        group.update({"features/name": np.array(names, "S"), "features/feature_type": types})


def write_images(path: Path, images: int, pixels: int = PIXELS) -> None:
    patterns, labels = np.random.default_rng(0).integers(0, 256, (100, pixels), np.uint8), np.arange(images) % 100
    if path.suffix == ".npz":
        save = np.savez_compressed if path.stem == "compressed" else np.savez
        save(path, images=patterns[labels], labels=labels)
        return
    lines = [",".join(map(str, [label, *pattern])) + "\n" for label, pattern in enumerate(patterns)]
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        file.write(",".join(["label", *(f"pixel{number}" for number in range(pixels))]) + "\n")
        file.writelines(lines[label] for label in labels)


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(path: Path) -> float:
    from raytrain_neuro.data.session_writer import SessionWriter
    from raytrain_neuro.tasks.cells.task import CellsTask
    from raytrain_neuro.tasks.snn.task import SnnTask

    task = CellsTask if path.name in CELL_FORMATS else SnnTask
    config, writer, before = task.Config(), SessionWriter(path.parent), megabytes("VmRSS")
    (source,) = task.sources([path], config)
    task.read(source, config, writer)
    writer.close(source.id, "")
    return megabytes("VmHWM") - before


def peak(name: str, scale: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        write_cells(path, scale * CELLS) if name in CELL_FORMATS else write_images(path, scale * IMAGES)
        return float(subprocess.check_output([sys.executable, __file__, "--measure", path]))


def main(names: list[str]) -> None:
    for name in names or CELL_FORMATS + IMAGE_FORMATS:
        small, large = peak(name, 1), peak(name, 10)
        print(f"{name}: {small:.0f} MB, and {large:.0f} MB for ten times the data: {large / small:.2f} times")


if __name__ == "__main__":
    print(measure(Path(sys.argv[2]))) if sys.argv[1:2] == ["--measure"] else main(sys.argv[1:])
