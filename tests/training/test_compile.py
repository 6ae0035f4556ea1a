import pytest
import torch

from raytrain_neuro.config.load import load_space
from tests.loops import make_loop, tiny

# Without dropout, which compiled code draws in its own way.
SETTINGS = {
    "mtm": {"model.width": 8, "model.body": "transformer"},
    "decode": {"model.body": "convolutional", "model.layers": 1, "model.dropout": 0},
    "vision": {"model.dropout": 0},
    "cells": {"model.dropout": 0},
    "snn": {},
}


def losses(cache, task, **settings):
    loop = make_loop(cache, tiny(task), SETTINGS[task] | settings).run()
    return [row[name] for row in loop.history for name in ("train/loss", loop.objective.name) if name in row]


@pytest.mark.parametrize(
    ("task", "backend"),
    [*((task, "aot_eager") for task in SETTINGS), pytest.param("mtm", True, marks=pytest.mark.drill)],
)
def test_compiled_and_eager_agree_and_a_later_trial_compiles_nothing(cache, task, backend):
    torch.compiler.reset()
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        losses(cache, task, **{"train.compile": backend})
    assert losses(cache, task, **{"train.compile": backend}) == pytest.approx(losses(cache, task), rel=1e-3, abs=1e-4)
    searched = load_space(tiny(task), SETTINGS[task]).searched
    others = {key: one.at(0.37) for key, one in searched.items() if not (one.choices or one.integer)}
    others = {key: value for key, value in others.items() if key not in ("model.context", "model.stride")}
    with torch.compiler.set_stance("fail_on_recompile"):
        assert losses(cache, task, **others, **{"train.compile": backend, "train.seed": 1})
