import json
import os
import subprocess
import sys

import pytest

from raytrain_neuro.training import checkpoint
from tests.loops import TESTS, make_loop
from tests.training.ranks import CASES, until


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("ranks")
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.training.ranks", folder, cache]
    processes = [subprocess.Popen([*command, str(rank)], cwd=TESTS.parent, env=env) for rank in range(3)]
    try:
        assert [process.wait(400) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder, json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_the_worker_count_does_not_change_the_result_even_across_a_resume(ranks, cache, name):
    folder, results = ranks
    alone = until(make_loop(cache, *CASES[name]), 50).history[-1]
    assert any(key.startswith("val/") for key in alone)
    for count in (2, 3):
        assert results[f"{name}-{count}"] == pytest.approx(alone, abs=1e-9, rel=0)
    resumed = make_loop(cache, *CASES[name])
    resumed.load_state_dict(checkpoint.load(folder / f"{name}-3.safetensors"))
    assert until(resumed, 50).history[-1] == pytest.approx(alone, abs=1e-9, rel=0)


def test_ranks_validate_with_the_same_running_statistics(ranks):
    first, *others = ranks[1]["norm-3"]
    assert any(first) and others == [first, first]


def test_a_rank_that_never_has_a_row_follows_the_others_under_a_scaler(ranks):
    first, *others = ranks[1]["fp16-3"]
    assert others == [first, first] and first == ranks[1]["fp16-2"][0]
