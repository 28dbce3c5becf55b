#!/bin/bash
# A launcher as users write it: its own lighthouse, its own replicas, and its own restarts.
#SBATCH --nodes=3 --ntasks-per-node=1
export PYTHONPATH=$PWD
(until torchft_lighthouse --min_replicas 1 --join_timeout_ms 3000 --heartbeat_timeout_ms 1500; do :; done) &
TORCHFT_LIGHTHOUSE=http://$(hostname):29510
export TORCHFT_LIGHTHOUSE NUM_REPLICA_GROUPS=2

start() {
    local on=()
    # Under SLURM a replica moves to the next node with each restart.
    if [ -n "$SLURM_JOB_ID" ]; then on=(srun --overlap --nodes=1 --ntasks=1 --relative=$((($1 + $2) % 3))); fi
    REPLICA_GROUP_ID=$1 "${on[@]}" torchrun --standalone "${@:3}"
}

replicas=()
for replica in 0 1; do
    (for try in 0 1 2 3; do start "$replica" "$try" "$@" && break; done) &
    replicas+=($!)
done
wait "${replicas[@]}"
