"""A model's tensors on disk, read one matrix at a time under the names that the model has in memory."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from common.console import warn
from common.errors import UserError
from common.flags import Flags
from common.weights import litgpt
from common.weights.hub import load_config, model_folder, weight_files
from common.weights.pickled import load_pickled

SCALE = "_scale_inv"


class Piece(NamedTuple):
    """Where a tensor on disk belongs in memory. Experts are often stored one by one, gate and up apart."""

    name: str
    expert: int | None = None
    part: int = 0


def stock_skeleton(flags: Flags) -> PreTrainedModel:
    """The model as transformers builds it, on the meta device."""
    config = load_config(flags)
    if quantized := vars(config).pop("quantization_config", None):
        if quantized.get("quant_method") != "fp8" or not quantized.get("weight_block_size"):
            raise UserError(
                f"{flags.model} is stored quantised ({quantized.get('quant_method')}). Only 16-bit, 32-bit and "
                "block-FP8 files can be read; give --model the unquantised model."
            )
    stored_dtype = config.dtype
    unset_hf_deepspeed_config()  # else transformers partitions as it builds; `load_weights` does that later
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=flags.trust_remote_code
            )
    except ValueError as error:
        raise UserError(f"{flags.model} is not a causal language model: {str(error).splitlines()[0]}") from None
    model.config.dtype = stored_dtype
    return model


def dequantize_fp8(values: torch.Tensor, scales: torch.Tensor, block: list[int]) -> torch.Tensor:
    """Blocks have the size that the config states, so those at the edges are smaller."""
    matrix = values.float()
    for rows, row_scales in zip(matrix.split(block[0]), scales.float(), strict=True):
        rows *= row_scales.repeat_interleave(block[1])[: matrix.shape[1]]
    return matrix


class Weights:
    def __init__(self, flags: Flags) -> None:
        self.flags, self.folder = flags, model_folder(flags.model)
        self.skeleton = stock_skeleton(flags)
        self.shapes = {name: tensor.shape for name, tensor in self.skeleton.state_dict().items()}
        self.fp8_block = (getattr(load_config(flags), "quantization_config", None) or {}).get("weight_block_size")
        self.files: dict[str, Path] = {}
        self.in_memory: dict[str, Any] = {}
        for path in weight_files(flags.model):
            if path.suffix == ".safetensors":
                with self._open(path) as file:
                    self.files |= dict.fromkeys(file.keys(), path)
            elif path.name == litgpt.WEIGHTS:
                self.in_memory = litgpt.load_tensors(self.folder, self.skeleton.config, flags.cache)
            else:
                self.in_memory |= load_pickled(path, flags.cache)
        if not self._map_names():
            warn(f"{flags.model} stores its tensors in a layout that cannot be streamed; each rank loads it whole.")
            self._load_whole()

    @property
    def keys(self) -> list[str]:
        return [key for key in [*self.files, *self.in_memory] if not key.endswith(SCALE)]

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        # Opened anew for each read: a mapping that stays open keeps every page read so far resident.
        try:
            with safe_open(path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise UserError(f"{path} is damaged or cut short ({error}). Download it again.") from None

    def _map_names(self) -> bool:
        transforms = get_model_conversion_mapping(self.skeleton)
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        self.pieces: dict[str, Piece] = {}
        self.sources: dict[tuple[str, int | None], dict[int, str]] = defaultdict(dict)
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
                if not expert or steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
                    return False
                piece = Piece(name, int(expert[1]), converter.source_patterns.index(pattern))
            self.pieces[key] = piece
            self.sources[piece.name, piece.expert][piece.part] = key
        return True

    def _load_whole(self) -> None:
        if self.fp8_block:
            raise UserError(f"{self.flags.model} is FP8 in a layout that cannot be streamed. Give its bf16 release.")
        whole, report = AutoModelForCausalLM.from_pretrained(
            self.folder, trust_remote_code=self.flags.trust_remote_code, output_loading_info=True
        )
        self.files = {}
        self.in_memory = {key: value for key, value in whole.state_dict().items() if key not in report["missing_keys"]}
        self._map_names()

    def has(self, name: str) -> bool:
        return (name, None) in self.sources or (name, 0) in self.sources

    def stored(self, key: str, index: int | slice | None = None) -> torch.Tensor:
        """One tensor under its name on disk, or a part of its first dimension. FP8 comes back as fp32."""
        if key in self.in_memory:
            return litgpt.join(self.in_memory[key] if index is None else self.in_memory[key][index])
        with self._open(self.files[key]) as file:
            tensor = file.get_tensor(key) if index is None else file.get_slice(key)[index]
            if not (tensor.is_floating_point() and tensor.element_size() == 1):
                return tensor.clone()
            if key + SCALE not in self.files or not self.fp8_block:
                raise UserError(
                    f"{key} in {self.files[key]} is FP8, but has no {SCALE} tensor or the config has no "
                    "weight_block_size, so its values are unknown. Download the model again, with its config.json."
                )
            scales = self.stored(key + SCALE, index)
            grid = tuple(-(-size // block) for size, block in zip(tensor.shape[-2:], self.fp8_block, strict=True))
            if scales.shape[-2:] != grid:
                raise UserError(
                    f"{key}{SCALE} has the shape {tuple(scales.shape)}, not {grid}. Check weight_block_size."
                )
            if tensor.dim() == 3:
                return torch.stack([dequantize_fp8(*pair, self.fp8_block) for pair in zip(tensor, scales, strict=True)])
            return dequantize_fp8(tensor, scales, self.fp8_block)

    def read(self, name: str, expert: int | None = None) -> torch.Tensor:
        """One tensor under its name in memory, or one expert's matrix of it."""
        shape = self.shapes[name] if expert is None else self.shapes[name][1:]
        if (name, None) in self.sources:
            tensor = self.stored(self.sources[name, None][0], expert)
        elif expert is None and self.has(name):
            tensor = torch.stack([self.read(name, index) for index in range(shape[0])])
        elif (name, expert) in self.sources:
            parts = [self.stored(key) for _, key in sorted(self.sources[name, expert].items())]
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
        return tensor
