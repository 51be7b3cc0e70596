"""A model's tensors on disk, read one matrix at a time under the names that the model has in memory."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from common.console import warn
from common.errors import UserError
from common.flags import Flags
from common.hub import LITGPT_WEIGHTS, model_folder, weight_files
from fast_lm.ops.published import PublishedCodec
from fast_lm.weights import litgpt
from fast_lm.weights.pickled import load_pickled
from fast_lm.weights.quantized_formats import (
    group_parts,
    pack_together,
    quantization_of,
    read_eight_bit,
    read_four_bit,
    weight_schemes,
)
from fast_lm.weights.skeleton import auto_class, load_config, stock_skeleton


class Piece(NamedTuple):
    """Where a tensor on disk belongs in memory. Experts are often stored one by one, gate and up apart."""

    name: str
    expert: int | None = None
    part: int = 0


class Weights:
    """Reads a model's tensors in any format. `keys` are their names on disk, less any suffix of quantisation."""

    def __init__(self, flags: Flags) -> None:
        self.flags, self.skeleton = flags, stock_skeleton(flags)
        self.folder = model_folder(flags.base)
        self.shapes = {name: tensor.shape for name, tensor in self.skeleton.state_dict().items()}
        self.quantization = quantization_of(load_config(flags), flags.model)
        blocks = [self.quantization.get("weight_block_size")]
        blocks += [scheme.get("block_structure") for scheme in weight_schemes(self.quantization)]
        self.fp8_block = next(filter(None, blocks), None)
        self.files: dict[str, Path] = {}
        self.dtypes: dict[str, str] = {}
        self.in_memory: dict[str, Any] = {}
        for path in weight_files(flags.base):
            if path.suffix == ".safetensors":
                with self._open(path) as file:
                    self.files |= dict.fromkeys(file.keys(), path)
                    self.dtypes |= {key: file.get_slice(key).get_dtype() for key in file.keys()}
            elif path.name == LITGPT_WEIGHTS:
                self.in_memory = litgpt.load_tensors(self.folder, self.skeleton.config, flags.cache)
            else:
                self.in_memory |= load_pickled(path, flags.cache)
        self.parts = group_parts(self.dtypes)
        self.is_converted = not self._map_names()
        if self.is_converted:
            self._load_whole()

    @property
    def keys(self) -> list[str]:
        return [*self.parts, *self.in_memory]

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        # Opened anew for each read: a mapping that stays open keeps every page read so far resident.
        try:
            with safe_open(path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise UserError(f"{path} is damaged or cut short ({error}). Download it again.") from None

    def _map_names(self) -> bool:
        """Finds each key's place in the model. False if some tensor has to be converted, which cannot be streamed."""
        transforms = get_model_conversion_mapping(self.skeleton)
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        self.pieces: dict[str, Piece] = {}
        self.sources: dict[tuple[str, int | None], dict[int, str]] = defaultdict(dict)
        streams = True
        for key in self.keys:
            name, pattern = key, None
            if key not in self.shapes:
                name, pattern = rename_source_key(
                    key, renamings, converters, self.skeleton.base_model_prefix, self.shapes
                )
            if name not in self.shapes:
                continue
            piece = Piece(name)
            if pattern is not None:
                converter = next(entry for entry in converters if pattern in entry.source_patterns)
                steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
                expert = re.search(r"\.(\d+)\.\w+\.weight$", key)
                if expert and steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
                    piece = Piece(name, int(expert[1]), converter.source_patterns.index(pattern))
                else:
                    streams = False
            self.pieces[key] = piece
            self.sources[piece.name, piece.expert][piece.part] = key
        return streams

    def _load_whole(self) -> None:
        if self.quantization:
            raise UserError(
                f"{self.flags.model} is quantised in a layout that cannot be streamed. Give its bf16 release."
            )
        warn(f"{self.flags.model} stores its tensors in a layout that cannot be streamed; each rank loads it whole.")
        whole, report = auto_class(load_config(self.flags)).from_pretrained(
            self.folder, trust_remote_code=self.flags.trust_remote_code, output_loading_info=True
        )
        self.parts = {key: parts for key, parts in self.parts.items() if key not in self.pieces}
        self.in_memory = {
            key: value
            for key, value in whole.state_dict().items()
            if key in self.shapes and key not in report["missing_keys"]
        }
        self._map_names()

    def has(self, name: str) -> bool:
        """Whether the files hold the tensor of this name in memory."""
        return (name, None) in self.sources or (name, 0) in self.sources

    def read_parts(self, key: str, index: int | slice | None = None) -> dict[str, Tensor]:
        """Reads the tensors that make one key, or one expert's share of each."""
        parts = {}
        for suffix, part in self.parts[key].items():
            with self._open(self.files[part]) as file:
                stacked = index is not None and (not suffix or math.prod(file.get_slice(part).get_shape()) > 1)
                parts[suffix] = (file.get_slice(part)[index] if stacked else file.get_tensor(part)).clone()
        return parts

    def activation_scales(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors of a quantised model that belong to no weight."""
        taken = {part for parts in self.parts.values() for part in parts.values()}
        for key in sorted(self.files.keys() - taken):
            with self._open(self.files[key]) as file:
                yield key, file.get_tensor(key)

    @contextmanager
    def _decoding(self, key: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, StopIteration) as error:
            cause = error if isinstance(error, ValueError) else "one of its tensors is missing"
            raise UserError(
                f"{key} in {self.files[self.parts[key]['']]} cannot be decoded: {cause}. "
                "Download the model again, with its config.json, or give its bf16 release."
            ) from None

    def stored(self, key: str, index: int | slice | None = None, device: torch.device | None = None) -> Tensor:
        """Returns a tensor by its name on disk, or a part of its first dimension. A quantised one comes as fp32, and
        one of 8 bits is decoded on `device`."""
        if key in self.in_memory:
            return litgpt.join(self.in_memory[key] if index is None else self.in_memory[key][index])
        parts = self.read_parts(key, index)
        codes, in_blocks = parts[""], self.parts[key][""].endswith("_blocks")
        with self._decoding(key):
            if len(parts) == 1:
                if codes.element_size() == 1 and codes.dim() > 1 and (codes.is_floating_point() or self.quantization):
                    raise ValueError("it has 8 bits or fewer, and no scale")
                return codes
            if codes.dim() > 2 + in_blocks:
                return torch.stack([self.stored(key, expert, device) for expert in range(len(codes))])
            if four_bit := read_four_bit(parts):
                return four_bit.floats().T if in_blocks else four_bit.floats()  # gpt-oss's module holds the transpose
            return read_eight_bit({suffix: part.to(device) for suffix, part in parts.items()}, self.fp8_block)

    def _source_keys(self, name: str, expert: int | None) -> tuple[list[str], int | None]:
        """Returns the keys that make one matrix, and the index to read them at."""
        if (name, None) in self.sources:
            return [self.sources[name, None][0]], expert
        return [key for _, key in sorted(self.sources.get((name, expert), {}).items())], None

    def bits_of(self, name: str, expert: int | None = None) -> int:
        """Returns 4 or 8 for a matrix that is published in that many bits, and 16 for floats of any width."""
        bits = 16
        for parts in (self.parts.get(key, {}) for key in self._source_keys(name, expert)[0]):
            if len(parts) > 1:
                dtype = self.dtypes[parts[""]]
                bits = min(bits, 8 if dtype.startswith("F8") or (dtype == "I8" and "_scale_inv" not in parts) else 4)
        return bits

    def published(self, name: str, expert: int | None, transposed: bool) -> tuple[PublishedCodec, Tensor] | None:
        """Returns a 4-bit matrix's own codes as a row of bytes, with their codec; None if no codec can hold them.
        `transposed` says that the stock module's matrix is [in, out]."""
        keys, index = self._source_keys(name, expert)
        matrices = []
        for key in keys:
            with self._decoding(key):
                matrix = read_four_bit(self.read_parts(key, index))
            if matrix is None or self.parts[key][""].endswith("_blocks") != transposed:
                return None
            matrices.append(matrix)
        return pack_together(matrices) if matrices else None

    def differ(self, first: str, second: str) -> bool:
        """Whether the files hold both tensors, with different values."""
        return (
            self.has(first)
            and self.has(second)
            and not torch.equal(self.read(first).float(), self.read(second).float())
        )

    def read(self, name: str, expert: int | None = None, device: torch.device | None = None) -> Tensor:
        """Returns one tensor by its name in memory, or one expert's matrix of it; on `device`, if one is given."""
        shape = self.shapes[name] if expert is None else self.shapes[name][1:]
        if (name, None) in self.sources:
            tensor = self.stored(self.sources[name, None][0], expert, device)
        elif expert is None and self.has(name):
            tensor = torch.stack([self.read(name, index, device) for index in range(shape[0])])
        elif (name, expert) in self.sources:
            parts = [self.stored(key, None, device).to(device) for _, key in sorted(self.sources[name, expert].items())]
            tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        else:
            which = name if expert is None else f"expert {expert} of {name}"
            raise UserError(f"The files of {self.flags.model} lack {which}. Download the model again.")
        if tensor.shape != shape:
            raise UserError(
                f"{name} is {tuple(tensor.shape)} in the files of {self.flags.model}, but {tuple(shape)} by "
                "its config. "
                "Restore the config that belongs to these weights."
            )
        return tensor.to(device)
