#!/bin/bash
# Runs a search on one or several Slurm nodes. Activate the environment that has raytrain-neuro, then:
#
#   sbatch --nodes=4 --gpus-per-node=4 --mem=64G examples/slurm.sh \
#       --space mtm_10m --data /shared/recordings --out /shared/runs/mtm
#
# Two minutes before the time limit, the search saves its trials and ends. The same command goes on from there.
# `scontrol requeue` and a plain `scancel` end Ray at once, so trials then go on from their last checkpoints.
#SBATCH --ntasks-per-node=1 --cpus-per-task=16 --time=12:00:00
#SBATCH --requeue --open-mode=append --signal=B:TERM@120
set -euo pipefail

fail() { echo "error: $*" >&2; exit 1; }

cores=$SLURM_CPUS_PER_TASK
megabytes=${SLURM_MEM_PER_NODE:-$((cores * ${SLURM_MEM_PER_CPU:-0}))}
((megabytes > 0)) || fail "Give sbatch an amount of memory, with --mem or --mem-per-cpu."
join_seconds=${JOIN_SECONDS:-300}

# Only the environment carries the token, because other users can read command lines.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# New at each start, so that a requeued job can't read its old address. Short, because it holds Ray's sockets.
temp=$(mktemp -d "${RAY_TMPDIR:-/tmp}/ray-XXXXXX")
steps=()
# Ending an srun ends its step on every node. The log then shows the steps as killed, which is no fault.
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT
trap 'exit 143' TERM

# Left alone, Ray counts the whole machine and takes fixed ports. With port 0, the system picks a free one.
start_ray() { # NODE_COUNT SRUN_OPTION RAY_OPTION...
    srun --nodes="$1" --ntasks="$1" "$2" --export=ALL --cpus-per-task="$cores" --mem="${megabytes}M" \
        ${SLURM_GPUS_PER_NODE:+"--gpus-per-node=$SLURM_GPUS_PER_NODE"} \
        ray start --block --num-cpus="$cores" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
        --memory=$((megabytes * 7 / 10 << 20)) --object-store-memory=$((megabytes * 3 / 10 << 20)) \
        --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 "${@:3}" &
    steps+=($!)
}

wait_for() { # WHAT COMMAND...
    until "${@:2}"; do
        for step in "${steps[@]}"; do kill -0 "$step" 2>/dev/null || fail "Ray ended while waiting for $1."; done
        ((SECONDS < join_seconds)) || fail "Waited $join_seconds s for $1. JOIN_SECONDS sets this limit."
        sleep 0.5
    done
}

all_joined() {
    timeout 30 python -c 'import ray, sys
ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]))' "$address" "$SLURM_JOB_NUM_NODES"
}

# Ray's client server can't be turned off, and refuses port 0.
client_port=$(python -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
start_ray 1 --nodelist="$SLURMD_NODENAME" \
    --head --port=0 --ray-client-server-port="$client_port" --include-dashboard=false --temp-dir="$temp"
wait_for "Ray's head to start" test -s "$temp/ray_current_cluster"
address=$(<"$temp/ray_current_cluster")
if ((SLURM_JOB_NUM_NODES > 1)); then
    start_ray $((SLURM_JOB_NUM_NODES - 1)) --exclude="$SLURMD_NODENAME" --address="$address"
    # The search plans with the nodes that it finds at its start.
    wait_for "all $SLURM_JOB_NUM_NODES nodes to join $address" all_joined
fi

# In the background, because bash runs no trap during a foreground command.
raytrain-neuro tune "$@" --resume --address "$address" &
search=$!
trap 'kill "$search" 2>/dev/null || true' TERM
# A signal ends `wait` early, and Ray has to outlive the saving.
while kill -0 "$search" 2>/dev/null; do wait "$search" || true; done
wait "$search"
