from pathlib import Path

import pytest

from raytrain_neuro.config.load import load_space
from raytrain_neuro.training.loop import local_loop

TINY = Path(__file__).parents[2] / "tiny" / "cells.yaml"


@pytest.fixture
def space():
    return lambda overrides=None: load_space(str(TINY), overrides=overrides or {})


@pytest.fixture
def loop(space, tmp_path):
    def build(overrides=None, data=(), **options):
        loaded = space(overrides)
        objective = loaded.search.objective
        return local_loop(loaded.task_class, loaded.config(), data, tmp_path / "cache", objective=objective, **options)

    return build
