"""Whether torch can use a machine's GPUs, alone and together. torch is imported only where there is one."""

import subprocess
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from raytrain_neuro.messages import InputError, RunError, describe, is_out_of_memory

if TYPE_CHECKING:
    import torch

NCCL_SECONDS = 60.0
# torch's builds, newest first: the oldest driver, and the oldest and newest compute capability.
BUILDS = {"cu130": (580, 7.5, float("inf")), "cu126": (525, 5.0, 9.9)}


def _cards() -> list[tuple[str, int, float]]:
    """Each NVIDIA GPU's name, driver and compute capability. Ray's logical GPUs aren't among them."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
        rows = [line.rsplit(", ", 2) for line in lines]
        return [(name, int(driver.partition(".")[0]), float(capability)) for name, driver, capability in rows]
    return []


def unusable_gpu() -> str | None:
    """Why a kernel fails on this machine's GPU, and the remedy. torch lists a GPU that its build is too new for."""
    if not (cards := _cards()):
        return None
    import torch

    try:
        torch.ones(1, device="cuda").add_(1).item()
        return None
    except Exception as error:
        if is_out_of_memory(error):  # Others have filled it for now.
            return None
        cause = describe(error)[:160]
    name, driver, _ = min(cards, key=lambda card: card[2])
    suited = {
        build: least for build, (least, low, high) in BUILDS.items() if all(low <= one[2] <= high for one in cards)
    }
    version, remedy = torch.__version__.partition("+")[0], "No build of it suits these GPUs"
    if suited:
        build = next((one for one in suited if suited[one] <= driver), min(suited, key=suited.__getitem__))
        remedy = "Run" if suited[build] <= driver else f"Update the driver to {suited[build]} or later, and run"
        remedy += f" `pip install torch=={version}+{build} --extra-index-url https://download.pytorch.org/whl/{build}`"
    return (
        f"torch {torch.__version__} can't use the {name}, with driver {driver} ({cause}). {remedy}. "
        "To train without it, add --device cpu."
    )


def local_device(wanted: str) -> "torch.device":
    """For work in this process. `wanted` is auto, cpu or gpu."""
    import torch

    if wanted != "cpu" and (problem := unusable_gpu()):
        raise InputError(problem)
    if wanted == "gpu" and not torch.cuda.is_available():
        raise InputError(f"--device gpu: torch {torch.__version__} finds no GPU. It needs a CUDA build and a driver.")
    return torch.device(0) if wanted != "cpu" and torch.cuda.is_available() else torch.device("cpu")


def connect_ranks(device: "torch.device") -> None:
    """NCCL connects only at the first collective, where it may hang for good. Every rank calls this."""
    import torch
    import torch.distributed as dist

    outcome: list[str] = []

    def add() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.all_reduce(total := torch.ones(1, device=device))
            outcome.append("" if total.item() == dist.get_world_size() else "a sum over them was wrong")
        except Exception as error:
            outcome.append(describe(error)[:300])

    (thread := threading.Thread(target=add, daemon=True)).start()
    thread.join(NCCL_SECONDS)
    if cause := outcome[0] if outcome else f"no answer in {NCCL_SECONDS:.0f} s":
        raise RunError(
            f"NCCL can't connect the GPUs: {cause}. NCCL_DEBUG=INFO shows why. The usual remedies are a larger "
            "/dev/shm in a container, NCCL_SOCKET_IFNAME, NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1"
        )
