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
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=MEETING_TIME)
        return ProcessGroup(MEETING_TIME)
    except RuntimeError as error:
        raise RunError(
            f"the ranks can't meet: rank {rank} at {own}, on interface {os.environ.get('GLOO_SOCKET_IFNAME')}, got "
            f"{describe(error)[:200]}. Let the nodes reach each other on any port, or set GLOO_SOCKET_IFNAME on each"
        ) from error
