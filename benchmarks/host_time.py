"""Times the host's work for a micro-batch of the cost model: real tiny tensors, all the blocks, and launches that do
nothing. Its argument is a `Case`, as JSON."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from benchmarks import micro_batch

TINY = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 16}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2}
ROUNDS = 5


def plain_torch() -> None:
    """A fixed amount of host work, as a yardstick for this machine at this moment."""
    x = torch.ones(4, 4)
    for _ in range(10_000):
        (x + x).view(-1)


def stand_ins() -> dict[str, Any]:
    """Has tensors on the CPU take the GPU's paths, and the device's work cost nothing."""
    return {
        "fast_lm.ops.kernels.Kernel.device_type": "cpu",
        "fast_lm.ops.kernels.Kernel.trial": lambda *_: None,
        "fast_lm.ops.triton_kernels.launch": lambda *_, **__: None,
        "fast_lm.ops.attention._has_varlen_kernel": lambda _: True,
        "fast_lm.ops.attention.VarlenKernel.forward": lambda _, q, *__: (torch.empty_like(q), q.new_empty(1)),
        "fast_lm.ops.attention.VarlenKernel.backward": lambda _, grad, *x: tuple(map(torch.empty_like, x[:3])),
        "fast_lm.model.experts.CHUNK_ELEMENTS": {"cpu": 2**29},
        "fast_lm.model.blocks.release_holes": lambda _: None,
        "torch.nn.functional.rms_norm": lambda x, *_: x.neg(),  # one operation each way, as on a GPU
        "torch.nn.functional.grouped_mm": lambda a, b, offs: a.new_empty(len(a), b.shape[2]),
        "torch.Tensor.is_cuda": True,
        "torch.cuda.get_device_capability": lambda *_: (9, 0),
    }


def seconds_of(work: Callable[[], Any]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def host_ratio(case: micro_batch.Case) -> float:
    """Returns the time as a multiple of the yardstick's."""
    # The masters are bf16 and the products fp32, so every cast happens, without the paths for a CPU's bf16.
    case = replace(case, length=2, rows=2, shape=TINY, flags=case.flags | {"dtype": "fp32"})
    built, device = micro_batch.build(case, case.layers), torch.device("cpu")
    for weight in built.model.parameters():
        weight.data = weight.data.bfloat16() if weight.requires_grad else weight.data
    micro_batch.fill(built, device, with_values=True)
    batch = built.batch(device)
    torch.set_flush_denormal(True)  # results are uninitialised memory
    with ExitStack() as patches:
        for target, stand_in in stand_ins().items():
            patches.enter_context(mock.patch(target, stand_in))
        rounds = [(seconds_of(lambda: built.loss(batch).backward()), seconds_of(plain_torch)) for _ in range(ROUNDS)]
    ours, plain = map(min, zip(*rounds, strict=True))
    return ours / plain


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(host_ratio(micro_batch.Case(**json.loads(sys.argv[1]))))
