"""Builds a model without memory, and then fills it from disk one tensor at a time.

model = empty_model(flags, quantization)    # on the meta device
add_lora(model, ...)                        # or choose what else trains
set_precision(model, dtype)                 # enough for the plan of --dry_run
load_weights(model, flags)
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.pytorch_utils import Conv1D

from common import ranks
from common.checkpoint.hub import model_fingerprint
from common.checkpoint.quantized import Codec, Quantization
from common.checkpoint.weights import Weights, stock_skeleton
from common.console import Progress, gib, say
from common.errors import UserError
from common.experts import Experts, is_stock_experts, routers, unsupported_layout
from common.files import digest, write_file
from common.flags import Flags
from common.linear import Linear
from common.lora import is_adapter, new_adapter_matrix
from common.masking.head import Head

QUANTIZED_FORMAT_VERSION = 1


def empty_model(flags: Flags, quantization: Quantization | None = None, expert_share: tuple[int, int] = (0, 1)) -> Any:
    """transformers' model with our layers in it. Of the experts, it holds share i of n for `expert_share` (i, n)."""
    model = stock_skeleton(flags)
    _compute_buffers(model)
    head = model.get_output_embeddings()
    kept = tuple(f"{name}." for name in [*routers(model), *_read_by_kernels(model)])
    for name, module in list(model.named_modules()):
        if module is head:
            model.set_submodule(name, Head(module, model.config.get_text_config()))
        elif isinstance(module, nn.Linear) and not f"{name}.".startswith(kept):
            if type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear":
                model.set_submodule(name, Linear(module, quantization))
        elif isinstance(module, Conv1D):
            model.set_submodule(name, Linear(module, quantization))
        elif is_stock_experts(name, module):
            if not (problems := unsupported_layout(module)):
                model.set_submodule(name, Experts(module, quantization, expert_share))
            elif quantization:
                raise UserError(
                    f"The experts of {flags.model} ({type(module).__name__}: {', '.join(problems)}) cannot be "
                    "quantised. Tune it unquantised, with coder_sft.py or zero_lora.py."
                )
    if quantization:
        sizes = parameter_counts(model)
        share = sum(sizes[name] for name, weight in model.named_parameters() if weight.dtype == torch.uint8)
        say(f"{share / sum(sizes.values()):.1%} of the weights are quantised to {quantization.bits} bits.")
    return model.train()


def _read_by_kernels(model: Any) -> list[str]:
    """Mamba's kernels take these layers' weights without calling the layers, so an adapter there would be skipped."""
    mixers = {name: module for name, module in model.named_modules() if hasattr(module, "conv1d")}
    leaves = ("x_proj", "dt_proj", "out_proj")
    names = [f"{name}.{leaf}" for name, mixer in mixers.items() for leaf in leaves if hasattr(mixer, leaf)]
    if names:
        say(f"{len(names)} layers inside recurrent mixers, such as {names[0]}, cannot be adapted or quantised.")
    return names


def _compute_buffers(model: Any) -> None:
    """Buffers that no file holds, such as RoPE's frequencies."""
    stored = set(model.state_dict())
    computed = [name for name, _ in model.named_buffers(remove_duplicate=False) if name not in stored]
    for name in computed:
        path, _, leaf = name.rpartition(".")
        buffer = model.get_buffer(name)
        blank = torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu")
        setattr(model.get_submodule(path), leaf, blank)
    for module in model.modules():
        module._is_hf_initialized = not any(not buffer.is_meta for buffer in module.buffers(recurse=False))
    model.initialize_weights()
    if unset := [name for name in computed if model.get_buffer(name).isnan().any()]:
        raise UserError(f"The model's _init_weights does not compute {unset[0]}. Update its code for transformers 5.")


def parameter_counts(model: nn.Module) -> dict[str, int]:
    """The weights that each parameter stands for in the whole model, whether it is packed or split over ranks."""
    counts = {}
    for name, weight in model.named_parameters():
        module, leaf = _owner(model, name)
        codec = _codec(module, leaf)
        count = (
            math.prod(codec.shape) if codec else weight[0].numel() if isinstance(module, Experts) else weight.numel()
        )
        counts[name] = count * (module.num_experts if isinstance(module, Experts) else 1)
    return counts


def blocks_of(model: Any) -> nn.ModuleList:
    layers = model.config.get_text_config().num_hidden_layers
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == layers)


def _owner(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def _codec(module: nn.Module, leaf: str) -> Codec | None:
    if isinstance(module, Experts):
        return module.codecs.get(leaf)
    return module.codec if isinstance(module, Linear) and leaf == "weight" else None


def set_precision(model: Any, dtype: torch.dtype) -> None:
    """Trained weights and frozen routers are fp32; all other frozen weights have the compute dtype."""
    for router in routers(model).values():
        if any(weight.requires_grad for weight in router.parameters()):
            continue
        # As buffers they are out of reach of the engines' casts, which would change the routing.
        for module in router.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, weight.data)
        router.register_forward_pre_hook(lambda module, inputs: (inputs[0].float(), *inputs[1:]))
    for weight in model.parameters():
        if weight.is_floating_point() and not weight.requires_grad:
            weight.data = weight.data.to(dtype)
    quantized = any(weight.dtype == torch.uint8 for weight in model.parameters())
    embedding = model.get_input_embeddings()
    if quantized and (dtype, model.config.dtype) == (torch.float32, torch.bfloat16) and type(embedding) is nn.Embedding:
        # Widening the two largest unquantised tensors would cost memory and add no information.
        for matrix in (embedding.weight, model.get_output_embeddings().weight):
            matrix.data = matrix.data.to(torch.float32 if matrix.requires_grad else torch.bfloat16)
        embedding.register_forward_hook(lambda module, inputs, output: output.float())


def load_weights(
    model: Any, flags: Flags, partition: Callable[[nn.Parameter], None] | None = None, together: bool = True
) -> None:
    """Fills an `empty_model`. Under ZeRO-3, `partition` takes each parameter as soon as it is whole.
    All ranks call this `together`, and leave it together however long each takes."""
    loader = _Loader(flags)
    aliases = defaultdict(list)  # tied weights have several names
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases[id(tensor)].append(name)
    with Progress("loading", len(aliases), "tensors") as progress:
        for names in aliases.values():
            name = next((name for name in names if loader.weights.has(name)), names[0])
            module, leaf = _owner(model, name)
            empty = getattr(module, leaf)
            value = loader.tensor(name, module, leaf)
            if isinstance(empty, DTensor):
                value = distribute_tensor(value, empty.device_mesh, empty.placements, src_data_rank=None)
            if isinstance(empty, nn.Parameter):
                value = nn.Parameter(value, requires_grad=empty.requires_grad)
                if partition:
                    partition(value)
            for alias in names:
                setattr(*_owner(model, alias), value)
            progress.advance()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        setattr(*_owner(model, name), buffer.to(ranks.device()))
    if unused := [key for key in loader.weights.keys if key not in loader.weights.pieces]:
        say(f"{len(unused):,} tensors on disk are not part of the model and stay unread, such as {unused[0]}.")
    if loader.cached or loader.packed:
        say(f"Quantised {gib(loader.packed)} now, and read {gib(loader.cached)} from {loader.cache.parent}")
    if together:
        ranks.gather(None)


class _Loader:
    def __init__(self, flags: Flags) -> None:
        self.flags, self.weights = flags, Weights(flags)
        self.cache = flags.cache / "quantized" / f"v{QUANTIZED_FORMAT_VERSION}-{model_fingerprint(flags.model)}"
        self.cached = self.packed = 0

    def tensor(self, name: str, module: nn.Module, leaf: str) -> torch.Tensor:
        empty = getattr(module, leaf)
        if not isinstance(module, Experts):
            return self._matrix(name, None, empty.shape, empty.dtype, module, leaf)
        stack = torch.empty(empty.shape, dtype=empty.dtype, device=ranks.device())
        for slot, expert in zip(stack, module.owned, strict=True):
            slot.copy_(self._matrix(name, expert, empty.shape[1:], empty.dtype, module, leaf))
        return stack

    def _matrix(
        self, name: str, expert: int | None, shape: torch.Size, dtype: torch.dtype, module: nn.Module, leaf: str
    ) -> torch.Tensor:
        if is_adapter(name):
            return new_adapter_matrix(name, expert, shape, self.flags.seed).to(ranks.device())
        transposed = isinstance(module, Linear) and module.stored_transposed and leaf == "weight"
        if codec := _codec(module, leaf):
            return self._quantized(name, expert, codec, transposed).to(ranks.device())
        value = self.weights.read(name, expert)
        if self.flags.compute_dtype == torch.float32 and dtype == torch.bfloat16 and value.dtype != dtype:
            dtype = torch.float32  # the config said bf16, but the file holds more
        return (value.T.contiguous() if transposed else value).to(ranks.device(), dtype)

    def _quantized(self, name: str, expert: int | None, codec: Codec, transposed: bool) -> torch.Tensor:
        # FP8 is rounded to the compute dtype first, which makes the model equal to its dequantised release.
        rounding = self.flags.compute_dtype if self.weights.fp8_block else None
        path = self.cache / digest([vars(codec.quantization), rounding]) / name / f"{expert or 0}.bin"
        stored = bytearray(path.read_bytes()) if path.exists() else bytearray()
        if len(stored) == codec.size + 4 and zlib.crc32(memoryview(stored)[:-4]).to_bytes(4) == stored[-4:]:
            self.cached += codec.size
            return torch.frombuffer(stored, dtype=torch.uint8, count=codec.size).clone()
        matrix = self.weights.read(name, expert).to(ranks.device(), rounding)
        packed = codec.pack(matrix.T if transposed else matrix)
        content = packed.cpu().numpy().tobytes()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content + zlib.crc32(content).to_bytes(4), durable=False)  # the checksum guards it
        self.packed += codec.size
        return packed
