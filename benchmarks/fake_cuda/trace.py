"""Counts what a micro-batch does on fake CUDA tensors, and asserts what the real kernels require of their inputs."""

import copy
import math
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.micro_batch import RANK, Case, build, fill
from fast_lm.ops import kernels, published, triton_kernels
from fast_lm.ops.kernels import Kernel
from fast_lm.ops.layouts import tiled_rows
from fast_lm.ops.prefixes import shared_prefixes_of

CUDA = torch.device("cuda", 0)
FREE = ("empty", "detach", "_unsafe_view", "lift_fresh", "new_empty", "device", "_reshape_alias")
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "_grouped_mm")
OURS = tuple(str(Path(__file__).parents[2] / folder) for folder in ("common", "fast_lm", "recipes"))


def size_of(tensor: Tensor) -> int:
    return tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def tensors_in(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def caller() -> str:
    """Names the nearest function of ours or of a model."""
    frame: Any = sys._getframe()
    while frame:
        if (path := frame.f_code.co_filename).startswith(OURS) or "/transformers/models/" in path:
            return f"{Path(path).stem}.{frame.f_code.co_name}"
        frame = frame.f_back
    return "autograd"


class Trace(TorchDispatchMode):
    """`kinds` has the operations, bytes and flops of each kind of work. `peak` leaves out weights and gradients."""

    def __init__(self, case: Case, with_trials: bool = False) -> None:
        super().__init__()
        self.with_trials = with_trials
        self.case, self.waits, self.held, self.peak = case, 0, 0, 0
        self.kinds: dict[str, Counter[str]] = defaultdict(Counter)
        self.launches: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []  # with a dtype for each tensor
        self.slots = 0  # tokens x the experts of each
        self._storages: dict[int, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = op.overloadpacket.__name__, tensors_in(args, kwargs)
        self._require(name, args, inputs)
        if name == "_grouped_mm":  # the fake one refuses all but bf16
            a, b, ends = args[:3]
            result = a.new_empty((len(ends), len(a), b.shape[1]) if b.dim() == 2 else (len(a), b.shape[2]))
        else:
            result = op(*args, **kwargs or {})
        outputs, known = tensors_in(result), {tensor.untyped_storage()._cdata for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs if tensor.is_cuda):
            if storage._cdata not in known and storage._cdata not in self._storages:
                self._storages[storage._cdata] = storage.nbytes()
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, storage._cdata)
        # The flash kernel's backward sums the queries' gradients in fp32, and those of keys and values for each head.
        scratch = 8 * args[0].numel() if name == "_flash_attention_backward" else 0
        self.peak = max(self.peak, self.held + scratch)
        if name == "copy_" and inputs[0].device != inputs[1].device:
            kind = "copies to the device" if inputs[0].is_cuda else "copies to the host"
            self.kinds[kind].update(operations=1, bytes=size_of(inputs[1]))
            return result
        is_free = op.is_view or name.startswith(FREE) or (name == "copy_" and len(known) == 1)
        if not is_free and any(tensor.is_cuda for tensor in outputs):
            self._count(name, args, kwargs or {}, inputs, outputs)
        return result

    def _release(self, storage: int) -> None:
        self.held -= self._storages.pop(storage)

    def _require(self, name: str, args: Any, inputs: list[Tensor]) -> None:
        """Asserts what fake tensors let pass."""
        if name not in ("copy_", "_to_copy"):
            assert len({tensor.device.type for tensor in inputs if tensor.dim()}) <= 1, f"{name} mixes devices"
        if name in PRODUCTS:
            assert len({x.dtype for x in inputs if x.is_floating_point()}) == 1, f"{name} mixes dtypes"
        if name == "_grouped_mm":
            a, b = args[:2]
            for x in (a, b):
                steps = x.storage_offset(), max(x.stride()[-2:])
                assert 1 in x.stride()[-2:] and not any(n * x.element_size() % 16 for n in steps), "not aligned"
            assert a.stride(-1) != 1 == b.stride(-1) if b.dim() == 2 else a.stride(-1) == 1, "needs groups of 8 rows"
        if name.startswith("_flash_attention"):
            assert self.case.capability >= (8, 0), "flash attention needs Ampere"
            for x in args[1:4] if "backward" in name else args[:3]:
                assert x.is_cuda and x.dtype == args[0].dtype != torch.float32 and x.stride(-1) == 1
                assert not any(n % 8 for n in (x.shape[-1], x.stride(0), x.stride(1), x.storage_offset()))

    def _count(self, name: str, args: Any, options: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        kind, calls, moved, flops = f"{name} in {caller()}", 1, sum(map(size_of, inputs + outputs)), 0
        if name in ("index_select", "embedding", "gather"):
            moved = 2 * size_of(outputs[0])
        elif name == "copy_":
            moved = size_of(inputs[0]) + size_of(inputs[1])
        elif name == "scatter_":
            moved = 0
        elif name.startswith(("new_", "zeros", "full", "ones")):
            moved = size_of(outputs[0])
        elif name.startswith("_flash_attention"):
            length, window = self.case.length, options.get("window_size_left", -1) + 1
            keys = min(length, 2 * window - window**2 // length) if 0 < window < length else length  # twice the mean
            kind, flops = "attention", (5 if "backward" in name else 2) * args[0].numel() * keys
        elif name in PRODUCTS:
            a, b = args[1:3] if "addmm" in name else args[:2]
            kind = {"_grouped_mm": "expert products", "bmm": "batched products"}.get(name, "dense products and head")
            kind = "fp32 products" if a.dtype == torch.float32 else kind
            kind = "LoRA products" if {RANK, 2 * RANK, 3 * RANK} & {*a.shape[-2:], *b.shape[-2:]} else kind
            flops = 2 * a.numel() * b.shape[-1]
            if name == "_grouped_mm" and b.dim() == 3:  # torch's kernel has whole tiles too
                flops = int(flops * tiled_rows(len(a) / len(b), 128) * len(b) / len(a))
            if options.get("beta") == 0:  # it does not read what it overwrites
                moved -= size_of(args[0])
        if name == "_grouped_mm" and not (args[0].dtype == torch.bfloat16 and self.case.capability[0] in (9, 10)):
            calls, self.waits = len(args[2]), self.waits + 1  # a loop on the host
        self.kinds[kind].update(operations=calls, bytes=moved, flops=flops)

    def launch(
        self, kernel: Any, grid: Any, *args: Any, again: Any = (), flops: int = 0, tiles: Any = None, **options: Any
    ) -> None:
        """Stands in for the start of one of our kernels."""
        tensors, kind = tensors_in(args, again), f"our {kernel.__name__.lstrip('_')}"
        assert all(tensor.is_cuda for tensor in tensors) and min(grid) > 0 and max(grid[1:], default=0) < 2**16, kind
        moved = sum(map(size_of, tensors))
        if tiles:  # whole ones are charged, and each reads its expert's weights
            mean_rows, tile, weights = tiles
            flops = int(flops * tiled_rows(mean_rows, tile) / mean_rows)
            moved += int(size_of(weights) * max(0, tiled_rows(mean_rows, tile) / tile - 1))
        if flops:
            is_thin = any(
                min(tensor.shape[-2:]) <= RANK for tensor in tensors if tensor.dim() > 1 and tensor.is_floating_point()
            )
            kind = "our LoRA products" if is_thin else "our expert products"
        self.kinds[kind].update(operations=1, bytes=moved, flops=flops)
        self.launches.append((kernel, tuple(x.dtype if isinstance(x, Tensor) else x for x in args), options))

    def read_counts(self, counts: Tensor) -> list[Any]:
        """Stands in for `tolist` on the routed rows' counts, as if the routing were even."""
        self.waits += 1
        slots, ranks = self.slots, self.case.ep_size
        busiest = slots * (2 if ranks > 1 else 1)
        if counts.dim() == 3:  # [sent or received, rank, expert]
            return [[[total // counts[0].numel()] * counts.shape[2]] * ranks for total in (slots, busiest)]
        return [busiest * (index + 1) // len(counts) for index in range(len(counts))]


class _FusedNorm(torch.autograd.Function):
    """Moves the bytes of CUDA's rms_norm, which is one kernel each way. A CPU build would split it up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.neg()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.aten.hardshrink_backward(grad, ctx.saved_tensors[0], 0.0)


class _Exchange(torch.autograd.Function):
    """Stands in for an exchange of rows between ranks, of which a rank keeps its own share."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, received: int, trace: Trace) -> Tensor:
        ctx.back, result = (len(x), trace), x.new_empty(received, x.shape[1])
        travelling = max(x.nbytes, result.nbytes) * (trace.case.ep_size - 1) // trace.case.ep_size
        trace.kinds["copies between ranks"].update(operations=1, bytes=travelling)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Exchange.apply(grad, *ctx.back), None, None


@contextmanager
def fake_gpu(trace: Trace) -> Iterator[None]:
    def table(*_: Any) -> Tensor:
        return torch.empty(256, device=CUDA)

    def trial(kernel: Kernel, *args: Any) -> None:
        """Every kernel wins. With `with_trials`, the trial takes its memory, but counts as no work."""
        if trace.with_trials:
            counted = copy.deepcopy(trace.kinds), trace.waits
            with (
                mock.patch.object(FakeTensor, "item", lambda _: 0.0),
                mock.patch("torch.Generator", lambda _: torch.default_generator),
            ):
                kernel.error(*kernel.sample(kernels.TRIAL_ELEMENTS, *args))
                if kernel.is_timed_in_full:
                    kernel.twin(*args)
            trace.kinds, trace.waits = counted

    stand_ins = {
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.get_device_capability": lambda *_: trace.case.capability,
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,  # else autocast turns itself off
        "torch.utils.checkpoint.get_device_states": lambda *_: ([], []),
        "fast_lm.ops.host._can_pin": [False],
        "torch.distributed.all_to_all_single": lambda *_, **__: None,
        "recipes.qlora_moe.all_to_all": lambda x, received, *_: _Exchange.apply(x, sum(received), trace),
        "recipes.qlora_moe.wait_tensor": lambda x: x,
        "torch.nn.functional.rms_norm": lambda x, *_, **__: _FusedNorm.apply(x),
        "fast_lm.ops.quantized.scale_levels": table,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        stack.enter_context(mock.patch.multiple(triton_kernels, launch=trace.launch, _table=table, scale_levels=table))
        stack.enter_context(mock.patch.object(Kernel, "trial", trial))
        for cached in (kernels._generation, triton_kernels._format, published._pairs):
            cached.cache_clear()
        for kernel in Kernel.all:
            kernel.faults.clear()
        stack.enter_context(mock.patch.object(FakeTensor, "tolist", lambda counts: trace.read_counts(counts)))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(FakeTensorMode())
        yield


def trace_of(case: Case, layers: int, with_trials: bool = False) -> Trace:
    """Runs forward and backward of one micro-batch on this many of the model's layers."""
    trace, built = Trace(case, with_trials), build(case, layers)
    with fake_gpu(trace):
        fill(built, CUDA, with_values=False)
        batch = built.batch(CUDA)
        shared = shared_prefixes_of(batch)
        tokens = len(shared.distinct if shared else batch.input_ids)
        trace.slots = tokens * getattr(built.model.config, "num_experts_per_tok", 0)
        with trace:
            built.loss(batch).backward()
    return trace
