# shellcheck shell=bash
# Sourced by the launchers. It works out NODES, GPUS, NODE_RANK, MASTER_ADDR and MASTER_PORT, and defines `supervise`.
#
# The engines' launchers turn every exit status into 1, pass signals on badly and kill ranks after 30 seconds. So they
# run in a process group of their own with signals blocked, and the ranks talk to this script through a folder (see
# common/stop.py).
set -euo pipefail
trap '' PIPE # Ctrl-C also ends the `tee` that reads our output
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

tell() { printf '%s\n' "$*" >&2 || true; }

refuse() {
  tell "error: $*"
  exit 2
}

[[ $# -gt 0 ]] || refuse "Name a recipe: bash $0 recipes/NAME.py [flags]"
[[ -f $1 ]] || refuse "No recipe at $1. Give the path of a file, such as recipes/coder_sft.py."
for name in NODES GPUS; do
  [[ ${!name:-1} =~ ^[1-9][0-9]*$ ]] || refuse "$name=${!name} must be a whole number above 0."
done
for name in NODE_RANK MASTER_PORT GRACE_SECONDS; do
  [[ ${!name:-0} =~ ^[0-9]+$ ]] || refuse "$name=${!name} must be a whole number."
done
[[ ${DEVICE:-cuda} =~ ^(cpu|cuda)$ ]] || refuse "DEVICE=$DEVICE must be cpu or cuda."

end_ranks() {
  local file pids=()
  for file in "$RECIPES_SIGNALS"/pid-*; do
    [[ -e $file ]] && pids+=("${file##*-}")
  done
  # Stopped first, so that none lives to report the others' end as an error of its own.
  kill -STOP -- "-$engine" ${pids[@]+"${pids[@]}"} 2>/dev/null || true
  { kill -KILL -- "-$engine" ${pids[@]+"${pids[@]}"}; wait "$engine"; } 2>/dev/null || true
}

request_stop() {
  # Before training there is nothing to save, and a second Ctrl-C means now.
  if [[ (! -e $RECIPES_SIGNALS/training && -z ${HOSTFILE:-}) || ($1 == 130 && -n $deadline) ]]; then
    end_ranks
    exit "$1"
  fi
  : >"$RECIPES_SIGNALS/stop"
  deadline=${deadline:-$((SECONDS + ${GRACE_SECONDS:-900}))}
}

# A rank that is frozen, or that holds Python's lock, cannot report a stall itself.
watch_pulse() {
  local pulse=
  { read -r pulse <"$RECIPES_SIGNALS/pulse"; } 2>/dev/null || true
  quiet=$((quiet + (SECONDS > last_look))) last_look=$SECONDS # so the time of a suspended job does not count
  if [[ $pulse != "$last_pulse" ]]; then last_pulse=$pulse quiet=0; fi
  if [[ -n $pulse ]] && ((quiet > ${pulse%% *} + 20)); then
    echo "error: The run stalled: no step finished within --stall_minutes." >"$RECIPES_SIGNALS/stalled"
  fi
}

end_stalled_run() {
  local file rank
  sleep 2 || true
  tell "$(<"$RECIPES_SIGNALS/stalled")"
  for file in "$RECIPES_SIGNALS"/pid-*; do
    [[ -e $RECIPES_SIGNALS/answered-${file##*-} ]] && continue
    rank=$(<"$file")
    tell "Here rank $rank (process ${file##*-}) does not answer. Its stack, if it can print one:"
    { kill -USR2 "${file##*-}" && kill -CONT "${file##*-}" && sleep 0.3; } 2>/dev/null || true
  done
  end_ranks
  exit 1
}

supervise() {
  RECIPES_SIGNALS=$(mktemp -d) deadline= told=${HOSTFILE:-} last_pulse= last_look=0 quiet=0
  export RECIPES_SIGNALS RECIPES_LAUNCHER=$$
  trap 'rm -rf "$RECIPES_SIGNALS"' EXIT
  set -m
  "$python" -S -c '
import os, sys
from signal import *
pthread_sigmask(SIG_BLOCK, [SIGTERM, SIGUSR1, SIGINT, SIGHUP])
os.execvp(sys.argv[1], sys.argv[1:])' "$@" </dev/null &
  engine=$!
  set +m
  trap 'request_stop 130' INT
  trap 'request_stop 143' TERM USR1 HUP
  while kill -0 "$engine" 2>/dev/null && [[ ! -e $RECIPES_SIGNALS/error && ! -e $RECIPES_SIGNALS/stalled ]]; do
    if [[ -n $deadline ]] && ((SECONDS > deadline)); then
      end_ranks
      tell "error: The ranks did not save within GRACE_SECONDS=${GRACE_SECONDS:-900}. The last checkpoint stands."
      exit 1
    fi
    if [[ -n $deadline && -z $told ]]; then # not in the trap, which may run while stderr is redirected
      told=yes && tell "Stopping: the ranks save at the end of this step."
    fi
    watch_pulse
    { sleep 0.1; } 2>/dev/null || true
  done
  if [[ -e $RECIPES_SIGNALS/stalled ]]; then end_stalled_run; fi
  if [[ -e $RECIPES_SIGNALS/error ]]; then
    end_ranks
    tell "$(<"$RECIPES_SIGNALS/error")"
    exit 2
  fi
  local status=0
  wait "$engine" || status=$?
  if ((status == 137)); then
    tell "error: The run was killed, perhaps for lack of memory: lower --micro_batch_size or --max_length."
  fi
  exit "$status"
}

supervise_torchrun() {
  if ((RECIPES_WORLD_SIZE == 1)); then supervise "$python" "$@"; fi
  supervise "${run_module[@]}" torch.distributed.run --nnodes "$NODES" --node-rank "$NODE_RANK" --nproc-per-node "$GPUS" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" -- "$@"
}

python=$(bash "$root/launch/python.sh")
count_gpus() { "$python" -W ignore -c 'import torch; print(torch.cuda.device_count())'; }

# A dry run for GPUs that this machine lacks plans for them in one process.
if [[ " $* " =~ \ --dry[_-]run\  && -n ${GPUS:-} && -z ${DEVICE:-}${HOSTFILE:-} ]] && ((GPUS > $(count_gpus))); then
  set -- "$1" --plan_gpus $((${NODES:-1} * GPUS)) "${@:2}"
  DEVICE=cpu NODES=1 GPUS=1 NODE_RANK=0
fi
if [[ -n ${HOSTFILE:-} ]]; then PYTHON=$python supervise "$python" "$root/launch/over_ssh.py" "$0" "$@"; fi

NODES=${NODES:-1}
if ((NODES > 1)) && [[ -z ${MASTER_ADDR:-} || -z ${NODE_RANK:-} ]]; then
  refuse "NODES=$NODES needs MASTER_ADDR (the address of node 0) and NODE_RANK (0 to $((NODES - 1))) on every node."
fi
NODE_RANK=${NODE_RANK:-0}
((NODE_RANK < NODES)) || refuse "NODE_RANK=$NODE_RANK must be below NODES=$NODES."

if [[ -d $root/common ]]; then export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}; fi # in a clone

if [[ ${DEVICE:-} != cpu ]]; then
  present=$(count_gpus)
  if [[ -z ${GPUS:-} && -z ${DEVICE:-} ]] && ((present == 0)); then
    DEVICE=cpu
  elif ((${GPUS:-1} > present)); then
    refuse "GPUS=${GPUS:-1}, but this machine has $present GPUs. Ask for fewer, or add DEVICE=cpu to run the ranks on the CPU."
  else
    DEVICE=cuda GPUS=${GPUS:-$present}
  fi
fi
GPUS=${GPUS:-1}
export DEVICE DS_ACCELERATOR=$DEVICE RECIPES_WORLD_SIZE=$((NODES * GPUS))
# With huge pages, a fresh tensor on the CPU costs one page fault for each 2 MB and not 512.
if [[ $DEVICE == cpu ]]; then export CUDA_VISIBLE_DEVICES='' THP_MEM_ALLOC_ENABLE=${THP_MEM_ALLOC_ENABLE:-1}; fi
# Every micro-batch has new shapes, which would fragment fixed segments. Under WSL2, some GPUs lack the other kind.
if [[ -z ${PYTORCH_ALLOC_CONF:-} && $(uname -r) != *[Mm]icrosoft* ]]; then
  export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF-expandable_segments:True}
fi
if ((RECIPES_WORLD_SIZE > 1)); then
  cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
  export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > GPUS ? cores / GPUS : 1))}
fi

run_module=("$python" -m)
if ((NODES == 1)); then
  run_module+=(common.network) # so that the launcher's store listens only on loopback
  MASTER_ADDR=127.0.0.1
  MASTER_PORT=${MASTER_PORT:-$("$python" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')}
fi
export MASTER_PORT=${MASTER_PORT:-29500}
