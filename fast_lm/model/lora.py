"""Which modules get a LoRA adapter, and what a new adapter holds."""

import math
import operator
import zlib
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from transformers import PreTrainedModel

from common.console import say
from common.errors import UserError
from fast_lm.model.experts import Experts
from fast_lm.model.family import is_stock_experts
from fast_lm.model.linear import Linear, Lora
from fast_lm.model.own import freeze_base


def adaptable(model: PreTrainedModel) -> dict[str, Linear | Experts]:
    """Returns what LoRA can adapt: every linear layer and every set of routed experts, but never a router."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Linear | Experts)}


def block_linears(model: PreTrainedModel) -> list[str]:
    """Names the linear layers of attention, dense MLPs and shared experts, whatever the family calls them."""
    head = model.get_output_embeddings()
    return [name for name, module in adaptable(model).items() if isinstance(module, Linear) and module is not head]


def routed_experts(model: PreTrainedModel) -> list[str]:
    """Names the sets of routed experts."""
    for name, module in model.named_modules():
        if is_stock_experts(name, module):
            raise UserError(
                f"LoRA cannot adapt {type(module).__name__}, which is not behind transformers' experts interface. "
                "Name the other modules as the targets."
            )
    return [name for name, module in adaptable(model).items() if isinstance(module, Experts)]


def ends_with(name: str, suffix: str) -> bool:
    return name == suffix or name.endswith(f".{suffix}")


def match_modules(
    model: PreTrainedModel, wanted: str, flag: str, matches: Callable[[str, str], bool] = ends_with
) -> list[str]:
    """Names the modules that match a comma-separated list. An entry that matches nothing is an error."""
    names, found = list(adaptable(model)), []
    for entry in (entry.strip() for entry in wanted.split(",")):
        hits = [name for name in names if entry and matches(name, entry)]
        hits = block_linears(model) + routed_experts(model) if entry == "all-linear" else hits
        if not hits:
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise UserError(f"{flag}: '{entry}' matches no module that LoRA can adapt. This model has: {choices}.")
        found += hits
    return found


def find_targets(
    model: PreTrainedModel,
    wanted: str | None,
    experts: bool = False,
    flag: str = "--lora_targets",
    by_part: bool = False,
) -> list[str]:
    """Names the modules of a flag's list, whose entries end a name or, `by_part`, stand anywhere in it. Without a list
    they are the blocks' linear layers. `experts` adds the routed ones."""
    matches = operator.contains if by_part else ends_with
    found = match_modules(model, wanted, flag, matches) if wanted else block_linears(model)
    return found + routed_experts(model) if experts else found


def add_lora(model: PreTrainedModel, targets: Iterable[str], lora: Lora) -> None:
    """Gives each target an adapter. The first call freezes the model; a later one adds adapters of another rank."""
    targets, adapted = list(dict.fromkeys(targets)), {name for name, module in adaptable(model).items() if module.lora}
    if not targets:
        raise UserError("No module is left for LoRA to adapt. Turn at least one target on.")
    if twice := adapted.intersection(targets):
        raise UserError(f"{min(twice)} has an adapter already. Name each module in only one call of add_lora.")
    if not adapted:
        freeze_base(model)
    for name in targets:
        model.get_submodule(name).add_lora(lora)
    kinds = ", ".join(f"{n} x {kind}" for kind, n in Counter(name.rpartition(".")[2] for name in targets).items())
    say(f"{'rsLoRA' if lora.rslora else 'LoRA'} of rank {lora.rank}, alpha {lora.alpha:g}, on {kinds}")


def new_adapter_matrix(
    name: str, expert: int | None, shape: torch.Size, seed: int, gaussian: bool = False
) -> torch.Tensor:
    """Draws a new A or B as peft does. It is seeded from the name and the expert, so no split of the model changes
    it."""
    if name.endswith("lora_B"):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name} {expert}".encode()))
    if gaussian:
        return torch.randn(shape, generator=generator) / shape[0]
    return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[-1])
