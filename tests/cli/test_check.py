import json

import pytest
import torch

from raytrain_neuro.cli.main import main
from raytrain_neuro.commands import check as checking


@pytest.fixture(autouse=True)
def smallest(monkeypatch):
    monkeypatch.setattr(checking, "BUILT_IN", ["mtm"])
    monkeypatch.setattr(checking, "TIMED_SECONDS", 0.01)
    monkeypatch.setattr(checking, "STEPS", 2)
    monkeypatch.setattr(checking, "TRIALS_TOGETHER", [1])


def test_a_sound_machine_passes_and_is_timed(capsys):
    assert main(["check", "--device", "cpu", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["tasks"]["mtm"]
    assert list(found["precisions"]) == ["float32", "bf16", "fp16"] and found["together"]["1"] > 0
    assert all(one["samples_per_second"] > 0 and one["peak_bytes"] > 1e8 for one in found["precisions"].values())


def test_a_disagreement_fails_the_check(capsys, monkeypatch):
    monkeypatch.setattr(checking, "TOLERANCES", {"bf16": 1e-12})
    assert main(["check", "--device", "cpu"]) == 1
    assert "in float32 on the CPU" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_not_replaced_by_the_cpu(capsys):
    assert main(["check", "--device", "gpu"]) == 2 and "finds no GPU" in capsys.readouterr().err
