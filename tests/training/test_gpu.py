import pytest
import torch

from tests.loops import make_loop, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("precision", ["float32", "bf16", "fp16"])
@pytest.mark.parametrize("task", ["mtm", "decode", "vision", "cells", "snn"])
def test_a_gpu_scores_about_as_the_cpu_does(cache, task, precision):
    cpu = make_loop(cache, tiny(task)).run()
    gpu = make_loop(cache, tiny(task), {"train.precision": precision}, device=torch.device("cuda")).run()
    name = cpu.objective.name
    assert next(gpu.model.parameters()).is_cuda
    assert gpu.best_row[name] == pytest.approx(cpu.best_row[name], rel=0.1, abs=0.1)


@pytest.mark.parametrize("task", ["mtm", "decode", "vision", "cells", "snn"])
def test_a_step_does_not_wait_for_the_gpu(cache, task):
    loop = make_loop(cache, tiny(task), {"train.precision": "bf16"}, device=torch.device("cuda"))
    loop.advance()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(loop.steps_per_epoch):
            loop.train_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loop.step == 2 * loop.steps_per_epoch


def test_cuda_graphs_accumulate_gradients(cache):
    settings = {"train.precision": "float32", "train.micro_batch": 2, "model.dropout": 0, "model.body": "transformer"}
    eager, graphs = (
        make_loop(cache, tiny("mtm"), settings | {"train.compile": one}, device=torch.device(0)).run().history[-1]
        for one in (False, "cudagraphs")
    )
    assert graphs["train/loss"] == pytest.approx(eager["train/loss"], rel=0.02)
