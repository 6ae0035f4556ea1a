"""Forms torch's process group on the addresses that Ray uses."""

import os
import socket
from datetime import timedelta

import psutil
import ray
import ray.train
import ray.train.collective
import torch
import torch.distributed as dist

from raytrain_neuro.cluster.gpus import connect_ranks
from raytrain_neuro.messages import RunError, describe
from raytrain_neuro.training.collective import Collective, ProcessGroup

MEETING_TIME = timedelta(seconds=30)


def interface_of(address: str) -> str | None:
    return next(
        (name for name, held in psutil.net_if_addrs().items() if address in [one.address for one in held]), None
    )


def join_ranks(device: torch.device) -> Collective:
    context = ray.train.get_context()
    rank, ranks, own = context.get_world_rank(), context.get_world_size(), ray.util.get_node_ip_address()
    if ranks == 1:
        return Collective()
    # Gloo would go by the host name, which may stand for loopback or for another network.
    if interface := interface_of(own):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, interface)
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    listener, address = None, None
    if rank == 0:
        server = socket.create_server((own, 0), family=socket.AF_INET6 if ":" in own else socket.AF_INET)
        address, listener = server.getsockname()[:2], server.detach()
    host, port = ray.train.collective.broadcast_from_rank_zero(address)
    try:
        store = dist.TCPStore(host, port, ranks, rank == 0, MEETING_TIME, master_listen_fd=listener)
        # NCCL's own limit kills the process without a word, so ours must come first.
        backend, limit = ("nccl", 4 * MEETING_TIME) if device.type == "cuda" else ("gloo", MEETING_TIME)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=limit)
        if device.type == "cuda":
            connect_ranks(device)
        return ProcessGroup(MEETING_TIME)
    except RunError:
        raise
    except RuntimeError as error:
        raise RunError(
            f"the ranks can't meet: rank {rank} at {own}, on interface {os.environ.get('GLOO_SOCKET_IFNAME')}, got "
            f"{describe(error)[:200]}. Let the nodes reach each other on any port, or set GLOO_SOCKET_IFNAME on each"
        ) from error


def set_rank_variables(device: torch.device, *, alone_too: bool) -> None:
    """What Ray's own backend gives a lab's code. With `alone_too`, a single worker gets a process group as well."""
    context = ray.train.get_context()
    ranks = {
        "RANK": context.get_world_rank(),
        "WORLD_SIZE": context.get_world_size(),
        "LOCAL_RANK": context.get_local_rank(),
        "LOCAL_WORLD_SIZE": context.get_local_world_size(),
        "NODE_RANK": context.get_node_rank(),
    }
    if dist.is_initialized():  # For one worker, libraries would take these for a launcher's, and look for its address.
        os.environ.update({name: str(value) for name, value in ranks.items()}, ACCELERATE_TORCH_DEVICE=str(device))
    elif alone_too:
        if interface := interface_of(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
