import pytest
import torch

from fast_lm.ops import quantized
from tests import reference


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("double_quant", [True, False])
@pytest.mark.parametrize("shape", [(200, 128), (200, 96), (201, 50)])
def test_bounded_kernel_calls_give_the_values_of_bitsandbytes(shape, quant_type, double_quant, monkeypatch):
    assert max(quantized.KERNEL_ELEMENTS, quantized.MAX_ELEMENTS) < 2**31
    monkeypatch.setattr(quantized, "KERNEL_ELEMENTS", 4096)
    monkeypatch.setattr(quantized, "MAX_ELEMENTS", 8192)
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    codec = quantized.Codec(quantized.Quantization(4, quant_type, double_quant), shape)
    expected = [reference.after_4_bits(matrix, quant_type, double_quant) for matrix in matrices]
    torch.testing.assert_close(
        codec.unpack(torch.stack([codec.pack(matrix) for matrix in matrices]), torch.float32), torch.stack(expected)
    )
