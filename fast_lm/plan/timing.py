"""The estimate of a step's time, by which a run chooses its plan. benchmarks/gpu_model.py holds it to a trace."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch

from common.data.prepare import Data
from fast_lm.model.experts import CHUNK_ELEMENTS, MOST_PACKED_ROWS
from fast_lm.ops.layouts import tile_rows, tiled_rows
from fast_lm.plan.activations import UNEVEN_ROUTING, offloaded_activations, widths
from fast_lm.plan.gpus import CPU, LAUNCH_SECONDS, OUR_SHARE, Gpu
from fast_lm.plan.workload import Matrix, Workload

DECODED_BYTES = 2.5  # to read a 4-bit weight, and write it in 16
PASSES_OVER_ACTIVATIONS = 2.5  # by norms, activations, adapters and sums, for each forward or backward pass
PASSES_OVER_ROUTED_ROWS = 2  # further ones, by the experts' adapters and the routing, for each matmul
UPDATE_BYTES = 44  # for each trained weight, by clipping and AdamW
HOST_UPDATES = 1e9  # weights a second, by an offloaded optimiser
# The operations of one pass, and the host's time for each.
OPERATIONS = {"block": 16, "matrix": 5, "experts": 9, "exchange": 14}
OPERATION_SECONDS = 2.8e-5 + LAUNCH_SECONDS


class Rows(NamedTuple):
    """The rows of an average step, on all ranks."""

    number: float
    length: float
    keys: float  # that an average token attends to, without a window
    trained_share: float

    @staticmethod
    def of(data: Data, rows_a_step: int, assumed_length: int) -> "Rows":
        lengths = data.sizes.lengths
        if not lengths:
            return Rows(rows_a_step, assumed_length, assumed_length / 2, 1.0)
        tokens, count = data.sizes.tokens, lengths.total()
        squares = sum(rows * length**2 for length, rows in lengths.items())
        return Rows(min(rows_a_step, count), tokens / count, squares / tokens / 2, data.sizes.trained_tokens / tokens)


class _Pass:
    """Prices forward and backward of one micro-batch on one rank. `seconds` has the device's time by kind."""

    def __init__(self, work: Workload, gpu: Gpu, rows: Rows, tokens: float) -> None:
        self.work, self.gpu, self.rows, self.tokens = work, gpu, rows, tokens
        self.flops = gpu.fp32_flops if work.dtype == torch.float32 else gpu.flops
        self.ep_size = getattr(work.flags, "ep_size", None) or 1
        self.again = 0 if work.draft else work.recomputed / work.layers  # the share of blocks that run twice
        self.backward = 0 if work.draft else 1
        self.seconds: dict[str, float] = defaultdict(float)
        self.operations = OPERATIONS["block"] * work.layers * (1 + self.again + self.backward)
        for matrix, count in work.matrices.items():
            self._matrices(matrix, count)
        self._attention()
        self._copies()

    def _matrices(self, matrix: Matrix, count: int) -> None:
        work, gpu = self.work, self.gpu
        tiles = work.flags.mlp_tiles if matrix.is_in_mlp else 1
        passes = 1 + self.again + (tiles > 1) + self.backward * (1 + matrix.is_trained)
        if matrix.is_last and (self.again or tiles > 1):  # recomputation stops before it
            passes -= 1 if tiles > 1 else self.again
        size, rows = matrix.out_features * matrix.in_features, self.tokens / tiles
        if matrix.is_head:
            passes, rows = 1 + self.backward * (2 + matrix.is_trained), rows * self.rows.trained_share
        calls = count * passes * tiles

        flops, reads_floats, is_ours = self.flops, True, False
        if matrix.experts:
            owned = matrix.experts // self.ep_size
            rows *= work.lm.family.experts_a_token * (UNEVEN_ROUTING if self.ep_size > 1 else 1)
            moved = PASSES_OVER_ROUTED_ROWS * rows * (matrix.out_features + matrix.in_features) * work.dtype.itemsize
            self.seconds["memory traffic"] += calls * moved / gpu.bytes
            fits_one_chunk = size * owned <= CHUNK_ELEMENTS[work.device_type]
            if gpu.capability[0] >= 8:
                reads_floats = not (matrix.is_packable and fits_one_chunk and rows <= MOST_PACKED_ROWS * owned)
                is_ours = not (reads_floats and gpu.capability[0] in (9, 10) and work.dtype == torch.bfloat16)
            mean = max(rows / owned, 1e-3)
            if gpu is not CPU:
                rows = owned * tiled_rows(mean, tile_rows(mean, 2) if is_ours else 128)
            flops *= OUR_SHARE["flops"] if is_ours else 1
            size, per_row = size * owned, size
        else:
            per_row = size
        read = size * (work.dtype.itemsize if reads_floats else 0.5) / gpu.bytes
        self.seconds["matmuls"] += calls * max(2 * rows * per_row / flops, read)
        if matrix.is_quantized and reads_floats:
            self.seconds["decoding"] += calls * size * DECODED_BYTES / (OUR_SHARE["bytes"] * gpu.bytes)
        self.operations += calls * OPERATIONS["experts" if matrix.experts else "matrix"]

    def _attention(self) -> None:
        work, block = self.work, widths(self.work)
        passes = 1 + self.again * (not work.flags.keep_attention) + 2.5 * self.backward
        self.seconds["attention"] += (
            passes * self.tokens * work.attention_flops(self.rows.keys) / self.gpu.attention_flops
        )
        values = block.attention * (1 + self.again + self.backward)
        values += block.mlp * (1 + self.again + (work.flags.mlp_tiles > 1) + self.backward)
        moved = PASSES_OVER_ACTIVATIONS * work.layers * self.tokens * values * work.dtype.itemsize
        self.seconds["memory traffic"] += moved / self.gpu.bytes
        if work.draft:
            passes = 4 if work.flags.gradient_checkpointing else 3
            self.seconds["matmuls"] += passes * 2 * work.added * self.tokens / self.flops

    def _copies(self) -> None:
        work, gpu, flags = self.work, self.gpu, self.work.flags
        to_host = offloaded_activations(work) / max(work.own_tokens, 1) * self.tokens
        self.seconds["copies"] += 2 * (to_host + work.streamed_bytes) / gpu.host_bytes

        states = self.tokens * work.width * work.dtype.itemsize * work.layers * (1 + self.again + self.backward)
        exchanged = 2 * states * work.lm.family.experts_a_token * UNEVEN_ROUTING * (1 - 1 / self.ep_size)
        exchanged += 3 * states * (1 - 1 / flags.sp_size)
        if work.sharding.stage == 3:  # the weights are gathered for forward and for backward
            exchanged += 2 * work.base_bytes * (1 - 1 / flags.planned_ranks)
            self.seconds["copies"] += (
                2 * work.share(work.base_bytes, 3) * work.sharding.offload_weights / gpu.host_bytes
            )
        self.seconds["exchange"] += exchanged / gpu.exchange_bytes
        if self.ep_size > 1 or flags.sp_size > 1:
            self.operations += OPERATIONS["exchange"] * work.layers * (1 + self.again + self.backward)


def update_seconds(work: Workload, gpu: Gpu) -> float:
    """Returns the time to sum the gradients over the ranks, and that of the optimiser."""
    ranks, ep_size = work.flags.planned_ranks, getattr(work.flags, "ep_size", None) or 1
    experts, others = work.trained_in_experts / ep_size, work.trained_in_all - work.trained_in_experts
    summed = others * (1 - 1 / ranks) + experts * (1 - ep_size / ranks)
    rate = HOST_UPDATES if work.sharding.offload_optimizer else gpu.bytes / UPDATE_BYTES
    return 2 * summed * work.trained_itemsize / gpu.exchange_bytes + work.share(others + experts, 1) / rate


class StepTime(NamedTuple):
    """The estimate for one step, in seconds."""

    device: dict[str, float]  # of its micro-batches, by kind
    host: float  # to launch them, which overlaps with that
    update: float
    micro_batches: int

    @property
    def waits_for_host(self) -> bool:
        return self.host > sum(self.device.values())

    @property
    def seconds(self) -> float:
        return max(self.host, sum(self.device.values())) + self.update


def step_time(work: Workload, gpu: Gpu, rows: Rows, most_rows: int) -> StepTime:
    """Estimates a step whose micro-batches hold at most `work.tokens` tokens and `most_rows` rows."""
    own_rows = math.ceil(rows.number * work.flags.sp_size / work.flags.planned_ranks)
    rows_that_fit = max(1, int(work.tokens / rows.length + 1e-6))
    count = math.ceil(own_rows / min(rows_that_fit, most_rows))
    one = _Pass(work, gpu, rows, own_rows * rows.length / count / work.flags.sp_size)
    device = {kind: count * seconds for kind, seconds in one.seconds.items() if seconds}
    host = count * one.operations * OPERATION_SECONDS
    if gpu is CPU:  # it does both
        device["launches"], host = host, 0
    return StepTime(device, host, update_seconds(work, gpu), count)


def flops_a_token(work: Workload, rows: Rows) -> float:
    """Returns the FLOPs that the maths requires for a token, forward and backward. Recomputation does not count."""
    flops = work.attention_flops(rows.keys) * (1 if work.draft else 3)
    for matrix, count in work.matrices.items():
        used = work.lm.family.experts_a_token if matrix.experts else 1
        passes = 1 if work.draft else 2 + matrix.is_trained
        flops += 2 * passes * count * used * matrix.out_features * matrix.in_features
    return flops + (6 * work.added if work.draft else 0)
