"""Which layers the first release quantised and adapted. Its runs go on with the same."""

from typing import Any

from torch import nn

from common.checkpoint.resume import Checkpoint
from common.console import warn
from common.errors import UserError
from fast_lm.model.family import has_plain_experts
from fast_lm.model.layers import Layers
from fast_lm.model.linear import Lora
from fast_lm.ops.quantized import Quantization


def apply_first_rules(family: Any, stock: nn.Module) -> None:
    """Leaves a delta net's output and experts of other layouts as they are, and a tied head tied."""
    family.read_by_kernels = [
        f"{name}.{leaf}"
        for name, mixer in stock.named_modules()
        for leaf in ("x_proj", "dt_proj", "out_proj")
        if hasattr(mixer, "conv1d") and hasattr(mixer, leaf)
    ]
    family.replaces_experts = has_plain_experts
    family.untie_head = _keep_head_tied


def _keep_head_tied(head: nn.Module, model: str) -> None:
    warn(f"{model} has a head of its own, which this run has ignored since it began. Start a new run.")


def unrecorded_layers(settings: dict[str, Any], checkpoint: Checkpoint | None) -> Layers:
    """Derives what a run that did not record its layers has trained."""
    layers = Layers(quantization=Quantization() if "lora_experts" in settings else None)
    if settings.get("bits", 16) < 16:
        layers.quantization = Quantization(settings["bits"], settings["quant_type"], settings["double_quant"])
    rank = settings.get("lora_r") or settings.get("lora_rank") or settings.get("lora_dim")
    for name in checkpoint.fields if checkpoint else ():
        if checkpoint and name.endswith("lora_B"):
            if checkpoint.read(name, rows=range(1)).shape[-1] != rank:
                raise UserError(
                    f"{checkpoint.folder} does not record its adapters' scale. Run its command again first."
                )
            layers.loras[name.rpartition(".")[0]] = Lora(int(rank or 0), settings["lora_alpha"])
        elif not name.endswith("lora_A"):
            layers.whole.append(name)
    return layers
