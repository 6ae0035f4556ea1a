"""A head with no cores, under Ray's real autoscaler and its fake cloud, which starts nodes on this machine."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from raytrain_neuro import load_run
from raytrain_neuro.cluster.environment import private_environment
from tests.cluster.live import RAY, free_port, running, wait_for
from tests.loops import TOY

pytestmark = [pytest.mark.ray, pytest.mark.drill]
HEAD = "f" * 51 + "00000"  # The fake cloud knows the head by this id.


def cloud(port):
    commands = ("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands")
    return {
        "cluster_name": "fake",
        "max_workers": 1,
        "idle_timeout_minutes": 5,
        "upscaling_speed": 1,
        "provider": {"type": "fake_multinode", "gcs_address": f"127.0.0.1:{port}", "head_node_id": HEAD}
        | dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "cores": {"resources": {"CPU": 1, "object_store_memory": 200_000_000}, "node_config": {}, "max_workers": 1},
        },
        **{name: [] for name in (*commands, "head_start_ray_commands", "worker_start_ray_commands")},
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
    }


def test_a_plan_waits_for_the_autoscaler(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        home, port = Path(name), free_port()
        (home / "cloud.json").write_text(json.dumps(cloud(port)))
        env = os.environ | private_environment(os.environ, home) | {"RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
        env |= {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_TMPDIR": name}
        env |= {"RAY_enable_autoscaler_v2": "0"}  # With the fake cloud, version 2 needs a file that Ray's wheel lacks.
        head = [RAY, "start", "--head", "--block", "--num-cpus=0", f"--port={port}", "--include-dashboard=false"]
        head += [f"--autoscaling-config={home}/cloud.json", "--object-store-memory=200000000"]
        ids = dict.fromkeys(["RAY_OVERRIDE_NODE_ID_FOR_TESTING", "RAY_CLOUD_INSTANCE_ID"], HEAD)
        with (home / "log").open("w") as log, running(head, env=env | ids, stdout=log, stderr=log) as node:
            wait_for(lambda: "Ray runtime started" in (home / "log").read_text() or node.poll(), "the head")
            command = [sys.executable, "-m", "raytrain_neuro", "train", "--space", TOY, "--out", tmp_path]
            done = subprocess.run([*command, f"--address=127.0.0.1:{port}"], env=env, capture_output=True, text=True)
        monitor = "".join(file.read_text()[-1500:] for file in home.glob("ray/session_latest/logs/monitor.*"))
    assert done.returncode == 0, done.stdout + done.stderr + monitor
    assert "autoscaler will be asked for more" in done.stdout or "on 2 nodes" in done.stdout
    assert load_run(tmp_path).trials.status.tolist() == ["completed"]
