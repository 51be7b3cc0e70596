"""The fused kernels. Each public function computes what its twin of the same name does; `kernels.py` chooses.

A pointer may be None, which the compiler takes as a constant.
Row numbers are widened to int64 before they meet a stride: a large micro-batch has more than 2**31 elements.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fast_lm.ops.layouts import BLOCK, SCALE_BLOCK, aligned_size, empty_gradients, scale_levels, tile_rows


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    *args: Any,
    again: tuple[Tensor, ...] = (),
    flops: int = 0,
    tiles: tuple[float, int, Tensor] | None = None,
    **options: Any,
) -> None:
    """Starts a kernel. For the cost model, `again` lists each further pass over a tensor, and `flops` its matmuls.
    `tiles` has an expert's mean rows, those of a tile, and the weights that each tile reads."""
    kernel[grid](*args, **options)


@functools.cache
def _tile(size: int, largest: int) -> int:
    return min(largest, max(16, _power_of_2(size)))


# Triton's own two take microseconds on the host.
def _power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


# ---- 4-bit weights

SCALE_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _runs(
    row: tl.tensor, run: tl.tensor, inside: tl.tensor, table: tl.tensor, levels: tl.tensor, RUN: tl.constexpr,
    GROUP: tl.constexpr, OUTER_GROUP: tl.constexpr, SCALES_AT: tl.constexpr, SCALE_TYPE: tl.constexpr,
    OUTER_AT: tl.constexpr, OFFSET_AT: tl.constexpr, ZEROS_AT: tl.constexpr, DIVIDE: tl.constexpr,
    HIGH_FIRST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Decodes runs of RUN weights that share a scale, from a matrix's row of bytes. A section at 0 is absent."""
    group = run // (GROUP // RUN)
    scale = tl.load((row + SCALES_AT).to(tl.pointer_type(SCALE_TYPE)) + group, inside, 0)
    if levels is not None:
        scale = tl.load(levels + scale.to(tl.int32))
    scale = scale.to(tl.float32)
    if OUTER_AT > 0:
        factor = tl.load((row + OUTER_AT).to(tl.pointer_type(tl.float32)) + group // OUTER_GROUP, inside, 1.0)
        scale = tl.div_rn(scale, factor) if DIVIDE else scale * factor
    if OFFSET_AT > 0:
        scale += tl.load((row + OFFSET_AT).to(tl.pointer_type(tl.float32)))
    byte = tl.load(row + run[:, None] * (RUN // 2) + tl.arange(0, RUN // 2)[None, :], inside[:, None], 0).to(tl.int32)
    high, low = tl.load(table + (byte >> 4)), tl.load(table + (byte & 15))
    values = tl.interleave(high, low) if HIGH_FIRST else tl.interleave(low, high)
    if ZEROS_AT > 0:
        values -= tl.load((row + ZEROS_AT).to(tl.pointer_type(tl.int8)) + group, inside, 0).to(tl.float32)[:, None]
    return values * scale[:, None]


@triton.jit
def _decode(
    packed: tl.tensor, out: tl.tensor, ROW_BYTES: tl.constexpr, RUNS: tl.constexpr, TILE: tl.constexpr,
    table: tl.tensor, levels: tl.tensor, RUN: tl.constexpr, GROUP: tl.constexpr, OUTER_GROUP: tl.constexpr,
    SCALES_AT: tl.constexpr, SCALE_TYPE: tl.constexpr, OUTER_AT: tl.constexpr, OFFSET_AT: tl.constexpr,
    ZEROS_AT: tl.constexpr, DIVIDE: tl.constexpr, HIGH_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    matrix, run = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = _runs(
        packed + matrix * ROW_BYTES, run, run < RUNS, table, levels, RUN, GROUP, OUTER_GROUP, SCALES_AT, SCALE_TYPE,
        OUTER_AT, OFFSET_AT, ZEROS_AT, DIVIDE, HIGH_FIRST,
    )  # fmt: skip
    target = out + (matrix * RUNS + run[:, None]) * RUN + tl.arange(0, RUN)[None, :]
    tl.store(target, values.to(out.dtype.element_ty), (run < RUNS)[:, None])


@functools.cache
def _table(values: str | tuple[float, ...] | torch.dtype, device: torch.device) -> Tensor:
    """Returns what each code stands for: in a type of bitsandbytes, in a list, or in a dtype of one byte."""
    if isinstance(values, str):
        from bitsandbytes.functional import get_4bit_type

        return get_4bit_type(values, device="cpu").to(device)
    if isinstance(values, tuple):
        return torch.tensor(values).to(device)
    return torch.arange(256, dtype=torch.uint8).view(values).float().to(device)


@functools.cache
def _format(codec: Any, device: torch.device) -> tuple[Any, ...]:
    """Returns what `_runs` needs to know of a codec, from `table` on."""
    scales, *more = (aligned_size(codec.section_bytes[:index]) for index in range(1, len(codec.section_bytes)))
    if hasattr(codec, "quantization"):  # ours, and not a published format
        tables = _table(codec.quantization.quant_type, device), scale_levels(device) if more else None
        sections = scales, tl.uint8 if more else tl.float32, *(more or (0, 0)), 0
        return *tables, BLOCK, BLOCK, SCALE_BLOCK, *sections, False, True
    tables = _table(codec.table, device), _table(codec.scale_dtype, device) if codec.scale_dtype.itemsize == 1 else None
    groups = math.gcd(codec.group, BLOCK), codec.group, codec.shape[1] // codec.group
    scale_type = SCALE_TYPES.get(codec.scale_dtype, tl.uint8)
    sections = scales, scale_type, more[0] * bool(codec.row_scales), 0, more[1] * codec.zero_points
    return *tables, *groups, *sections, codec.row_scales == "divide", False


def decode_blocks(packed: Tensor, codec: Any, dtype: torch.dtype) -> Tensor:
    described, count, size = _format(codec, packed.device), packed.shape[0], codec.shape[0] * codec.shape[1]
    run = described[2]
    runs, tile = _tiles(size, run), 4096 // run
    out = packed.new_empty((count, *codec.shape) if runs * run == size else (count, runs * run), dtype=dtype)
    launch(
        _decode, (_tiles(runs, tile), count), packed, out, packed.stride(0), runs, tile, *described,
        enable_fp_fusion=False,  # a fused multiply-add would round some scales unlike the twin
    )  # fmt: skip
    return out if runs * run == size else out[:, :size].unflatten(1, codec.shape)


decode_published = decode_blocks


# ---- rows that are sorted by expert


@triton.jit
def _tile_of_rows(ends: tl.tensor, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, TILE_M: tl.constexpr) -> Any:
    """Returns this program's expert and first row. The grid has room for the most tiles that there can be, so the host
    needs no count."""
    slot = tl.arange(0, SLOTS)
    stops = tl.load(ends + slot, slot < EXPERTS, 0)
    starts = tl.load(ends + slot - 1, (slot > 0) & (slot < EXPERTS), 0)
    tiles = (stops - starts + TILE_M - 1) // TILE_M
    tile = tl.program_id(1)
    expert = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32))
    first = tl.sum(tl.where(slot == expert, starts, 0) - tl.where(slot < expert, tiles, 0) * TILE_M) + tile * TILE_M
    return expert, first


@triton.jit
def _grouped_matmul(
    rows: tl.tensor, matrices: tl.tensor, ends: tl.tensor, out: tl.tensor, scale: float, ROW_STRIDE: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr, N_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, ADD: tl.constexpr, TILE_M: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    expert, first = _tile_of_rows(ends, EXPERTS, SLOTS, TILE_M)
    if expert < EXPERTS:
        m, n = tl.arange(0, TILE_M)[:, None], tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)[None, :]
        is_row, k = first + m < tl.load(ends + expert), tl.arange(0, TILE_K)
        left = rows + first.to(tl.int64) * ROW_STRIDE + (m * ROW_STRIDE + k[None, :])
        right = matrices + expert.to(tl.int64) * EXPERT_STRIDE + (n * N_STRIDE + k[:, None] * K_STRIDE)
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for done in range(0, K, TILE_K):
            x = tl.load(left + done, is_row & (k[None, :] < K - done), 0.0)
            weights = tl.load(right + done * K_STRIDE, (n < N) & (k[:, None] < K - done), 0.0)
            total = tl.dot(x, weights.to(x.dtype), total, input_precision="ieee")
        target = out + first.to(tl.int64) * N + (m * N + n)
        total *= scale
        if ADD:
            total += tl.load(target, is_row & (n < N)).to(tl.float32)
        tl.store(target, total.to(out.dtype.element_ty), is_row & (n < N))


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor, scale: float, into: Tensor | None) -> Tensor:
    rows, (experts, n, k) = rows.contiguous(), matrices.shape
    out = rows.new_empty(rows.shape[0], n) if into is None else into
    assert out.is_contiguous()
    is_large = min(n, k) > 64 and matrices.element_size() == 2
    tile_m, tile_n = (tile_rows(rows.shape[0] / experts, 2), 128) if is_large else (64, _tile(n, 64))
    launch(
        _grouped_matmul, (_tiles(n, tile_n), rows.shape[0] // tile_m + experts), rows, matrices, ends, out,
        float(scale), k, *matrices.stride(), experts, _power_of_2(experts), n, k, into is not None, tile_m,
        tile_n, _tile(k, 128 // rows.element_size()), num_warps=8 if is_large else 4, num_stages=3,
        again=() if into is None else (into,), flops=2 * rows.numel() * n,
        tiles=(rows.shape[0] / experts, tile_m, matrices),
    )  # fmt: skip
    return out


@triton.jit
def _packed_matmul(
    rows: tl.tensor, packed: tl.tensor, ends: tl.tensor, out: tl.tensor, ROW_BYTES: tl.constexpr,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TRANSPOSE: tl.constexpr,
    TILE_M: tl.constexpr, table: tl.tensor, levels: tl.tensor, RUN: tl.constexpr, GROUP: tl.constexpr,
    OUTER_GROUP: tl.constexpr, SCALES_AT: tl.constexpr, SCALE_TYPE: tl.constexpr, OUTER_AT: tl.constexpr,
    OFFSET_AT: tl.constexpr, ZEROS_AT: tl.constexpr, DIVIDE: tl.constexpr, HIGH_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    # A tile of weights is RUN x RUN: one run from each of RUN rows of the stored matrix.
    expert, first = _tile_of_rows(ends, EXPERTS, SLOTS, TILE_M)
    if expert < EXPERTS:
        m, side, column = tl.arange(0, TILE_M)[:, None], tl.arange(0, RUN), tl.program_id(0)
        is_row = first + m < tl.load(ends + expert)
        left = rows + first.to(tl.int64) * K + (m * K + side[None, :])
        total = tl.zeros((TILE_M, RUN), tl.float32)
        for part in range(K // RUN):
            run = (part * RUN + side) * (N // RUN) + column if TRANSPOSE else (column * RUN + side) * (K // RUN) + part
            weights = _runs(
                packed + expert.to(tl.int64) * ROW_BYTES, run, run >= 0, table, levels, RUN, GROUP, OUTER_GROUP,
                SCALES_AT, SCALE_TYPE, OUTER_AT, OFFSET_AT, ZEROS_AT, DIVIDE, HIGH_FIRST,
            ).to(rows.dtype.element_ty)  # fmt: skip
            x = tl.load(left + part * RUN, is_row, 0.0)
            total = tl.dot(x, weights if TRANSPOSE else tl.trans(weights), total, input_precision="ieee")
        target = out + first.to(tl.int64) * N + (m * N + column * RUN + side[None, :])
        tl.store(target, total.to(out.dtype.element_ty), is_row)


def packed_matmul(rows: Tensor, packed: Tensor, ends: Tensor, codec: Any, transpose: bool) -> Tensor:
    (count, k), n, experts = rows.shape, codec.shape[transpose], packed.shape[0]
    out, tile_m = rows.new_empty(count, n), tile_rows(count / experts, rows.element_size())
    launch(
        _packed_matmul, (n // BLOCK, count // tile_m + experts), rows.contiguous(), packed, ends, out, packed.stride(0),
        experts, _power_of_2(experts), n, k, transpose, tile_m, *_format(codec, packed.device), num_warps=8,
        num_stages=2, flops=2 * count * k * n, tiles=(count / experts, tile_m, packed),
    )  # fmt: skip
    return out


@triton.jit
def _grouped_outer(
    left: tl.tensor, right: tl.tensor, ends: tl.tensor, out: tl.tensor, P: tl.constexpr, Q: tl.constexpr,
    TILE_P: tl.constexpr, TILE_Q: tl.constexpr, TILE_M: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2)
    start, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    p, q = tl.program_id(0) * TILE_P + tl.arange(0, TILE_P), tl.program_id(1) * TILE_Q + tl.arange(0, TILE_Q)
    total = tl.zeros((TILE_P, TILE_Q), tl.float32)
    for first in range(start, stop, TILE_M):
        m = (first + tl.arange(0, TILE_M)).to(tl.int64)
        a = tl.load(left + m[None, :] * P + p[:, None], (m[None, :] < stop) & (p[:, None] < P), 0.0)
        b = tl.load(right + m[:, None] * Q + q[None, :], (m[:, None] < stop) & (q[None, :] < Q), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    target = out + expert.to(tl.int64) * P * Q + p[:, None] * Q + q[None, :]
    tl.store(target, total.to(out.dtype.element_ty), (p[:, None] < P) & (q[None, :] < Q))


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    p, q = left.shape[1], right.shape[1]
    out, largest = left.new_empty(ends.shape[0], p, q, dtype=dtype), 256 // left.element_size()
    tile_p, tile_q = _tile(p, largest), _tile(q, largest)
    launch(
        _grouped_outer, (_tiles(p, tile_p), _tiles(q, tile_q), ends.shape[0]), left.contiguous(),
        right.contiguous(), ends, out, p, q, tile_p, tile_q, 32, num_warps=8 if min(tile_p, tile_q) > 32 else 4,
        flops=2 * left.numel() * q,
    )  # fmt: skip
    return out


@triton.jit
def _sum_rows(
    indices: tl.tensor, x: tl.tensor, out: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for slot in tl.static_range(COUNT):
        total += tl.load(x + tl.load(indices + row * COUNT + slot) * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), column < WIDTH)


def sum_rows(indices: Tensor, x: Tensor) -> Tensor:
    width, tile = x.shape[1], _tile(x.shape[1], 2048)
    out, grid = x.new_empty(indices.shape[0], width), (indices.shape[0], _tiles(width, tile))
    launch(_sum_rows, grid, indices.contiguous(), x.contiguous(), out, indices.shape[1], width, tile)
    return out


# ---- the gated activation, and RoPE


@triton.jit
def _swiglu(
    gate: tl.tensor, up: tl.tensor, weights: tl.tensor, out: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    g = tl.load(gate + row * STRIDE + column, column < WIDTH).to(tl.float32)
    result = g * tl.sigmoid(g) * tl.load(up + row * STRIDE + column, column < WIDTH).to(tl.float32)
    if weights is not None:
        result *= tl.load(weights + row).to(tl.float32)
    tl.store(out + row * WIDTH + column, result.to(out.dtype.element_ty), column < WIDTH)


def _alike(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return (gate, up) if gate.stride() == up.stride() and gate.stride(1) == 1 else (gate.contiguous(), up.contiguous())


def swiglu(gate: Tensor, up: Tensor, weights: Tensor | None) -> Tensor:
    (gate, up), (rows, width), tile = _alike(gate, up), gate.shape, _tile(gate.shape[1], 1024)
    out = gate.new_empty(rows, width)
    launch(_swiglu, (rows, _tiles(width, tile)), gate, up, weights, out, gate.stride(0), width, tile)
    return out


@triton.jit
def _swiglu_backward(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, weights: tl.tensor, grad_gate: tl.tensor, grad_up: tl.tensor,
    grad_weights: tl.tensor, STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((TILE,), tl.float32)
    for start in range(0, WIDTH, TILE):
        column = start + tl.arange(0, TILE)
        inside = column < WIDTH
        d = tl.load(grad + row * WIDTH + column, inside, 0.0).to(tl.float32)
        g = tl.load(gate + row * STRIDE + column, inside, 0.0).to(tl.float32)
        u = tl.load(up + row * STRIDE + column, inside, 0.0).to(tl.float32)
        s = tl.sigmoid(g)
        if weights is not None:
            total += d * g * s * u
            d *= tl.load(weights + row).to(tl.float32)
        slope = s * (1 + g * (1 - s))
        tl.store(grad_gate + row * OUT_STRIDE + column, (d * u * slope).to(grad_gate.dtype.element_ty), inside)
        tl.store(grad_up + row * OUT_STRIDE + column, (d * g * s).to(grad_up.dtype.element_ty), inside)
    if weights is not None:
        tl.store(grad_weights + row, tl.sum(total).to(grad_weights.dtype.element_ty))


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, weights: Tensor | None, joined: bool) -> Any:
    (gate, up), (rows, width) = _alike(gate, up), gate.shape
    both, grad_gate, grad_up = empty_gradients(gate, joined)
    grad_weights = None if weights is None else torch.empty_like(weights)
    launch(
        _swiglu_backward, (rows,), grad.contiguous(), gate, up, weights, grad_gate, grad_up, grad_weights,
        gate.stride(0), grad_gate.stride(0), width, _tile(width, 1024),
    )  # fmt: skip
    return both, grad_weights


@triton.jit
def _rotate(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, token_stride: int, head_stride: int,
    HEADS: tl.constexpr, HALF: tl.constexpr, BACKWARD: tl.constexpr, TILE_HEADS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)[None, :]
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    inside, angle = (head < HEADS) & (column < HALF), token * 2 * HALF + column
    source = x + token * token_stride + head.to(tl.int64) * head_stride + column
    x1, x2 = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    cos1, cos2 = tl.load(cos + angle, column < HALF), tl.load(cos + angle + HALF, column < HALF)
    sin1, sin2 = tl.load(sin + angle, column < HALF), tl.load(sin + angle + HALF, column < HALF)
    if BACKWARD:
        y1, y2 = x1 * cos1 + x2 * sin2, x2 * cos2 - x1 * sin1
    else:
        y1, y2 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
    target = out + (token * HEADS + head) * 2 * HALF + column
    tl.store(target, y1.to(out.dtype.element_ty), inside)
    tl.store(target + HALF, y2.to(out.dtype.element_ty), inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    x, (tokens, heads, size) = x if x.stride(2) == 1 else x.contiguous(), x.shape
    out, tile_heads = x.new_empty(x.shape), min(16, _power_of_2(heads))
    launch(
        _rotate, (tokens, _tiles(heads, tile_heads)), x, cos.contiguous(), sin.contiguous(), out, *x.stride()[:2],
        heads, size // 2, backward, tile_heads, _power_of_2(size // 2),
    )  # fmt: skip
    return out


# ---- cross-entropy


@triton.jit
def _final_logits(
    row: tl.tensor, column: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr, VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = tl.load(row + column, column < WIDTH, 0.0).to(tl.float32) * SCALE
    if CAP > 0:
        x = CAP * (2 * tl.sigmoid(2 * x / CAP) - 1)
    return tl.where(column < VOCABULARY, x, -1e30)


@triton.jit
def _softmax_losses(
    logits: tl.tensor, targets: tl.tensor, weights: tl.tensor, losses: tl.tensor, SCALE: tl.constexpr,
    CAP: tl.constexpr, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, GRADIENT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * WIDTH, tl.load(targets + token)
    peaks, sums, wanted = (
        tl.full((TILE,), -1e29, tl.float32),
        tl.zeros((TILE,), tl.float32),
        tl.zeros((TILE,), tl.float32),
    )
    for start in range(0, WIDTH, TILE):
        column = start + tl.arange(0, TILE)
        x = _final_logits(row, column, SCALE, CAP, VOCABULARY, WIDTH)
        higher = tl.maximum(peaks, x)
        peaks, sums = higher, sums * tl.exp(peaks - higher) + tl.exp(x - higher)
        wanted = tl.where(column == target, x, wanted)
    peak = tl.max(peaks)
    log_sum = tl.log(tl.sum(sums * tl.exp(peaks - peak)))
    tl.store(losses + token, log_sum - (tl.sum(wanted) - peak))
    if GRADIENT:
        for start in range(0, WIDTH, TILE):
            column = start + tl.arange(0, TILE)
            x = _final_logits(row, column, SCALE, CAP, VOCABULARY, WIDTH)
            gradient = tl.exp(x - peak - log_sum) - (column == target).to(tl.float32)
            if CAP > 0:
                gradient *= tl.where(column < VOCABULARY, 1 - (x / CAP) * (x / CAP), 0.0)
            if weights is not None:
                gradient *= tl.load(weights + token)
            tl.store(row + column, gradient.to(logits.dtype.element_ty), column < WIDTH)


def softmax_losses(logits: Tensor, targets: Tensor, head: Any, weights: Tensor | None, with_gradient: bool) -> Any:
    tokens, width = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    launch(
        _softmax_losses, (tokens,), logits, targets.contiguous(), weights, losses, float(head.logit_scale),
        float(head.softcap or 0), getattr(head, "vocab_size", width), width, with_gradient, _tile(width, 4096),
        num_warps=16, again=(logits, logits) if with_gradient else (),
    )  # fmt: skip
    return losses, logits if with_gradient else None
