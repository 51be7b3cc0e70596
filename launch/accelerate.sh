#!/usr/bin/env bash
# [NODES=1 GPUS=8 DEVICE=cpu ...] bash launch/accelerate.sh RECIPE [flags]      See docs/launching.md.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# `accelerate launch --cpu` starts one process, however many are asked for.
if [[ $DEVICE == cpu ]] || ((RECIPES_WORLD_SIZE == 1)); then supervise_torchrun "$@"; fi

supervise "${run_module[@]}" accelerate.commands.launch --multi_gpu --gpu_ids all --num_machines "$NODES" --machine_rank "$NODE_RANK" \
  --num_processes "$RECIPES_WORLD_SIZE" --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" \
  --same_network --mixed_precision no --dynamo_backend no "$@"
