#!/bin/bash
# Trains on a Ray cluster inside a Slurm job, and requeues itself at each time limit:
#     sbatch examples/slurm/train.sbatch /shared/runs/a grpo policy.ranks=8
# Options to sbatch override these. RAY_START_OPTIONS is added to each `ray start`.
#SBATCH --job-name=raykeep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -eu
run_dir=${1:?give the run folder, the config and any overrides}
shift

address() {
    python -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' \
        "$(sinfo --noheader --Node --nodes="$SLURMD_NODENAME" --format=%o | head -n 1)"
}
start_ray() {
    # shellcheck disable=SC2086
    exec ray start --block --disable-usage-stats --node-ip-address="$(address)" \
        --num-cpus="$SLURM_CPUS_PER_TASK" "$@" ${RAY_START_OPTIONS:-}
}
finished_steps() {
    raykeep status --json "$run_dir" 2>/dev/null |
        python -c 'import json, sys; print(json.loads(sys.stdin.read() or "{}").get("step", 0))'
}
export -f address start_ray
RAY_ADDRESS=$(address):6379
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_ADDRESS RAY_AUTH_TOKEN RAY_AUTH_MODE=token

# Slurm warns this shell alone, so raykeep can finish its step while Ray is still there.
warned= job=
trap 'warned=yes; [[ -z $job ]] || kill -USR1 "$job"' USR1
trap : TERM # raykeep gets that one itself

start_ray --head --port=6379 &
head=$!
# Without cgroups, Slurm loses sight of what this shell leaves behind, and its port stays taken.
stop_head() { ! kill "$head" 2>/dev/null || wait "$head" || :; }
trap stop_head EXIT
if ((others = SLURM_JOB_NUM_NODES - 1)); then
    srun --nodes="$others" --ntasks="$others" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        --exclude="$SLURMD_NODENAME" --no-kill --kill-on-bad-exit=0 --wait=0 \
        bash -c 'until (: </dev/tcp/"${RAY_ADDRESS/://}") 2>/dev/null; do sleep 1; done
            start_ray --address="$RAY_ADDRESS"' &
fi

# raykeep refuses actors that the cluster cannot hold, so wait for all of it.
timeout 600 python - <<'END'
import os, time, ray
ray.init(logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
END

before=$(finished_steps)
if [[ -n $warned ]]; then
    echo "The time limit's warning came before the training began; ask for more time" >&2
    exit 1
fi
# Slurm adds no node to a running job, so there is no use in waiting long for one.
raykeep run --grace 500 "$@" run_dir="$run_dir" cluster.room_timeout=60 &
job=$!
# A trapped signal ends a `wait` early.
while status=0 && wait "$job" || status=$?; kill -0 "$job" 2>/dev/null; do :; done

# 75 is a clean stop. One that has gained no step would be requeued for ever.
if [[ $status == 75 && -n $warned ]] && (($(finished_steps) > before)); then
    stop_head
    trap - EXIT
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
