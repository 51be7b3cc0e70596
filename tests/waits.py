"""Notes each place where a run reads a tensor on the host. On CUDA, every one of those waits for the device."""

import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common.run import TrainingRun
from fast_lm.model import experts

OURS = tuple(str(Path(__file__).parent.parent / folder) for folder in ("common", "fast_lm", "recipes"))


def caller(frame):
    """The nearest code outside torch, if it is ours or a model's. An engine's own waits are not ours to remove."""
    while "/torch/" in frame.f_code.co_filename or frame.f_code.co_filename == __file__:
        frame = frame.f_back
    path = frame.f_code.co_filename
    if path.startswith(OURS) or "/transformers/models/" in path or path.endswith("masking_utils.py"):
        return f"{Path(path).name}:{frame.f_code.co_name}"


def record(log, chunk_elements):
    def note(frame):
        if place := caller(frame):
            with open(log, "a") as file:
                file.write(place + "\n")

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            tags = set(operation.tags)
            if operation is torch.ops.aten.index.Tensor:
                waits = any(index is not None and index.dtype == torch.bool for index in args[1])
            else:
                waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & tags
            if waits and not (kwargs or {}).get("output_size"):
                note(sys._getframe())
            return operation(*args, **kwargs or {})

    def copies(frame, event, function):
        if event == "c_call" and isinstance(getattr(function, "__self__", None), torch.Tensor):
            if function.__name__ in ("tolist", "cpu", "numpy"):
                note(frame)

    start_step, reads = TrainingRun.start_step, Reads()

    def watch_the_second_step(run, step):
        if step == 2:
            reads.__enter__()
            sys.setprofile(copies)
        elif step == 3:
            sys.setprofile(None)
            reads.__exit__(None, None, None)
        start_step(run, step)

    TrainingRun.start_step = watch_the_second_step
    experts.CHUNK_ELEMENTS["cpu"] = chunk_elements or experts.CHUNK_ELEMENTS["cuda"]
