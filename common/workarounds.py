"""Workarounds for faults in libraries. Each names the version that needs it: try without it when that pin moves."""

import contextlib
import logging
import os
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch

NO_TIME_LIMIT = timedelta(days=30)
# Warnings that the pinned libraries give in ordinary runs, and about which a user can do nothing.
NOISY_WARNINGS = (
    r"`torch\.(jit|distributed)\.\w+` is deprecated",  # torch 2.13, of DeepSpeed 0.20.3's calls
    r"`broadcast_buffers` is deprecated",  # torch 2.13, of accelerate 1.16.0's call
    r"FSDP2-wrapped module \(FSDP\w+LM\) returned a view",  # torch 2.13; nothing writes to the token losses
    r"Detected call of `lr_scheduler\.step\(\)` before",  # a resumed run replays its schedule
    r"Experiment logs directory .* exists",  # lightning 2.6.6; a resumed run writes its metrics.csv anew
)
NOISY_LOGGERS = (
    "accelerate bitsandbytes datasets DeepSpeed huggingface_hub lightning lightning.fabric torch transformers"
)


def silence_known_noise() -> None:
    """Hides the libraries' routine messages. Other warnings, a recipe's own among them, still show."""
    for message in NOISY_WARNINGS:
        warnings.filterwarnings("ignore", message)
    for name in NOISY_LOGGERS.split():
        logger = logging.getLogger(name)
        logger.setLevel(logging.ERROR)
        logger.addFilter(lambda record: record.levelno >= logging.ERROR)  # DeepSpeed resets its level when imported
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.WARNING)  # a wait for a rate limit is no hang


def avoid_cudnn_attention() -> None:
    """Keeps SDPA off cuDNN, which torch 2.13 prefers on an H100 or B200. There cuDNN 9.20 decodes wrongly with few key
    heads (pytorch#193893), can give NaN in backward (pytorch#196678), and builds a plan for each new shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def wait_without_limit() -> None:
    """Lifts the time limit of every group, and of those to come (torch 2.13 has no public way). One step on long rows
    can outlast it, and the run's watchdog ends a real stall."""
    c10d: Any = torch.distributed.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = NO_TIME_LIMIT
    for group in c10d._world.pg_map:
        c10d._set_pg_timeout(NO_TIME_LIMIT, group)


def wait_for_gloo_threads() -> None:
    """Waits at exit until gloo's threads are asleep (torch 2.13). They outlive their group, and take the GIL to free a
    finished collective's tensors. One that still waits for it when Python shuts down aborts the process."""

    def is_busy(thread_id: int) -> bool:
        with contextlib.suppress(psutil.Error):  # it has ended, or this is not Linux
            thread = psutil.Process(thread_id)
            return thread.name() == "pt_gloo_runloop" and thread.status() != psutil.STATUS_SLEEPING
        return False

    for _ in range(200):
        time.sleep(0.05)
        if not any(is_busy(thread.id) for thread in psutil.Process().threads()):
            return


def let_other_nodes_leave_first() -> None:
    """Delays node 0's exit (torch 2.13). Its torchrun hosts the exit barrier, and can close it on a later node, which
    then prints a traceback."""
    if os.environ.get("GROUP_RANK") == "0" and os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
        time.sleep(3)


def clear_stale_build_locks() -> None:
    """Deletes build locks that no process holds open (DeepSpeed 0.20.3). It compiles its ops on first use under such a
    file; a kill leaves the file, and the next start would wait for it forever."""
    from torch.utils.cpp_extension import get_default_build_root

    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    for lock in [*root.glob("*/lock"), *root.glob("*/*/lock")]:
        with contextlib.suppress(FileNotFoundError):
            made = lock.stat().st_mtime_ns
            if _is_open(lock):
                continue
            time.sleep(2)  # its owner may be just releasing it, and another process may then make a new one
            if not _is_open(lock) and lock.stat().st_mtime_ns == made:
                lock.unlink()


def _is_open(path: Path) -> bool:
    files = (file for process in psutil.process_iter(["open_files"]) for file in process.info["open_files"] or [])
    return str(path.resolve()) in (file.path for file in files)


def collectives_begun() -> int:
    """Counts the collectives that this rank has begun in all its groups (torch 2.13 has no public way)."""
    import torch.distributed as dist

    with contextlib.suppress(AttributeError, RuntimeError):
        groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
        return sum(
            group._get_backend(device)._get_sequence_number_for_group()
            for group in groups
            for device in group._device_types
        )
    return 0


def forget_engines() -> None:
    """Resets what accelerate 1.16.0 and DeepSpeed 0.20.3 keep for the whole process, so that another run can start."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
    if groups := sys.modules.get("deepspeed.utils.groups"):
        vars(groups)["_WORLD_GROUP"] = None
        vars(sys.modules["deepspeed.comm.comm"])["cdb"] = None
