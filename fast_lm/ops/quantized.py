"""Frozen matrices in 4 or 8 bits.

A matrix is one row of bytes that holds its codes and all their scales. So ZeRO-3 partitions the scales too, and no
engine can damage it with a cast. The 4-bit values are those of bitsandbytes' `quantize_4bit`, except that a rare scale
rounds the other way under double quantisation.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from fast_lm.ops.kernels import Kernel
from fast_lm.ops.layouts import BLOCK, SCALE_BLOCK, aligned_size, join_sections, scale_levels, split_sections

KERNEL_ELEMENTS = 2**22  # for one call when packing: bounds its scratch memory
MAX_ELEMENTS = 2**30  # for one call when unpacking: the CUDA kernels count in int32


@dataclass(frozen=True)
class Quantization:
    bits: int = 4
    quant_type: str = "nf4"
    double_quant: bool = True


@dataclass(frozen=True)
class Codec:
    """Quantises a matrix of one shape into a row of bytes, and decodes it again."""

    quantization: Quantization
    shape: tuple[int, int]

    @functools.cached_property
    def section_bytes(self) -> list[int]:
        """The bytes of the codes, and of each kind of scale."""
        blocks = math.ceil(math.prod(self.shape) / BLOCK)
        if self.quantization.bits == 8:
            return [math.prod(self.shape), 4 * self.shape[0]]
        if self.quantization.double_quant:
            return [blocks * BLOCK // 2, blocks, 4 * math.ceil(blocks / SCALE_BLOCK), 4]
        return [blocks * BLOCK // 2, 4 * blocks]

    def first_rows(self, count: int) -> "Codec":
        return Codec(self.quantization, (min(count, self.shape[0]), self.shape[1]))

    @property
    def size(self) -> int:
        return aligned_size(self.section_bytes)

    def pack(self, matrix: torch.Tensor) -> torch.Tensor:
        import bitsandbytes.functional as bnb

        if self.quantization.bits == 8:
            scales = matrix.abs().amax(1).float().clamp(min=1e-30) / 127
            sections = [(matrix / scales[:, None]).round().to(torch.int8), scales]
        else:
            codes, scale_parts = [], []
            for part in matrix.flatten().split(KERNEL_ELEMENTS):
                packed, state = bnb.quantize_4bit(
                    F.pad(part, (0, -len(part) % BLOCK)), blocksize=BLOCK, quant_type=self.quantization.quant_type
                )
                codes.append(packed)
                scale_parts.append(state.absmax)
            scales = torch.cat(scale_parts)
            sections = [torch.cat(codes), scales]
            if self.quantization.double_quant:
                # Summed in double, so that the bytes do not depend on the number of threads.
                offset = scales.double().mean().float()
                small, state = bnb.quantize_blockwise(scales - offset, blocksize=SCALE_BLOCK)
                sections[1:] = [small, state.absmax, offset]
        return join_sections(sections)

    def unpack(self, packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Decodes [count, size] bytes into [count, out, in] weights."""
        if self.quantization.bits == 4:
            return decode_blocks(packed, self, dtype)
        codes, scales = split_sections(packed, self.section_bytes)
        return (codes.view(torch.int8).unflatten(1, self.shape) * scales.view(torch.float32)[:, :, None]).to(dtype)


@Kernel
def decode_blocks(packed: torch.Tensor, codec: Codec, dtype: torch.dtype) -> torch.Tensor:
    """Decodes 4-bit matrices."""
    import bitsandbytes  # noqa: F401  (registers its kernel)

    sections = split_sections(packed, codec.section_bytes)
    if codec.quantization.double_quant:
        codes, small, outer, offset = sections
        scales = scale_levels(packed.device).index_select(0, small.flatten().int()).view(small.shape)
        scales *= outer.view(torch.float32).repeat_interleave(SCALE_BLOCK, dim=1)[:, : small.shape[1]]
        scales += offset.view(torch.float32)
    else:
        codes, scales = sections[0], sections[1].view(torch.float32)
    calls = zip(codes.flatten().split(MAX_ELEMENTS // 2), scales.flatten().split(MAX_ELEMENTS // BLOCK), strict=True)
    # One block a row: with AVX-512, the kernel takes the wrong scales if a block crosses the end of a row.
    parts = [
        torch.ops.bitsandbytes.dequantize_4bit.default(
            part[:, None], part_scales, BLOCK, codec.quantization.quant_type, (len(part_scales), BLOCK), dtype
        )
        for part, part_scales in calls
    ]
    weights = (torch.cat(parts) if len(parts) > 1 else parts[0]).view(len(packed), -1)
    return weights[:, : math.prod(codec.shape)].unflatten(1, codec.shape)


def first_matrices(elements: int, packed: torch.Tensor, codec: Any, dtype: torch.dtype) -> tuple[Any, ...]:
    """Returns the arguments that decode only about so many weights: some matrices, or the first rows of one."""
    if count := elements // math.prod(codec.shape):
        return packed[:count], codec, dtype
    smaller = codec.first_rows(max(1, elements // codec.shape[1]))
    sections = zip(split_sections(packed[:1], codec.section_bytes), smaller.section_bytes, strict=True)
    return join_sections([section[0, :size] for section, size in sections])[None], smaller, dtype


decode_blocks.sample = first_matrices
