"""`make test-gpu`: each recipe on CUDA against the same run on the CPU, which the other tests hold to the reference.
With DEVICE=cpu, as `make gpu-check` can be run, the CPU takes the GPU's place wherever it can."""

import os
import subprocess
import sys

import pytest
import torch

from fast_lm.ops.attention import RowBounds, attend
from fast_lm.ops.grouped import grouped_product
from tests.harness import run
from tests.kernel_cases import assert_kernels_equal_their_twins
from tests.reference import BF16, FP32, assert_same_run
from tests.resumable import RECIPES, SETUPS, starter
from tests.tiny import VOCAB

DEVICE = os.environ.get("DEVICE", "cuda")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="no GPU")]
ON_CPU = {"DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


@pytest.mark.parametrize("cuda_dtype", [torch.bfloat16, torch.float32], ids=["variable-length kernel", "row by row"])
@pytest.mark.parametrize(("window", "value_size"), [(None, 192), (None, 128), (9, 192)])
def test_attention_on_cuda_equals_the_cpu(window, value_size, cuda_dtype):
    torch.manual_seed(0)
    inputs, results = (
        [torch.randn(70, heads, size).bfloat16() for heads, size in ((4, 192), (2, 192), (2, value_size))],
        [],
    )
    for device, dtype in (("cpu", torch.float32), (DEVICE, cuda_dtype)):
        leaves = [tensor.to(device, dtype).requires_grad_() for tensor in inputs]
        output = attend(*leaves, RowBounds([1, 40, 29], torch.device(device)), window=window)
        results.append(
            [tensor.float().cpu() for tensor in (output, *torch.autograd.grad(output.float().sin().sum(), leaves))]
        )
    atol, rtol = (1e-3, 1e-3) if cuda_dtype == torch.float32 else (0.08, 0.03)
    torch.testing.assert_close(results[1], results[0], atol=atol, rtol=rtol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_products_equal_a_loop_with_an_idle_expert(dtype):
    torch.manual_seed(0)
    counts, results = [5, 0, 18, 1], []
    rows, matrices = (torch.randn(shape).to(DEVICE, dtype).requires_grad_() for shape in ((24, 36), (4, 20, 36)))
    grouped = grouped_product(rows, matrices, torch.tensor(counts, device=DEVICE).cumsum(0, dtype=torch.int32))
    for output in (grouped, torch.cat([part @ w.T for part, w in zip(rows.split(counts), matrices, strict=True)])):
        results.append([output, *torch.autograd.grad(output.float().square().mean(), [rows, matrices])])
    torch.testing.assert_close(*results, atol=0.02, rtol=0.03)


def test_kernels_equal_their_twins():
    if DEVICE == "cpu":
        subprocess.run(
            [sys.executable, "-m", "tests.kernel_cases"], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
        )
    for dtype in (torch.bfloat16, torch.float16, torch.float32) if DEVICE == "cuda" else ():
        assert_kernels_equal_their_twins(DEVICE, dtype)


def both_devices(name, model_of, pairs, folder, **flags):
    """Returns the run on the CPU in fp32, and a function that starts it on the device."""
    start = starter(name, model_of, pairs)
    flags |= {"draft_vocab_size": VOCAB} if name == "eagle_draft" else {"lora_dropout": 0}
    expected = start(run, folder / "cpu", env=ON_CPU, ranks=1, dtype="fp32", cache_dir=folder / "cpu-cache", **flags)
    flags |= {"ranks": min(2, torch.cuda.device_count()) or 1, "cache_dir": folder / "cache"}

    def on_device(**more):
        result = start(run, folder / "device", **flags | more)
        assert f" on {DEVICE}." in result.output
        assert "the kernel differs" not in result.output and "the kernel fails" not in result.output, result.output
        assert "with packed rows" not in result.output, result.output
        return result

    return expected, on_device


ENGINES = [name for name in SETUPS if name not in RECIPES and "fp16" not in name and DEVICE == "cuda"]


@pytest.mark.parametrize("name", RECIPES + ENGINES)
def test_bf16_equals_the_cpu_over_a_resume(name, model_of, pairs, tmp_path):
    expected, start = both_devices(name, model_of, pairs, tmp_path)
    start(dtype="bf16", stop_after_steps=2)
    assert_same_run(start(dtype="bf16"), expected, BF16)


@pytest.mark.parametrize("name", RECIPES if DEVICE == "cuda" else [])
def test_fp32_equals_the_cpu(name, model_of, pairs, tmp_path):
    expected, start = both_devices(name, model_of, pairs, tmp_path)
    # The CPU and CUDA kernels of bitsandbytes round a few scales differently.
    assert_same_run(start(dtype="fp32"), expected, BF16 if "quantised" in expected.output else FP32)


@pytest.mark.parametrize("name", RECIPES if DEVICE == "cuda" else ["qlora_moe", "lit_lora_pretrain"])
def test_fp16_gives_the_cpus_losses_and_gradients(name, model_of, pairs, tmp_path):
    # The weights stand still, so the steps that loss scaling skips at first change nothing.
    expected, start = both_devices(name, model_of, pairs, tmp_path, learning_rate=1e-9, max_steps=9, save_steps=9)
    result = start(dtype="fp16", ranks=1)
    assert result.series("train/loss") == pytest.approx(expected.series("train/loss"), rel=BF16["loss"])
    norms = zip(result.series("train/grad_norm"), expected.series("train/grad_norm"), strict=True)
    ratios = [found / wanted for found, wanted in norms if found is not None]
    assert ratios and ratios == pytest.approx([1] * len(ratios), rel=BF16["norm"])


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_experts_in_many_chunks_equal_the_cpu(kernels, model_of, pairs, tmp_path):
    expected, start = both_devices("qlora_moe", model_of, pairs, tmp_path)
    three_experts = f"from fast_lm.model.experts import CHUNK_ELEMENTS; CHUNK_ELEMENTS['{DEVICE}'] = 3 * 64 * 64"
    assert_same_run(start(dtype="bf16", kernels=kernels, before=three_experts), expected, BF16)
