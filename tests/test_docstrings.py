import doctest
import importlib

import pytest

from tests.loops import TESTS

WITH_EXAMPLES = [
    ".".join(path.relative_to(TESTS.parent).with_suffix("").parts)
    for path in sorted((TESTS.parent / "raytrain_neuro").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples_give_what_they_show(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed
