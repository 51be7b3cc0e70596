"""Fills a model from disk one tensor at a time, and keeps quantised matrices in a cache."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from common import ranks
from common.checkpoint.sharded import unsharded
from common.console import Progress, gib, say, warn
from common.errors import UserError
from common.files import digest, hashed_fields, write_file
from common.flags import Flags
from common.hub import model_fingerprint
from fast_lm.model.build import codec_of, is_transposed, owner_of
from fast_lm.model.experts import Experts
from fast_lm.model.linear import Linear, is_adapter
from fast_lm.model.lora import new_adapter_matrix
from fast_lm.model.new_tokens import first_rows, with_rows
from fast_lm.model.own import is_own
from fast_lm.model.trained_modules import TrainedTensors
from fast_lm.ops.host import Streamer
from fast_lm.ops.quantized import Codec
from fast_lm.weights.reader import Weights

QUANTIZED_FORMAT_VERSION = 1


def load_weights(
    model: PreTrainedModel,
    flags: Flags,
    partition: Callable[[nn.Parameter], None] | None = None,
    together: bool = True,
    streamer: Streamer | None = None,
) -> None:
    """Fills an `empty_model`. Under ZeRO-3, `partition` takes each parameter as soon as it is loaded; a `streamer`
    takes the quantised ones.
    All ranks call this `together`, and leave it together however long each takes."""
    loader = _Loader(flags, getattr(model, "trained_tensors", None))
    names_in_model = model.state_dict().keys()
    aliases = defaultdict(list)  # tied weights have several names
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases[id(tensor)].append(name)
    if partition and together and ranks.world_size() > 1:
        loader.quantize_own_share(model)
        ranks.barrier()
    with Progress("loading", len(aliases), "tensors") as progress:
        for names in aliases.values():
            name = next((name for name in names if loader.weights.has(name)), names[0])
            module, leaf = owner_of(model, name)
            empty = getattr(module, leaf)
            if is_own(model, name):
                value = loader.own_tensor(name, empty)
            elif leaf == "token_rows":
                value = loader.token_rows(model, name)
            else:
                value = loader.tensor(name, module, leaf)
            value = loader.with_trained(value, names, module)
            if isinstance(empty, DTensor):
                value = distribute_tensor(value, empty.device_mesh, empty.placements, src_data_rank=None)
            if isinstance(empty, nn.Parameter):
                value = nn.Parameter(value, requires_grad=empty.requires_grad)
                if partition:
                    partition(value)
                if streamer and value.dtype == torch.uint8:
                    streamer.take(value, name)
            for alias in names:
                setattr(*owner_of(model, alias), value)
            progress.advance()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        setattr(*owner_of(model, name), buffer.to(ranks.device()))
    if unused := [key for key in loader.weights.keys if key not in loader.weights.pieces and key not in names_in_model]:
        say(f"{len(unused):,} tensors on disk are not part of the model and stay unread, such as {unused[0]}.")
    if loader.cached or loader.packed:
        say(f"Quantised {gib(loader.packed)} now, and read {gib(loader.cached)} from {loader.cache.parent}")
    if loader.kept:
        say(f"{gib(loader.kept)} are kept in their published 4-bit codes.")
    if loader.decoded:
        warn(f"{len(loader.decoded):,} irregular 4-bit matrices, such as {loader.decoded[0]}, are held as floats.")
    if together:
        ranks.barrier()


def quantized_cache(flags: Flags) -> Path:
    """Returns the folder of this model's quantised matrices, named from every byte of its files."""
    return flags.cache / "quantized" / f"v{QUANTIZED_FORMAT_VERSION}-{model_fingerprint(flags.base, flags.cache)}"


class _Loader:
    def __init__(self, flags: Flags, trained: TrainedTensors | None = None) -> None:
        self.flags = flags
        self.weights = Weights(flags)
        self.trained = trained
        self.cached = self.packed = self.kept = 0  # bytes
        self.decoded: list[str] = []

    @cached_property
    def cache(self) -> Path:
        return quantized_cache(self.flags)

    def quantize_own_share(self, model: PreTrainedModel) -> None:
        """Fills this rank's part of the cache, for ranks that will each read every matrix."""
        matrices = []
        for name, _ in model.named_parameters():
            module, leaf = owner_of(model, name)
            if isinstance(codec := codec_of(module, leaf), Codec):
                experts: Sequence[int | None] = module.owned if isinstance(module, Experts) else [None]
                matrices += [(name, expert, codec, is_transposed(module, leaf)) for expert in experts]
        own = [
            matrix
            for matrix in matrices[ranks.rank() :: ranks.world_size()]
            if self.weights.bits_of(*matrix[:2]) != 4 and not self._cache_path(*matrix[:3]).exists()
        ]
        with Progress("quantising", len(own), "matrices") as progress:
            for matrix in own:
                self._quantized(*matrix)
                progress.advance()

    def own_tensor(self, name: str, made: torch.Tensor) -> torch.Tensor:
        """Returns a tensor of the recipe's own modules: as it was made, or as the model's files hold it."""
        value = unsharded(made).to(ranks.device(), copy=True)
        return value.copy_(self.weights.stored(name)) if name in self.weights.keys else value

    def token_rows(self, model: PreTrainedModel, name: str) -> torch.Tensor:
        """Returns the rows with which the new tokens of an embedding or a head start."""
        weight = owner_of(model, name)[0].weight
        names = [name for name, other in model.named_parameters(remove_duplicate=False) if other is weight]
        base = self.weights.read(next(filter(self.weights.has, names), names[0]))
        return first_rows(base, dict(self.flags.found.added_tokens)).to(ranks.device())

    def with_trained(self, value: torch.Tensor, names: list[str], module: Any) -> torch.Tensor:
        """Puts what an earlier run has trained into a tensor. That run may have had fewer new tokens."""
        if not self.trained:
            return value
        for name in names:
            if name in self.trained.fields:
                trained = self.trained.read(name, rows=module.owned if isinstance(module, Experts) else None)
                if trained.shape == value.shape and not value.dim():
                    return value.copy_(trained)
                if trained.shape[1:] != value.shape[1:] or (
                    len(trained) != len(value) and not self.flags.found.added_tokens
                ):
                    raise UserError(f"The trained {name} does not fit {self.flags.model}. Give --model its own base.")
                value[: len(trained)] = trained
                if not name.endswith("token_rows") and (new := self._tokens_of_this_stage(module)):
                    value[list(new)] = first_rows(value, new).to(value.dtype)
                break
            rows = name.removesuffix("weight") + "token_rows"
            if name.endswith(".weight") and rows in self.trained.fields and not hasattr(module, "new_ids"):
                trained = self.trained.read(rows).to(value)
                value[list(self.flags.found.added_tokens)[: len(trained)]] = trained
                break
        return value

    def _tokens_of_this_stage(self, module: Any) -> dict[int, list[int]]:
        """Returns the module's new tokens that --init_adapter does not have."""
        earlier = self.flags.found.initial_adapter
        return dict(list(getattr(module, "added_tokens", {}).items())[len(earlier.tokens) :]) if earlier else {}

    def tensor(self, name: str, module: Any, leaf: str) -> torch.Tensor:
        """Returns the value of one parameter or buffer."""
        if codec_of(module, leaf) and (packed := self._published(name, module, leaf)) is not None:
            return packed
        empty = getattr(module, leaf)
        if not isinstance(module, Experts):
            return self._matrix(name, None, empty.shape, empty.dtype, module, leaf)
        stack = torch.empty(empty.shape, dtype=empty.dtype, device=ranks.device())
        for slot, expert in zip(stack, module.owned, strict=True):
            slot.copy_(self._matrix(name, expert, empty.shape[1:], empty.dtype, module, leaf))
        return stack

    def _published(self, name: str, module: Linear | Experts, leaf: str) -> torch.Tensor | None:
        """Returns a matrix that is published in 4 bits in its own codes, and sets the module's codec to match. Where no
        codec can hold them, the module gets floats instead: quantising twice would add a second error."""
        experts: Sequence[int | None] = module.owned if isinstance(module, Experts) else [None]
        if all(self.weights.bits_of(name, expert) != 4 for expert in experts):
            return None
        shape, codec, stack = getattr(codec_of(module, leaf), "shape", None), None, torch.empty(0)
        for slot, expert in enumerate(experts):
            found = self.weights.published(name, expert, is_transposed(module, leaf))
            if found is None or found[0].shape != shape or codec not in (None, found[0]):
                module.set_codec(leaf, None)
                getattr(module, leaf).data = getattr(module, leaf).data.to(self.flags.compute_dtype)
                self.decoded.append(name)
                return None
            if codec is None:
                codec = found[0]
                stack = torch.empty(len(experts), codec.size, dtype=torch.uint8, device=ranks.device())
            stack[slot] = found[1]
        module.set_codec(leaf, codec)
        self.kept += stack.nbytes
        return stack if isinstance(module, Experts) else stack[0]

    def _matrix(
        self, name: str, expert: int | None, shape: torch.Size, dtype: torch.dtype, module: Any, leaf: str
    ) -> torch.Tensor:
        if is_adapter(name):
            return new_adapter_matrix(name, expert, shape, self.flags.seed, module.lora.gaussian).to(ranks.device())
        transposed = is_transposed(module, leaf)
        if isinstance(codec := codec_of(module, leaf), Codec):
            return self._quantized(name, expert, codec, transposed).to(ranks.device())
        if getattr(module, "is_untied", False) and not self.weights.has(name):  # its trained values follow
            return torch.zeros(shape, dtype=dtype, device=ranks.device())
        value = self.weights.read(name, expert, ranks.device())
        if added := getattr(module, "added_tokens", None):
            rows = first_rows(value, added).to(value.dtype)
            if leaf == "weight" and hasattr(module, "new_ids"):  # they are trained apart, and added to these
                rows = torch.zeros_like(rows)
            value = with_rows(value, list(added), rows)
        if self.trained and name in self.trained.fields and self.flags.compute_dtype == torch.float32:
            dtype = torch.float32
        if self.flags.compute_dtype == torch.float32 and dtype == torch.bfloat16 and value.dtype != dtype:
            dtype = torch.float32  # the config said bf16, but the file holds more
        return (value.T if transposed and isinstance(module, Linear) else value).contiguous().to(ranks.device(), dtype)

    def _rounding(self, name: str, expert: int | None) -> torch.dtype | None:
        """FP8 is rounded to the compute dtype first, which makes the model equal to its dequantised release."""
        return self.flags.compute_dtype if self.weights.fp8_block or self.weights.bits_of(name, expert) == 8 else None

    def _cache_path(self, name: str, expert: int | None, codec: Codec) -> Path:
        settings = hashed_fields(codec.quantization, "bits quant_type double_quant")
        return self.cache / digest([settings, self._rounding(name, expert)]) / name / f"{expert or 0}.bin"

    def _quantized(self, name: str, expert: int | None, codec: Codec, transposed: bool) -> torch.Tensor:
        path = self._cache_path(name, expert, codec)
        stored = bytearray(path.read_bytes()) if path.exists() else bytearray()
        if len(stored) == codec.size + 4 and zlib.crc32(memoryview(stored)[:-4]).to_bytes(4) == stored[-4:]:
            self.cached += codec.size
            return torch.frombuffer(stored, dtype=torch.uint8, count=codec.size).clone()
        matrix = self.weights.read(name, expert, ranks.device()).to(self._rounding(name, expert))
        packed = codec.pack(matrix.T if transposed else matrix)
        content = packed.cpu().numpy().tobytes()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content + zlib.crc32(content).to_bytes(4), durable=False)  # the checksum guards it
        self.packed += codec.size
        return packed
