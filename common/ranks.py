"""The processes of a run, and the few things that they must agree on."""

import functools
import os
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from common import cleanup, network, stop, workarounds
from common.errors import UserError
from common.hints import hint

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def on_node() -> int:
    """Returns the ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or world_size())  # DeepSpeed's name


def is_main() -> bool:
    return rank() == 0


def on_gpu() -> bool:
    return os.environ.get("DEVICE") != "cpu" and torch.cuda.is_available()


def device() -> torch.device:
    """Returns this rank's device."""
    if on_gpu():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cpu")


def require_gpus(wanted: int) -> None:
    """Stops unless this machine has that many GPUs."""
    present = torch.cuda.device_count()
    if wanted > present:
        raise UserError(
            f"{wanted} GPUs were asked for, but this machine has {present}. Ask for fewer, "
            "or set DEVICE=cpu to run that many ranks on the CPU."
        )


def _require_kernels() -> None:
    """Stops on a GPU that is older than all that this torch was built for."""
    built = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    major, minor = torch.cuda.get_device_capability()
    if built and not torch.version.hip and 10 * major + minor < min(built):
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()} (sm_{major}{minor}). "
            "Install a build of torch for an older CUDA, or use a newer GPU."
        )


def connect(even_alone: bool = False) -> None:
    """Joins the ranks that a launcher started. DeepSpeed and FSDP need a group `even_alone`."""
    # The GPUs are counted through the driver, which can be too old for this torch to use them.
    asked = os.environ.get("DEVICE")
    if not on_gpu() and asked != "cpu" and (asked == "cuda" or torch.cuda.device_count()):
        fix = f"Update the NVIDIA driver to one for CUDA {torch.version.cuda}" if torch.version.cuda else ""
        raise UserError(
            f"torch {torch.__version__} cannot use a GPU here. {fix or 'Install its CUDA build'}; `{hint('doctor')}` "
            "checks both. To train on the CPU, set DEVICE=cpu."
        )
    if device().type == "cuda":
        require_gpus(device().index + 1)
        torch.cuda.set_device(device())
        _require_kernels()
    if even_alone and "WORLD_SIZE" not in os.environ:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        os.environ.pop("MASTER_PORT", None)  # any free one will do
    is_new = not dist.is_initialized()
    if "WORLD_SIZE" in os.environ and is_new:
        network.choose_interface()
        dist.init_process_group("cuda:nccl,cpu:gloo" if device().type == "cuda" else "gloo")
    if world_size() > 1:
        workarounds.wait_without_limit()
    cleanup.at_end(workarounds.forget_engines)
    if is_new and dist.is_initialized() and world_size() == 1:  # a launcher's ranks stay joined for the next run
        cleanup.at_end(dist.destroy_process_group)
    expected = int(os.environ.get("RECIPES_WORLD_SIZE", world_size()))
    if world_size() != expected:
        raise UserError(f"NODES x GPUS is {expected}, but {world_size()} ranks started. Check both on every node.")
    if world_size() > 1:
        _patient_group()


def layout(devices: int | None, nodes: int) -> tuple[int, int, str | None]:
    """Returns the ranks on each node, the nodes, and what has started this process: "torchrun", "launcher" (ours, for
    one process) or None. Unless that is torchrun, an engine may start as many ranks as are asked for. 0 `devices` is
    the CPU."""
    if devices == 0:
        os.environ["DEVICE"] = "cpu"
    started_by = None
    if "RANK" in os.environ:
        started_by = "torchrun"
        world = int(os.environ["WORLD_SIZE"])
        local = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or world)
        if (devices or local) != local:
            raise UserError(f"--devices is {devices}, but the launcher started {local} ranks. Set GPUS instead.")
        if nodes not in (1, world // local):
            raise UserError(f"--num_nodes is {nodes}, but the launcher has {world // local}. Set NODES instead.")
        devices, nodes = local, world // local
        network.choose_interface()
    elif os.environ.pop("RECIPES_WORLD_SIZE", None):
        started_by = "launcher"
    elif "LOCAL_RANK" in os.environ:  # one of the ranks that the engine has started
        stop.follow(os.getppid())
    if nodes == 1 and started_by != "torchrun":
        network.stay_on_loopback()
    if on_gpu() or os.environ.get("DEVICE") == "cuda":
        require_gpus(devices or 1)
    return devices or 1, nodes, started_by


def adopt(global_rank: int, local_rank: int, ranks_on_node: int) -> None:
    """As `connect`, for ranks that an engine has started and joined."""
    if dist.is_initialized():
        os.environ.update(RANK=str(global_rank), LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(ranks_on_node))
    connect()


@functools.cache
def _patient_group() -> dist.ProcessGroup:
    # Waiting on this group outlasts any tokenising or merging; a dead peer still fails it at once.
    return dist.new_group(backend="gloo", timeout=workarounds.NO_TIME_LIMIT)


def all_gather(value: T) -> list[T]:
    """Returns every rank's value on every rank. It waits without a time limit."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_patient_group())
    return values


def barrier() -> None:
    """Waits for all ranks, however long they take."""
    all_gather(None)


def on_main(work: Callable[[], T]) -> T:
    """Runs `work` on rank 0 and gives every rank its result or its UserError."""
    outcome: Any = None
    if is_main():
        try:
            outcome = work()
        except UserError as error:
            outcome = error
    outcome = all_gather(outcome)[0]
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def all_reduce_sum(value: torch.Tensor) -> torch.Tensor:
    """Returns the sum over all ranks, on every rank."""
    value = value.detach().clone()
    if world_size() > 1:
        dist.all_reduce(value)
    return value


def sum_gradients(gradients: list[torch.Tensor], group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Sums these gradients in place over a group of ranks, by default all. Returns this rank's share of their squared
    norm: the shares of the group add up to it."""
    copies = group.size() if group else world_size()
    if copies > 1 and gradients:  # as one message, not thousands
        flat = torch.nn.utils.parameters_to_vector(gradients)
        dist.all_reduce(flat, group=group)
        torch._foreach_copy_([x.view(-1) for x in gradients], flat.split([x.numel() for x in gradients]))
    return torch.nn.utils.get_total_norm(gradients).to(device()) ** 2 / copies


def require_shared(folder: Path, flag: str) -> None:
    """Stops unless every rank sees the same `folder`, which the flag `flag` names."""
    if world_size() == 1:
        return
    probe = folder / all_gather(f".partial-probe-{uuid.uuid4().hex}")[0]

    def touch() -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            probe.touch()
        except OSError:  # read-only, which is enough for a complete cache
            return folder
        return probe

    probe = on_main(touch)
    deadline = time.monotonic() + 10  # network file systems cache directory listings
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [index for index, seen in enumerate(all_gather(probe.exists())) if not seen]
    if probe != folder:
        on_main(probe.unlink)
    if blind:
        raise UserError(f"Ranks {blind} cannot see {folder}. Point {flag} at a file system that all nodes share.")
