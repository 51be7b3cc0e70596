"""The linear layer of every recipe: a float or quantised weight, and perhaps a LoRA adapter beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fast_lm.ops.host import values_of
from fast_lm.ops.low_rank import project
from fast_lm.ops.published import PublishedCodec
from fast_lm.ops.quantized import Codec, Quantization


@dataclass(frozen=True)
class Lora:
    """The settings of a LoRA adapter."""

    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False
    gaussian: bool = field(default=False, compare=False)  # how a new A is drawn

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rslora else self.rank)


def factor_names(weight: str) -> tuple[str, str]:
    """Returns the names of the A and the B that adapt a weight: `x.lora_A` for `x.weight`, and `x.down_proj_lora_A`
    for a matrix of experts."""
    prefix = weight.removesuffix("weight") if f".{weight}".endswith(".weight") else f"{weight}_"
    return f"{prefix}lora_A", f"{prefix}lora_B"


def adapted_weight(factor: str) -> str | None:
    """Undoes `factor_names`. Returns None for a name that is no A or B."""
    if not factor.endswith(("lora_A", "lora_B")):
        return None
    prefix = factor[: -len("lora_A")]
    return prefix.removesuffix("_") if prefix.endswith("_") else f"{prefix}weight"


def is_adapter(name: str) -> bool:
    """Whether this parameter is one that we add to the base model."""
    return adapted_weight(name) is not None or name.endswith("token_rows")


def in_compute_dtype(x: torch.Tensor) -> torch.Tensor:
    """Casts `x` as autocast would, if it is on."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def packed_parameter(*shape: int) -> nn.Parameter:
    """Returns a frozen parameter of bytes on the meta device, for quantised weights."""
    return nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), requires_grad=False)


def is_partitioned(weight: torch.Tensor) -> bool:
    """Whether ZeRO-3 holds this weight. It is gathered for each use, and not freed while backward has a view of it."""
    return hasattr(weight, "ds_id")


class Linear(nn.Module):
    """Takes the place of nn.Linear. Its weight may be quantised, and it may have an adapter."""

    def __init__(self, stock: Any, quantization: Quantization | None = None) -> None:
        super().__init__()
        self.stored_transposed = not isinstance(stock, nn.Linear)  # GPT-2's Conv1D
        weight = nn.Parameter(stock.weight.T.contiguous()) if self.stored_transposed else stock.weight
        self.out_features, self.in_features = int(weight.shape[0]), int(weight.shape[1])
        self.size = self.out_features * self.in_features
        self.codec: Codec | PublishedCodec | None = None
        if quantization:
            self.codec = Codec(quantization, (self.out_features, self.in_features))
        self.weight = packed_parameter(self.codec.size) if self.codec else weight
        self.bias = stock.bias
        self.lora: Lora | None = None

    def set_codec(self, name: str, codec: Codec | PublishedCodec | None) -> None:
        """Makes the weight, which is called `name`, an empty parameter in this codec; without one, of floats."""
        self.codec = codec
        floats = nn.Parameter(torch.empty(self.out_features, self.in_features, device="meta"))
        setattr(self, name, packed_parameter(codec.size) if codec else floats)

    def add_lora(self, lora: Lora) -> None:
        self.lora = lora
        self.lora_A = nn.Parameter(torch.empty(lora.rank, self.in_features, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(self.out_features, lora.rank, device="meta"))

    def matrix(self, dtype: torch.dtype) -> torch.Tensor:
        """Returns the base weight as an [out, in] matrix of floats."""
        return self.codec.unpack(values_of(self.weight)[None], dtype)[0] if self.codec else self.weight.to(dtype)

    def low_rank(self, x: torch.Tensor) -> torch.Tensor:
        """Returns scale * x @ A.T. The fp32 masters are cast down, which costs far less than casting `x` up."""
        assert self.lora
        return F.linear(F.dropout(x, self.lora.dropout, self.training), self.lora_A.to(x.dtype)) * self.lora.scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _through([self], x)[0]


def _through(layers: Sequence[Linear], x: torch.Tensor) -> list[torch.Tensor]:
    if not x.is_floating_point():
        raise TypeError(f"it casts the input of a quantised layer to that layer's {x.dtype}")
    first, is_flat = layers[0], x.dim() == 2
    rows = in_compute_dtype(x if is_flat else x.reshape(-1, first.in_features))
    dropped = F.dropout(rows, first.lora.dropout) if first.lora and first.lora.dropout and first.training else None
    results = []
    for layer, y in zip(layers, project(rows, layers, dropped), strict=True):
        if (bias := layer.bias) is not None:
            y = y + bias.to(y.dtype)
        results.append(y if is_flat else y.view(*x.shape[:-1], layer.out_features))
    return results


def through_each(x: torch.Tensor, *layers: Any) -> list[torch.Tensor]:
    """Returns each layer's result for the same input. Alike layers run as one operation, unless a hook, as ZeRO-3 or
    a recipe has them, waits for their own call."""
    lora = getattr(layers[0], "lora", None)
    for layer in layers:
        has_hooks = (
            layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
        )
        if type(layer) is not Linear or "forward" in vars(layer) or has_hooks or layer.lora != lora:
            return [layer(x) for layer in layers]
    return [layer(x) for layer in layers] if lora and lora.dropout and layers[0].training else _through(layers, x)
