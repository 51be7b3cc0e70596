"""The quantised formats of published files: which tensors make one matrix, and what they mean.

A matrix's format is told from its own tensors, since one file can mix several.
"""

import dataclasses
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from common.errors import UserError
from fast_lm.ops.layouts import join_sections
from fast_lm.ops.published import E2M1, INT4, PublishedCodec, look_up

METHODS = ("fp8", "fbgemm_fp8", "mxfp4", "modelopt", "compressed-tensors", "bitsandbytes")
BNB_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
# What the tensors that belong to a matrix add to its name.
SCALES = ("_scales", "_scale", "_scale_inv", "_weight_scale", ".absmax")
OTHER_PARTS = (
    *"_scale_2 _weight_scale_2 _global_scale _zero_point _g_idx _shape".split(),
    *".quant_map .nested_absmax .nested_quant_map".split(),
    *BNB_STATES,
)
# These concern the activations of a quantised engine, not the weights.
UNUSED = re.compile(r"[._](input_scale|input_global_scale|activation_scale|output_scale|[kv]_scale|input_zero_point)$")


def quantization_of(config: PreTrainedConfig, model: str) -> dict[str, Any]:
    """Returns the config's quantization_config, which may be inside its text config, and refuses an unknown one."""
    stated = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    found = dict(next(filter(None, stated), {}))
    method = found.get("quant_method") or ("modelopt" if "quant_algo" in found else "bitsandbytes")
    extra = next((key for key in ("load_in_8bit", "transform_config", "sparsity_config") if found.get(key)), None)
    if found and (method not in METHODS or extra or "AWQ" in str(found.get("quant_algo"))):
        raise UserError(
            f"{model} is stored quantised ({extra or found.get('quant_algo') or method}). Floats, FP8, MXFP4, NVFP4, "
            "compressed-tensors INT4 and bitsandbytes' 4 bits can be read; give --model one of those."
        )
    return found


def weight_schemes(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns what a config of compressed-tensors or ModelOpt says about each group of weights."""
    return [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]


def expected_codec(quantization: dict[str, Any], shape: tuple[int, int]) -> PublishedCodec | None:
    """Returns the 4-bit codec that the config suggests, for planning before the files are read."""
    if quantization.get("quant_method") == "mxfp4" or quantization.get("expert_dtype") == "fp4":
        return PublishedCodec(shape, E2M1, 32, torch.float8_e8m0fnu)
    if quantization.get("load_in_4bit"):
        return PublishedCodec(shape, INT4, 64, torch.float32)
    for scheme in weight_schemes(quantization):
        if scheme.get("num_bits") == 4:
            dtype = torch.bfloat16 if scheme.get("type") == "int" else torch.float8_e4m3fn
            return PublishedCodec(shape, E2M1, max(scheme.get("group_size") or 0, 0) or shape[1], dtype)
    return None


def group_parts(dtypes: dict[str, str]) -> dict[str, dict[str, str]]:
    """From each key's dtype on disk, returns each tensor of the model with the keys of its parts, by their suffix."""
    grouped = {}
    for key, dtype in dtypes.items():
        name = key.removesuffix("_packed").removesuffix("_blocks")
        parts = {suffix: name + suffix for suffix in SCALES + OTHER_PARTS if name + suffix in dtypes}
        if (sibling := name.removesuffix(".weight") + ".scale") in dtypes:  # DeepSeek-V4
            parts["_scale_inv"] = sibling
        is_coded = dtype.startswith(("U8", "I8", "I32", "F8")) or ".absmax" in parts
        if is_coded and parts.keys() & set(SCALES):
            grouped[name] = {"": key} | parts
    taken = {key for parts in grouped.values() for key in parts.values()}
    plain = {key: {"": key} for key in dtypes if key not in taken and not (grouped and UNUSED.search(key))}
    return dict(sorted((plain | grouped).items())) if grouped else plain


@dataclass
class FourBit:
    """One [out, in] matrix as it was published. `codes` are bytes, with the low nibble first."""

    codec: PublishedCodec
    codes: Tensor
    scales: Tensor
    matrix_scale: Tensor | None = None
    zero_points: Tensor | None = None
    group_of_column: Tensor | None = None  # where groups are not equal runs of columns

    @property
    def is_regular(self) -> bool:
        """Whether the codec can hold this matrix, also below another."""
        return self.group_of_column is None and math.prod(self.codec.shape) % self.codec.group == 0

    def floats(self) -> Tensor:
        """Decodes the matrix into fp32."""
        (rows, columns), scales = self.codec.shape, self.scales.float()
        if self.matrix_scale is not None:
            scales = scales / self.matrix_scale if self.codec.row_scales == "divide" else scales * self.matrix_scale

        def by_weight(by_group: Tensor) -> Tensor:
            if self.group_of_column is not None:
                return by_group[:, self.group_of_column]
            return by_group.flatten().repeat_interleave(self.codec.group)[: rows * columns].view(rows, columns)

        values = look_up(self.codes, self.codec.table)
        values = values[:, :columns] if values.dim() == 2 else values[: rows * columns].view(rows, columns)
        return (values if self.zero_points is None else values - by_weight(self.zero_points)) * by_weight(scales)


def pack_together(parts: list[FourBit]) -> tuple[PublishedCodec, Tensor] | None:
    """Returns matrices, such as gate and up, one below the other in one codec; None if no codec can hold them."""
    first = parts[0].codec
    if not all(part.is_regular and part.codec == first for part in parts):
        return None
    sections = [[part.codes for part in parts], [part.scales for part in parts]]
    sections.append([part.matrix_scale.expand(first.shape[0]) for part in parts if part.matrix_scale is not None])
    sections.append([part.zero_points for part in parts if part.zero_points is not None])
    joined = [
        torch.cat([x.contiguous().flatten().view(torch.uint8) for x in section]) for section in sections if section
    ]
    return dataclasses.replace(first, shape=(len(parts) * first.shape[0], first.shape[1])), join_sections(joined)


def read_four_bit(parts: dict[str, Tensor]) -> FourBit | None:
    """Recognises a 4-bit matrix from its parts; None for any other. A ValueError says what does not fit."""
    codes = parts[""]
    if ".absmax" in parts:
        return _bitsandbytes(parts)
    if codes.dtype == torch.int32:
        return _int4(parts)
    if codes.dtype != torch.uint8 and not (codes.dtype == torch.int8 and "_scale_inv" in parts):
        return None
    codes, scales = codes.view(torch.uint8).flatten(1), next(parts[suffix] for suffix in SCALES if suffix in parts)
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    shape = len(codes), 2 * codes.shape[1]
    if scales.dim() != 2 or len(scales) != shape[0] or shape[1] / scales.shape[1] not in (16, 32):
        raise ValueError(f"its scales are {tuple(scales.shape)}, for FP4 codes of {shape}")
    outer = next((suffix for suffix in ("_scale_2", "_weight_scale_2", "_global_scale") if suffix in parts), None)
    if "_zero_point" in parts and parts["_zero_point"].float().any():
        raise ValueError("it is FP4 with zero points")
    if outer is None and scales.dtype == torch.float8_e4m3fn:
        raise ValueError("it is NVFP4, but has no weight_scale_2 or weight_global_scale")
    codec = PublishedCodec(shape, E2M1, shape[1] // scales.shape[1], scales.dtype)
    if outer is None:
        return FourBit(codec, codes, scales)
    codec = dataclasses.replace(codec, row_scales="divide" if outer == "_global_scale" else "multiply")
    return FourBit(codec, codes, scales, parts[outer].float().reshape(()))


def _int4(parts: dict[str, Tensor]) -> FourBit:
    codes, scales = parts[""].view(torch.uint8), parts["_scale"]
    rows, columns = parts["_shape"].tolist() if "_shape" in parts else (len(codes), 2 * codes.shape[1])
    if codes.shape != (rows, 4 * -(-columns // 8)):
        raise ValueError(f"it is not packed in 4 bits: {tuple(parts[''].shape)} words for {rows} x {columns} weights")
    scales = scales.reshape(-1, scales.shape[-1] if scales.dim() == 2 else 1).expand(rows, -1)
    zero_points, group = parts.get("_zero_point"), -(-columns // scales.shape[1])
    if zero_points is not None and zero_points.dtype == torch.int32:  # packed along the rows
        zero_points = look_up(zero_points.T.contiguous().view(torch.uint8), INT4).T[:rows]
    if zero_points is not None:
        zero_points = zero_points.to(torch.int8).expand_as(scales)
    group_of_column = parts["_g_idx"].long() if "_g_idx" in parts and parts["_g_idx"].min() >= 0 else None
    if group_of_column is None and columns % group:
        raise ValueError(f"its {columns} columns are not {scales.shape[1]} equal groups")
    if group_of_column is None and columns % 8:
        group_of_column = torch.arange(columns) // group
    codec = PublishedCodec((rows, columns), INT4, group, scales.dtype, zero_points=zero_points is not None)
    return FourBit(codec, codes, scales, None, zero_points, group_of_column)


def _bitsandbytes(parts: dict[str, Tensor]) -> FourBit:
    state = json.loads(next(parts[suffix] for suffix in BNB_STATES if suffix in parts).numpy().tobytes())
    codes, scales = parts[""].flatten().view(torch.uint8), parts[".absmax"]
    if ".nested_absmax" in parts:
        outer = parts[".nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
        scales = parts[".nested_quant_map"][scales.long()] * outer + state["nested_offset"]
    rows, columns = state["shape"]
    codec = PublishedCodec((rows, columns), tuple(parts[".quant_map"].tolist()), state["blocksize"], torch.float32)
    return FourBit(codec, codes >> 4 | codes << 4, scales.float())


def read_eight_bit(parts: dict[str, Tensor], block: list[int] | None) -> Tensor:
    """Decodes an FP8 or int8 matrix with one scale, one for each row, or one for each `block`."""
    values, scales = parts[""], next(parts[suffix] for suffix in SCALES if suffix in parts)
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    if "_zero_point" in parts and parts["_zero_point"].float().any():
        raise ValueError("it has 8 bits with zero points")
    if block and scales.dim() == 2:
        grid = tuple(-(-size // step) for size, step in zip(values.shape, block, strict=True))
        if scales.shape != grid:
            raise ValueError(f"its scales have the shape {tuple(scales.shape)}, not {grid}; check weight_block_size")
        return dequantize_fp8(values, scales, block)
    if scales.numel() != 1 and scales.shape not in ((len(values),), (len(values), 1)):
        raise ValueError(f"its scales have the shape {tuple(scales.shape)}, and the config has no weight_block_size")
    return values.float() * scales.reshape(-1, 1)


def dequantize_fp8(values: Tensor, scales: Tensor, block: list[int]) -> Tensor:
    """Decodes block FP8 into fp32. Blocks have the size that the config states, so those at the edges are smaller."""
    matrix = values.float()
    for rows, row_scales in zip(matrix.split(block[0]), scales.float(), strict=True):
        rows *= row_scales.repeat_interleave(block[1])[: matrix.shape[1]]
    return matrix
