import shutil

import numpy as np
import pytest

from raytrain_neuro import InputError
from raytrain_neuro.commands.resolution import resolve
from raytrain_neuro.commands.resuming import in_run_order
from tests.local_run import new_run, request_for
from tests.loops import TESTS, TOY, tiny


def test_a_changed_space_is_refused_and_more_trials_are_not(tmp_path):
    run = new_run(tmp_path / "run", TOY, trials=7)
    assert resolve(request_for(space=TOY), run).space.search.trials == 7
    assert resolve(request_for(trials=9, time_budget=5), run).space.search.trials == 9
    with pytest.raises(InputError, match=r"train\.epochs was 6 and is 8"):
        resolve(request_for(space=TOY, overrides={"train.epochs": 8}), run)


def test_an_edited_task_file_is_refused(tmp_path):
    for name in ("toy.py", "toy.yaml"):
        shutil.copy(TESTS / name, tmp_path)
    run = new_run(tmp_path / "run", tmp_path / "toy.yaml")
    (tmp_path / "toy.py").write_text((TESTS / "toy.py").read_text().replace("0.8", "0.7"))
    with pytest.raises(InputError, match=r"toy\.py was edited"):
        resolve(request_for(space=tmp_path / "toy.yaml"), run)


def test_changed_data_is_refused_by_session(tmp_path):
    def run_on(name, **seeds):
        data = {id_: np.random.default_rng(seed).poisson(1, (20, 10, 4)) for id_, seed in seeds.items()}
        return new_run(
            tmp_path / name, tiny("mtm"), data={id_: {"counts": c, "bin_size": 0.02} for id_, c in data.items()}
        )

    run, other = run_on("first", a=0, b=1, c=2), run_on("second", a=0, b=5, d=2)
    assert in_run_order(run, run.cache_entries()[::-1]) == run.cache_entries()
    with pytest.raises(InputError, match="session c is missing; session d is new; session b has other content"):
        in_run_order(run, other.cache_entries())
