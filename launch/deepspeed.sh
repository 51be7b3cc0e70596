#!/usr/bin/env bash
# [NODES=1 GPUS=8 DEVICE=cpu ...] bash launch/deepspeed.sh RECIPE [flags]      See docs/launching.md.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

if ((RECIPES_WORLD_SIZE == 1)); then supervise "$python" "$@"; fi

# DeepSpeed's per-node launcher, called directly: `deepspeed --num_gpus` would ignore CUDA_VISIBLE_DEVICES.
world=$("$python" -c '
import base64, json, os, sys
nodes, gpus = map(int, sys.argv[1:])
visible = os.environ.get("CUDA_VISIBLE_DEVICES")
devices = visible.split(",")[:gpus] if visible else list(range(gpus))
print(base64.urlsafe_b64encode(json.dumps({f"node{n}": devices for n in range(nodes)}).encode()).decode())
' "$NODES" "$GPUS")
supervise "$python" -m deepspeed.launcher.launch --world_info "$world" --node_rank "$NODE_RANK" \
  --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" --log_level error "$@"
