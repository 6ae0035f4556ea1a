import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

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
def cache(tmp_path_factory):
    """Prepared sessions, shared by all tests as they would be by searches."""
    return tmp_path_factory.mktemp("cache")
