"""What a first GPU user could meet, with a fake nvidia-smi and injected errors."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from raytrain_neuro import InputError, RunError
from raytrain_neuro.cluster import gpus
from raytrain_neuro.commands.check import check_machine, check_together
from raytrain_neuro.messages import describe
from raytrain_neuro.training.device import full_precision, keep_recurrence_in_float32
from raytrain_neuro.training.exam import CPU

without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can't use a GPU")


@pytest.fixture
def cards(tmp_path, monkeypatch):
    def install(*lines):
        (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{one}'\n" for one in lines))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


@without_cuda
@pytest.mark.parametrize(
    ("lines", "remedy"),
    [
        (["NVIDIA H100, 590.1, 9.0"], r"H100, with driver 590 .* Run `pip install torch==[\d.]+\+cu130 "),
        (["NVIDIA A100, 535.104.05, 8.0"], r"Run `pip install torch==[\d.]+\+cu126 "),
        (["NVIDIA A100, 580.1, 8.0", "Tesla V100, 580.1, 7.0"], r"V100.* Run `.*whl/cu126`"),
        (["NVIDIA B200, 570.1, 10.0"], r"Update the driver to 580 or later, and run `.*cu130`"),
        (["Tesla T4, 470.1, 7.5"], r"Update the driver to 525 or later, and run `.*cu126`"),
        (["Tesla K80, 470.1, 3.7"], "No build of it suits these GPUs. To train without it, add --device cpu"),
    ],
)
def test_a_gpu_that_torch_cant_use_stops_the_command_with_the_install_that_fits(cards, lines, remedy):
    cards(*lines)
    with pytest.raises(InputError, match=remedy):
        check_machine("auto", as_json=True)


@without_cuda
def test_a_machine_without_a_gpu_is_no_problem(cards):
    cards("No devices were found")
    assert gpus.unusable_gpu() is None


def refuse(_):
    raise dist.DistBackendError("NCCL error: unhandled system error")


@pytest.mark.parametrize(
    ("all_reduce", "cause"), [(refuse, "unhandled system"), (lambda _: time.sleep(2), "no answer")]
)
def test_nccl_that_fails_or_hangs_is_named(monkeypatch, all_reduce, cause):
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    monkeypatch.setattr(gpus, "NCCL_SECONDS", 0.5)
    with pytest.raises(RunError, match=f"NCCL can't connect the GPUs: .*{cause}"):
        gpus.connect_ranks(CPU)


@pytest.mark.drill
def test_check_joins_a_process_on_each_device():
    assert check_together([CPU, CPU]) is None


@pytest.mark.parametrize("code", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"])
def test_a_librarys_failed_allocation_is_lack_of_memory(code):
    assert describe(RuntimeError(f"CUDA error: {code}")).startswith("out of memory")


def tf32_settings():
    backends, found = torch.backends, []
    for read in (
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    ):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return [*found, backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision]


@pytest.mark.parametrize(
    "setting",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_validation_agrees_with_both_kinds_of_tf32_setting_and_restores_them(setting):
    with full_precision(CPU):  # This one puts the settings back for the other tests.
        torch.backends.cudnn.allow_tf32 = True
        setting()
        before = tf32_settings()
        with full_precision(CPU):
            assert tf32_settings() == ["highest", False, False, "ieee", "ieee"]
        assert tf32_settings() == before


def test_recurrent_layers_can_be_kept_out_of_autocast():
    layer, inputs = nn.LSTM(3, 4), torch.randn(5, 2, 3).bfloat16()
    state = (torch.zeros(1, 2, 4, dtype=torch.bfloat16),) * 2
    expected = layer(inputs.float())[0]
    keep_recurrence_in_float32(layer, CPU)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(inputs, hx=state)[0], expected)
