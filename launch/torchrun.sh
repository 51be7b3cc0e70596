#!/usr/bin/env bash
# [NODES=1 GPUS=8 DEVICE=cpu ...] bash launch/torchrun.sh RECIPE [flags]      See docs/launching.md.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

supervise_torchrun "$@"
