import os
import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from raytrain_neuro.config.load import load_space
from tests.local_run import local_run

TESTS = Path(__file__).parent
NOTEBOOKS = TESTS.parent / "notebooks"


def execute(name, folder, home=NOTEBOOKS, **variables):
    """Every output of the notebook, run in `folder`."""
    notebook = nbformat.read(home / f"{name}.ipynb", as_version=4)
    ours = {f"RAYTRAIN_NEURO_{key}": str(value) for key, value in variables.items()}
    environment = os.environ | ours | {"IPYTHONDIR": str(folder / "ipython")}
    NotebookClient(notebook, timeout=500, resources={"metadata": {"path": str(folder)}}).execute(env=environment)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(outputs):
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    space = TESTS / "tiny" / "cells.yaml"
    rates = np.linspace(*load_space(space).searched["train.base_lr"].extremes(), 5).tolist()
    local_run(folder / "runs" / "first", space, [{"train.base_lr": rate} for rate in rates], baselines=True)
    (folder / "notebooks").mkdir()
    return folder


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_starts_with_its_parameters_and_stores_no_output(path):
    code = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert code[0].metadata.tags == ["parameters"]
    assert not any(cell.outputs or cell.execution_count for cell in code)


def test_analyse_run_finds_the_newest_run_and_shows_every_plot(project):
    assert pictures(execute("analyse_run", project / "notebooks")) == 8
    assert (project / "runs" / "first" / "report.html").exists()


def test_compare_runs_warns_of_another_exam(project, tmp_path):
    first, copy = project / "runs" / "first", tmp_path / "copy"
    shutil.copytree(first, copy)
    other = local_run(tmp_path / "other", TESTS / "tiny" / "cells.yaml", overrides={"exam.seed": 7})
    outputs = execute("compare_runs", tmp_path, RUNS=os.pathsep.join(map(str, (first, copy, other.folder))))
    assert pictures(outputs) == 2
    assert "".join(output.get("text", "") for output in outputs).count("exam.seed is 0 and 7") == 1


@pytest.mark.ray
@pytest.mark.drill
def test_arrays_to_model(tmp_path):
    outputs = execute("arrays_to_model", tmp_path, OUT=tmp_path / "run", TRIALS=1, EPOCHS=1, UNITS=8)
    assert pictures(outputs) == 2
    assert "Left out: It couldn" not in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert len(list((tmp_path / "run" / "predictions").iterdir())) == 4


@pytest.mark.ray
@pytest.mark.drill
def test_nwb_to_decoding(real_data, tmp_path):
    outputs = execute(
        "nwb_to_decoding", tmp_path, NWB=real_data / "head-direction/A2929-200711.nwb", TRIALS=1, STEPS=100
    )
    assert pictures(outputs) == 2 and (tmp_path / "decoding.pdf").exists()


@pytest.mark.ray
@pytest.mark.drill
def test_where_and_when(real_data, tmp_path):
    outputs = execute("where_and_when", tmp_path, DATA=real_data / "steinmetz2019/cori*")
    assert pictures(outputs) == 1 and "VISp" in outputs[-1]["data"]["text/plain"]


@pytest.mark.ray
@pytest.mark.drill
def test_wake_to_sleep(real_data, tmp_path):
    assert (
        pictures(execute("wake_to_sleep", tmp_path, NWB=real_data / "head-direction/A2929-200711.nwb", STEPS=100)) == 3
    )


@pytest.mark.ray
@pytest.mark.drill
def test_cebra_knn(real_data, tmp_path):
    outputs = execute("cebra_knn", tmp_path, TESTS.parent / "examples", DATA=real_data / "ratgps", TRIALS=2, STEPS=50)
    assert pictures(outputs) == 1 and "".join(one.get("text", "") for one in outputs).count("completed") >= 2
