"""What the cluster has, and what its nodes can see."""

import re
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
import torch

from raytrain_neuro.cluster.compute import Compute, Node, Plan, make_plan
from raytrain_neuro.cluster.connection import Connection
from raytrain_neuro.cluster.environment import installed, mismatch
from raytrain_neuro.cluster.gpus import unusable_gpu
from raytrain_neuro.messages import InputError, count

PROBE_SECONDS = 60
UNKNOWN_MEMORY = 4e12


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def live_nodes() -> list[Node]:
    return [Node(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)) for node in _alive()]


def resource_of_each(name: str) -> list[float]:
    return [node["Resources"].get(name, 0) for node in _alive()]


def largest_memory(plan: Plan) -> float:
    """Unknown while an autoscaler has yet to add the nodes. Ray counts its object store apart."""
    sizes = map(sum, zip(resource_of_each("memory"), resource_of_each("object_store_memory"), strict=True))
    return max(sizes) if plan.room(live_nodes()) else UNKNOWN_MEMORY


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def on_nodes(*ids: str) -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": ids[0] if len(ids) == 1 else f"in({','.join(ids)})"}


def autoscales(connection: Connection) -> bool:
    """Ray has no public call for this. In `ray status`, only an autoscaler's nodes have a type of their own."""
    if connection.kind == "private":
        return False
    status = [sys.executable, "-m", "ray.scripts.scripts", "status", "--address", ray.get_runtime_context().gcs_address]
    shown = subprocess.run(status, capture_output=True, text=True, timeout=PROBE_SECONDS).stdout
    types = re.findall(r"^ \d+ (\S+)$", shown.partition("Pending:")[0], re.MULTILINE)
    return any(not re.fullmatch(r"node_[0-9a-f]+", name) for name in types)


def plan_for(compute: Compute, trials: int, connection: Connection, **more: Any) -> Plan:
    """For the nodes that are there, or else for those that an autoscaler may add. `more` goes to `make_plan`."""
    options = {name: getattr(compute, name) for name in ("workers", "concurrent", "threads", "device")}
    nodes = live_nodes()
    if connection.kind == "private" and not torch.cuda.is_available():
        nodes = [Node(node.cpus) for node in nodes]
    try:
        return make_plan(nodes, trials=trials, **options, **more)
    except InputError:
        if not autoscales(connection):
            raise
    use_gpus = compute.device == "gpu" or (compute.device == "auto" and any(node.gpus for node in nodes))
    concurrent = max(1, min(compute.concurrent or 1, trials))
    return Plan(
        compute.workers, concurrent, compute.threads or 1, int(use_gpus), compute.threads or 1, compute.device == "gpu"
    )


def check_gpus() -> None:
    """On one node of each kind. Where all are busy this gives up, and each worker checks its own as it starts."""
    kinds = {node["Labels"].get("ray.io/accelerator-type"): node for node in _alive() if node["Resources"].get("GPU")}
    # Its process ends, so that no trial finds a CUDA context in its way.
    task = ray.remote(num_cpus=0, num_gpus=0.001, max_calls=1, max_retries=0)(unusable_gpu)
    asked = {task.options(label_selector=on_nodes(node["NodeID"])).remote(): node for node in kinds.values()}
    answered, silent = ray.wait(list(asked), num_returns=len(asked), timeout=PROBE_SECONDS / 2) if asked else ([], [])
    for answer in silent:
        ray.cancel(answer, force=True)
    for answer in answered:
        with suppress(ray.exceptions.RayError):  # `check_nodes` names a node that lacks the package.
            if problem := ray.get(answer):
                raise InputError(f"On node {asked[answer]['NodeManagerHostname']}, {problem}")


def describe_plan(plan: Plan) -> str:
    nodes = live_nodes()
    cores, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    line = f"Plan: {plan}, on {count(len(nodes), 'node')} with {count(cores, 'core')} and {count(gpus, 'GPU')}."
    fits = plan.room(nodes) >= plan.workers * plan.concurrent
    return line if fits else f"{line} The cluster's autoscaler will be asked for more."


def check_nodes(written: Path | None = None, read: Sequence[Path] = ()) -> list[str]:
    """Refuse a working node with other packages. Returns the nodes that share the folder and see the files."""
    others = [node for node in _alive() if node["NodeID"] != this_node() and node["Resources"].get("CPU")]
    # A folder of the same name isn't enough: it must hold a file that this node has just made.
    markers = [written / f".shared-{uuid.uuid4().hex}"] if written and others else []

    # A local function travels by value, so it also runs where the package is missing.
    def probe(paths: list[Path]) -> tuple[dict[str, str], bool]:
        try:
            from raytrain_neuro.cluster.environment import installed
        except ImportError:
            return {"raytrain-neuro": "missing or older"}, False
        return installed(), all(path.exists() for path in paths)

    try:
        for marker in markers:
            marker.touch()
        task = ray.remote(num_cpus=0, max_retries=0)(probe)
        asked = {task.options(label_selector=on_nodes(n["NodeID"])).remote([*markers, *read]): n for n in others}
        answered, silent = ray.wait(list(asked), num_returns=len(asked), timeout=PROBE_SECONDS) if asked else ([], [])
    finally:
        for marker in markers:
            marker.unlink(missing_ok=True)
    for answer in silent:
        ray.cancel(answer, force=True)
    sharing = [this_node()]
    for answer in answered:
        node = asked[answer]
        try:
            theirs, sees = ray.get(answer)
        except ray.exceptions.RayError:
            continue  # The node has just died. Workers compare their packages again as they start.
        if problem := mismatch(f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})", theirs, installed()):
            raise InputError(problem)
        sharing += [node["NodeID"]] if sees else []
    return sharing
