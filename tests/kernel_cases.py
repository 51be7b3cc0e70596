"""Calls of every kernel with ragged sizes and idle experts. As a script, it runs them in Triton's interpreter."""

import itertools
from types import SimpleNamespace

import torch

from fast_lm.model.head import Head
from fast_lm.ops.cross_entropy import softmax_losses
from fast_lm.ops.gated import swiglu, swiglu_backward
from fast_lm.ops.grouped import grouped_matmul, grouped_outer, packed_matmul, sum_rows
from fast_lm.ops.kernels import Kernel
from fast_lm.ops.layouts import join_sections
from fast_lm.ops.published import E2M1, INT4, PublishedCodec, decode_published
from fast_lm.ops.quantized import Codec, Quantization, decode_blocks
from fast_lm.ops.rope import rotate


def published_calls(device, dtype):
    for codec in (
        PublishedCodec((6, 96), E2M1, 32, torch.float8_e8m0fnu),
        PublishedCodec((6, 48), E2M1, 16, torch.float8_e4m3fn, row_scales="multiply"),
        PublishedCodec((6, 48), E2M1, 16, torch.float8_e4m3fn, row_scales="divide"),
        PublishedCodec((5, 256), INT4, 128, torch.bfloat16, zero_points=True),
        PublishedCodec((5, 24), INT4, 24, torch.float32),
    ):
        matrices = []
        for _ in range(3):
            count = codec.shape[0] * codec.shape[1]
            sections = [torch.randint(256, (count // 2,), dtype=torch.uint8)]
            sections.append((torch.rand(count // codec.group) + 0.1).to(codec.scale_dtype))
            sections += [torch.rand(codec.shape[0]) + 0.5] * bool(codec.row_scales)
            sections += [torch.randint(-8, 8, (count // codec.group,), dtype=torch.int8)] * codec.zero_points
            matrices.append(join_sections([section.view(torch.uint8) for section in sections]))
        yield decode_published, (torch.stack(matrices).to(device), codec, dtype)


def calls(device, dtype):
    """`Kernel.error` fills the floats itself."""

    def floats(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=device)

    torch.manual_seed(0)
    for quantization, shape in (
        (Quantization(), (130, 200)),
        (Quantization(4, "fp4", True), (7, 33)),
        (Quantization(4, "nf4", False), (24, 64)),
    ):
        codec = Codec(quantization, shape)
        yield decode_blocks, (torch.stack([codec.pack(torch.randn(shape)) for _ in range(3)]).to(device), codec, dtype)
    yield from published_calls(device, dtype)
    for counts, (n, k) in itertools.product(([0, 131, 0, 1, 70, 0], [3]), ((136, 72), (4, 50), (50, 16))):
        ends, rows, experts = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32), sum(counts), len(counts)
        yield grouped_matmul, (floats(rows, k), floats(experts, n, k), ends, 1.0, None)
        masters = floats(experts, k, n, dtype=torch.float32).mT
        yield grouped_matmul, (floats(rows, k), masters, ends, 0.5, floats(rows, n))
        yield grouped_outer, (floats(rows, n), floats(rows, k), ends, torch.float32)
    codec, ends = Codec(Quantization(), (128, 192)), torch.tensor([0, 300, 301], dtype=torch.int32, device=device)
    packed = torch.stack([codec.pack(torch.randn(codec.shape)) for _ in range(3)]).to(device)
    for transpose in (False, True):
        yield packed_matmul, (floats(301, codec.shape[not transpose]), packed, ends, codec, transpose)
    for count, width in ((1, 50), (3, 2100)):
        yield sum_rows, (torch.randint(9, (7, count), device=device), floats(9, width))
    for width, weights in ((50, floats(5, 1)), (1100, None)):
        yield swiglu, (floats(5, width), floats(5, width), weights)
        yield swiglu_backward, (floats(5, width), floats(5, width), floats(5, width), weights, weights is not None)
    for backward in (False, True):
        yield rotate, (floats(19, 5, 24).transpose(0, 1), floats(5, 24), floats(5, 24), backward)
    for width, vocabulary, scale, cap, weights, with_gradient in (
        (4200, 4200, 1, None, None, True),
        (272, 270, 0.5, 3.0, floats(5, 1, dtype=torch.float32), True),
        (33, 33, 2.0, None, None, False),
    ):
        head = Head(torch.nn.Linear(1, width), SimpleNamespace(logit_scale=scale, final_logit_softcapping=cap))
        head.vocab_size, targets = vocabulary, torch.tensor([0, 1, 7, 20, vocabulary - 1], device=device)
        yield softmax_losses, (floats(5, width), targets, head, weights, with_gradient)


def assert_kernels_equal_their_twins(device, dtype):
    tried = set()
    for kernel, args in calls(device, dtype):
        shapes = [getattr(arg, "shape", arg) for arg in args]
        if kernel is decode_published or (kernel is decode_blocks and device == "cuda"):
            assert torch.equal(kernel.fused(*args), kernel.twin(*args)), (kernel.name, dtype, shapes)
        assert kernel.error(*args) < (0.1 if dtype == torch.float32 else 1), (kernel.name, dtype, shapes)
        assert kernel.error(*kernel.sample(700, *args)) < 1, (kernel.name, dtype, shapes)
        tried.add(kernel)
    assert tried == set(Kernel.all)


if __name__ == "__main__":
    for dtype in (torch.float32, torch.float16):  # the interpreter cannot multiply bf16
        assert_kernels_equal_their_twins("cpu", dtype)
