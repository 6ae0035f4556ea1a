"""The fork server by itself, with a script in place of Ray's worker."""

import json
import os
import subprocess
import sys

import pytest

from raytrain_neuro.cluster import fork_server
from tests.cluster.live import running, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
WORKER = """
import json, os, sys
preloaded = "torch" in sys.modules
import numpy, torch
draws = [numpy.random.random(), torch.rand(1).item()]
found = [preloaded, os.environ.get("MINE"), os.environ.get("SERVERS"), os.getcwd(), draws]
with open(f"{sys.argv[1]}.part", "w") as file:
    json.dump(found, file)
os.rename(file.name, sys.argv[1])
"""
# A forked process can't use CUDA if its parent has asked the driver anything.
SERVER = """
import sys, torch
from raytrain_neuro.cluster import fork_server
torch.cuda.init = torch.cuda.current_device = torch.cuda.get_device_properties = lambda *_: sys.exit("CUDA was started")
torch.cuda.is_available = lambda: True
fork_server.serve(sys.argv[1])
"""


def test_a_worker_gets_its_own_environment_and_random_numbers_and_starts_without_the_server_too(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)

    def worker(name):
        command = [sys.executable, "-S", "-P", fork_server.__file__, tmp_path / "fork", "worker.py", name]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"MINE": name}, check=True)
        wait_for((tmp_path / name).exists, "the worker", 60)
        return json.loads((tmp_path / name).read_text())

    with running([sys.executable, "-c", SERVER, tmp_path / "fork"], env=os.environ | {"SERVERS": "1"}):
        wait_for((tmp_path / "fork").exists, "the server")
        first, second = worker("first"), worker("second")
    assert first[:4] == [True, "first", None, str(tmp_path)] and not set(first[4]) & set(second[4])
    assert worker("third")[:2] == [False, "third"]
