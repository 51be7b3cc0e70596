#!/usr/bin/env bash
# sbatch --nodes 2 --gpus-per-node 8 --exclusive --time 24:00:00 launch/slurm.sh RECIPE [flags]
# For a part of a node, give --cpus-per-gpu and --mem-per-gpu instead of --exclusive. See docs/launching.md.
# Submit it from the repository, or set RECIPES_ROOT. LAUNCHER is torchrun (the default), accelerate or deepspeed.
#SBATCH --job-name=llm-recipes
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ -z ${SLURM_JOB_ID:-} ]]; then
  echo "error: This is a batch script. Submit it: sbatch --nodes 1 --gpus-per-node 8 $0 RECIPE [flags]" >&2
  exit 2
fi
root=${RECIPES_ROOT:-$SLURM_SUBMIT_DIR} # Slurm runs a copy of this file
PYTHON=$(bash "$root/launch/python.sh")
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export PYTHON NODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${hosts%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# shellcheck disable=SC2016  # SLURM_NODEID is to be read on each node
srun --kill-on-bad-exit bash -c 'NODE_RANK=$SLURM_NODEID exec bash "$@"' _ "$root/launch/${LAUNCHER:-torchrun}.sh" "$@" &
step=$!
out_of_time=
trap 'out_of_time=yes; kill -USR1 "$step"' USR1 # srun passes it on to the launcher of every node
trap : TERM                                     # pre-emption and scancel signal the launchers themselves

while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done # a trap ends `wait` early
status=0
wait "$step" || status=$?
if [[ -n $out_of_time ]] && ((status != 2)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
