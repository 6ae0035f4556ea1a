"""What the cluster has, and whether its nodes see the same files."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain_neuro.cluster.plan import Node, Plan, make_plan
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.progress import Progress
from raytrain_neuro.results.request import Compute
from raytrain_neuro.wording import count

MOST_NODES_OF_A_KIND = 256


def live_nodes() -> list[Node]:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(node.get("CPU", 0), node.get("GPU", 0)) for node in resources]


def possible_nodes() -> list[Node]:
    """The nodes that an autoscaling cluster may grow to. Empty for a fixed one."""
    config = ray._private.state.state.get_cluster_config()
    return [
        Node(group.resources.get("CPU", 0), group.resources.get("GPU", 0))
        for group in (config.node_group_configs if config else [])
        for _ in range(MOST_NODES_OF_A_KIND if group.max_count < 0 else min(group.max_count, MOST_NODES_OF_A_KIND))
    ]


def plan_for(compute: Compute, trials: int, progress: Progress, *, independent: bool = False) -> Plan:
    """Make and announce the plan, counting the nodes that an autoscaler can add."""
    options: dict[str, Any] = {"workers": compute.workers, "concurrent": compute.concurrent, "device": compute.device}
    nodes, possible = live_nodes(), possible_nodes()
    plan = make_plan(possible or nodes, trials=trials, independent=independent, **options)
    cores, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    progress.notice(
        f"Plan: {plan}, on {count(len(nodes), 'node')} with {count(cores, 'core')} and {count(gpus, 'GPU')}."
    )
    if plan.room(nodes) < plan.workers * plan.concurrent:
        progress.notice("Waiting for the cluster's autoscaler to add nodes.")
    return plan


def smallest_object_store() -> float:
    return min(node["Resources"].get("object_store_memory", 0) for node in ray.nodes() if node["Alive"])


def on_this_node() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


@ray.remote(num_cpus=0, max_retries=0)
def _missing(paths: list[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]


def check_shared(written: Sequence[Path], read: Sequence[Path]) -> None:
    """Refuse folders to write, and files to read, that another working node can't see."""
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here and node["Resources"].get("CPU")]
    if not others:
        return
    with ExitStack() as stack:
        # A folder of the same name isn't enough: it must hold a file that this node has just made.
        shown = {str(path): path for path in read}
        for folder in written:
            marker = folder / f".shared-{uuid.uuid4().hex}"
            marker.touch()
            stack.callback(marker.unlink)
            shown[str(marker)] = folder
        for node in others:
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
            try:
                missing = ray.get(_missing.options(scheduling_strategy=strategy).remote(list(shown)))
            except ray.exceptions.RayTaskError as error:
                raise InputError(
                    f"Node {name} can't run raytrain-neuro. Is it installed there? {error.cause}"
                ) from error
            except ray.exceptions.RayError:
                continue  # The node has just died, and nothing will be placed on it.
            if missing:
                raise InputError(
                    f"Node {name} can't see {shown[missing[0]]}. Put --data, --out and --cache-dir on storage "
                    "that every node mounts at the same path."
                )
