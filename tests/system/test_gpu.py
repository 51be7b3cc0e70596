"""`make test-gpu`: each recipe on CUDA against the same run on the CPU, which the other tests hold to the reference."""

import pytest
import torch

from common.ops.attention import RowBounds, attend
from common.ops.grouped import grouped_product
from tests.harness import run
from tests.reference import BF16, FP32, assert_same_run
from tests.resumable import SETUPS, starter
from tests.tiny import VOCAB

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
ON_CPU = {"DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


@pytest.mark.parametrize("cuda_dtype", [torch.bfloat16, torch.float32], ids=["variable-length kernel", "row by row"])
@pytest.mark.parametrize(("window", "value_size"), [(None, 192), (None, 128), (9, 192)])
def test_attention_on_cuda_equals_the_cpu(window, value_size, cuda_dtype):
    torch.manual_seed(0)
    inputs, results = (
        [torch.randn(70, heads, size).bfloat16() for heads, size in ((4, 192), (2, 192), (2, value_size))],
        [],
    )
    for device, dtype in (("cpu", torch.float32), ("cuda", cuda_dtype)):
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
    rows, matrices = (torch.randn(shape).to("cuda", dtype).requires_grad_() for shape in ((24, 36), (4, 20, 36)))
    grouped = grouped_product(rows, matrices, torch.tensor(counts, device="cuda").cumsum(0, dtype=torch.int32))
    for output in (grouped, torch.cat([part @ w.T for part, w in zip(rows.split(counts), matrices, strict=True)])):
        results.append([output, *torch.autograd.grad(output.float().square().mean(), [rows, matrices])])
    torch.testing.assert_close(*results, atol=0.02, rtol=0.03)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", [name for name in SETUPS if "fp16" not in name])
def test_cuda_equals_the_cpu_over_a_resume(name, dtype, model_of, pairs, tmp_path):
    start = starter(name, model_of, pairs)
    flags = {"draft_vocab_size": VOCAB} if name == "eagle_draft" else {"lora_dropout": 0}
    expected = start(
        run, tmp_path / "cpu", env=ON_CPU, ranks=1, dtype="fp32", cache_dir=tmp_path / "cpu-cache", **flags
    )
    flags |= {"ranks": min(2, torch.cuda.device_count()), "dtype": dtype, "cache_dir": tmp_path / "cache"}
    start(run, tmp_path / "cuda", stop_after_steps=2, **flags)
    result = start(run, tmp_path / "cuda", **flags)
    assert " on cuda." in result.output
    # The CPU and CUDA kernels of bitsandbytes round a few scales differently.
    quantised = "quantised" in result.output
    assert_same_run(result, expected, BF16 if dtype == "bf16" or quantised else FP32)
