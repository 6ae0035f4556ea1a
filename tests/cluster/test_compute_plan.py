import pytest

from raytrain_neuro import InputError
from raytrain_neuro.cluster.compute import Node, Plan, make_plan
from raytrain_neuro.cluster.environment import allocated_cores, allocated_memory, private_environment


def plan(nodes, workers=1, concurrent=None, trials=30, device="auto", **more):
    return make_plan(nodes, workers=workers, concurrent=concurrent, trials=trials, device=device, **more)


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([Node(2)], {}, Plan(1, 2, 1, 0)),
        ([Node(2)], {"trials": 1}, Plan(1, 1, 2, 0, 2)),
        ([Node(2)], {"workers": 3}, Plan(3, 1, 0.5, 0)),
        ([Node(64)], {}, Plan(1, 10, 6, 0, 6)),
        ([Node(64)], {"threads": 1}, Plan(1, 10, 1, 0, 1)),
        ([Node(64)], {"threads": 32}, Plan(1, 2, 32, 0, 32)),
        ([Node(3), Node(3)], {"workers": 3, "concurrent": 1}, Plan(3, 1, 1, 0)),
        ([Node(32, 4)], {}, Plan(1, 4, 4, 1, 4)),
        ([Node(32, 8)], {"trials": 9, "device": "gpu"}, Plan(1, 3, 4, 1, 4, needs_gpus=True)),
        ([Node(8, 4), Node(8, 4)], {"workers": 4}, Plan(4, 2, 2, 1, 2)),
        ([Node(8, 1)], {"concurrent": 3}, Plan(1, 3, 2, 0.3333, 2)),
        ([Node(8, 1)], {"device": "cpu"}, Plan(1, 8, 1, 0)),
        ([Node(0), Node(16), Node(2, 2)], {}, Plan(1, 2, 1, 1)),
        ([Node(16, 1)], {"trials_a_gpu": 4}, Plan(1, 4, 4, 0.25, 4)),
        ([Node(5, 1)], {"trials_a_gpu": 16}, Plan(1, 5, 1, 0.2)),
        ([Node(64, 4)], {"trials_a_gpu": 16}, Plan(1, 10, 4, 0.3333, 4)),
        ([Node(2, 1), Node(8, 1)], {"trials_a_gpu": 16}, Plan(1, 10, 1, 0.125)),
        ([Node(16, 4)], {"trials_a_gpu": 16, "workers": 2}, Plan(2, 2, 4, 1, 4)),
    ],
)
def test_plans(nodes, options, expected):
    assert plan(nodes, **options) == expected


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ([Node(2)], {"workers": 9}, "need at least 5 CPU cores, and there are 2"),
        ([Node(8, 1)], {"workers": 2}, "need 2 GPUs, and there is 1"),
        ([Node(8)], {"device": "gpu"}, "no GPU"),
        ([Node(2)], {"threads": 4}, "Lower --threads"),
    ],
)
def test_a_plan_that_can_never_fit_says_what_is_missing(nodes, options, message):
    with pytest.raises(InputError, match=message):
        plan(nodes, **options)


def test_a_local_ray_keeps_within_slurm_and_container_limits(tmp_path):
    assert allocated_cores({"SLURM_CPUS_PER_TASK": "1"}, tmp_path) == 1
    assert allocated_memory({"SLURM_MEM_PER_CPU": "100"}, 3, tmp_path) == 300 << 20
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("12345678\n")
    assert (allocated_cores({}, tmp_path), allocated_memory({}, 1, tmp_path)) == (1, 12345678)


def test_the_private_environment_built_from_an_empty_one(tmp_path):
    values = private_environment({}, tmp_path)
    assert values["HOME"] == str(tmp_path) and (tmp_path / "ray_bootstrap_config.yaml").read_text().strip() == "{}"
    assert values["RAY_USAGE_STATS_ENABLED"] == values["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert values["GLOO_SOCKET_IFNAME"].startswith("lo") and len(values["RAY_AUTH_TOKEN"]) >= 32
    assert "CUDA_VISIBLE_DEVICES" not in values
