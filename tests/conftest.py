import os
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from raytrain_neuro.data.storage import Storage
from tests.cluster.servers import WEED, s3_server

os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # The tests' Ray listens on loopback alone.
os.environ.setdefault("RAY_AUTH_MODE", "token")  # Ray 2.60 reads this on import, and has no token by default.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("RAYTRAIN_NEURO_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set RAYTRAIN_NEURO_TEST_DATA to the folder of real recordings")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def s3():
    if not WEED:
        pytest.skip("needs SeaweedFS's `weed` as an S3 server")
    with s3_server() as server:
        yield server


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """An empty folder on each kind of storage."""
    return Storage.of(
        tmp_path if request.param == "disk" else f"{request.getfixturevalue('s3').url}/{uuid.uuid4().hex}"
    )


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Prepared sessions, shared by all tests as they would be by searches."""
    return tmp_path_factory.mktemp("cache")
