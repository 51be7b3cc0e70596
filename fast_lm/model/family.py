"""What a model's family needs, derived from its modules and its config. To support a new family, edit this file.

Nothing here is trusted blindly: `check.py` compares the result with the model's own forward in every run.
"""

import copy
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from common.console import say, warn
from common.errors import UserError
from fast_lm.ops import fallbacks

Batching = Literal["packed", "padded", "single"]
NOTICES = {"padded": "gets padded batches", "single": "runs one row at a time"}
# Layer types that rows can share end to end, if their modules are known.
PACKED_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "mlp", "moe"}
# Config keys of attention that picks its keys, or scales by a token's place. Short rows would not show either.
LONG_ROW_ATTENTION = "index_topk indexer_budget index_topk_blocks attn_temperature_tuning keep_window_size".split()
TOP_K_KEYS = "num_experts_per_tok top_k_experts moe_topk moe_k moe_top_k num_experts_per_token top_k".split()
# Config values that training needs: no router loss that we would drop, and no RWKV weights rescaled for evaluation.
TRAINING_CONFIG = {"output_router_logits": False, "rescale_every": 0}
ROUTER_NAMES = ("gate", "router")
# What an attention module computes, by its name. Any other is the output projection.
ATTENTION_ROLES = {"q_proj": "query", "q_a_proj": "query", "q_b_proj": "query", "k_proj": "key", "v_proj": "value"}
ATTENTION_ROLES |= dict.fromkeys(("kv_a_proj_with_mqa", "kv_b_proj"), "key value")
ATTENTION_ROLES |= dict.fromkeys(("query_key_value", "qkv_proj", "c_attn"), "query key value")


# ---- experts


@dataclass(frozen=True)
class ExpertLayout:
    """How a stock module of routed experts holds its weights, and what it computes between its two matmuls."""

    matrices: tuple[str, str]  # the first projection, and the down projection
    activation: Callable[[Tensor], Tensor]  # of the first matmul; it knows where gate and up lie
    transposed: bool = False  # [experts, in, out]
    biased: bool = False
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None  # of the second matmul and each row's expert
    scales_input: bool = False  # the routing weight multiplies an expert's input, not its output


def is_stock_experts(name: str, module: nn.Module) -> bool:
    """Whether this is one of transformers' modules with the weights of all experts stacked."""
    stacked = any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    is_experts = hasattr(module, "has_gate") or (stacked and "expert" in (name + type(module).__name__).lower())
    return is_experts and not hasattr(module, "owned") and "shared" not in type(module).__name__.lower()


def expert_layout(stock: nn.Module) -> ExpertLayout | None:
    """Describes a module of experts; None if `Experts` cannot compute it."""
    weightless: Any = copy.copy(stock)  # for its methods and settings
    weightless._parameters = {}
    if type(stock).__name__ == "Llama4TextExperts":

        def activation(gate_up: Tensor) -> Tensor:
            gate, up = gate_up.chunk(2, dim=-1)
            return weightless.act_fn(gate) * up

        return ExpertLayout(("gate_up_proj", "down_proj"), activation, transposed=True, scales_input=True)
    if not hasattr(stock, "has_gate"):  # transformers' experts interface sets it
        return None
    layout = ExpertLayout(
        ("gate_up_proj" if weightless.has_gate else "up_proj", "down_proj"),
        weightless._apply_gate if weightless.has_gate else weightless.act_fn,
        weightless.is_transposed,
        weightless.has_bias,
        weightless._apply_post_expert_norm if weightless.has_post_expert_norm else None,
    )
    expected = set(layout.matrices)
    if layout.biased:
        expected |= {f"{name}_bias" for name in layout.matrices}
    held = {name for name, tensor in (stock._parameters | stock._buffers).items() if tensor is not None}
    return layout if held == expected else None


def has_plain_experts(stock: nn.Module) -> bool:
    """Whether the experts are a gate and an up matrix, one below the other, with an ordinary activation."""
    layout = expert_layout(stock)
    is_gated = layout and getattr(layout.activation, "__name__", "") == "_default_apply_gate"
    return bool(layout and is_gated and not (layout.transposed or layout.biased or layout.post_norm))


class TopKBlock(nn.Module):
    """Llama 4's expert block, on the chosen experts alone. The stock one runs every token through every expert."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.experts, self.router, self.shared_expert = stock.experts, stock.router, stock.shared_expert
        self.top_k = stock.top_k

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        states = states.reshape(-1, states.shape[-1])
        scores, logits = self.router(states)
        chosen = logits.topk(self.top_k, dim=1).indices
        return self.shared_expert(states) + self.experts(states, chosen, scores.gather(1, chosen)), logits


def routers(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules that score the experts."""
    found: dict[str, nn.Module] = {}
    for path, block in model.named_modules():
        children = dict(block.named_children())
        if any(hasattr(child, "owned") or is_stock_experts(name, child) for name, child in children.items()):
            found |= {f"{path}.{name}": children[name] for name in ROUTER_NAMES if name in children}
    return found


# ---- other modules


def is_delta_net(module: nn.Module) -> bool:
    """Whether this is a gated delta net as Qwen3.5 and Qwen3-Next have it."""
    has_parts = all(hasattr(module, part) for part in ("conv1d", "A_log", "dt_bias", "norm", "out_proj", "head_k_dim"))
    return has_parts and (hasattr(module, "in_proj_qkvz") or hasattr(module, "in_proj_qkv"))


def is_plain_linear(module: nn.Module) -> bool:
    """Whether our `Linear` can take this module's place."""
    is_linear = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return is_linear or isinstance(module, Conv1D)


def window_of(attention: Any) -> int | None:
    """Returns the sliding window of a layer that puts it only in its mask."""
    kinds = getattr(attention.config, "layer_types", None)
    slides = not kinds or kinds[attention.layer_idx] == "sliding_attention"
    return getattr(attention.config, "sliding_window", None) if slides else None


def roles_of(name: str) -> list[str]:
    """Returns what the module of this name computes: any of query, key and value; or projection; or mlp."""
    path, _, leaf = name.rpartition(".")
    return (ATTENTION_ROLES.get(leaf, "projection") if "attn" in path or "attention" in path else "mlp").split()


def why_not_packed(model: PreTrainedModel) -> str | None:
    """Returns what keeps this model's rows from lying end to end, as far as its modules and config show."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or []) - PACKED_LAYERS
    mixers = [m for m in model.modules() if any(isinstance(child, nn.Conv1d) for child in m.children())]
    if kinds or not all(map(is_delta_net, mixers)):
        return f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers"
    if key := next((key for key in LONG_ROW_ATTENTION if getattr(config, key, None)), None):
        return f"its attention has {key}"
    if getattr(config, "alibi", False) or "position_ids" not in inspect.signature(model.forward).parameters:
        return "it takes no position ids"
    decoder = found if isinstance(found := model.get_decoder(), PreTrainedModel) else model
    if not (decoder._can_set_attn_implementation() and decoder._supports_flash_attn):  # flash attention takes no mask
        return "its attention is not plain causal attention behind transformers' interface"
    return None


def _rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def _position_table(model: PreTrainedModel, context: int) -> int | None:
    """Returns the longest row that a learned or fixed table of positions allows."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if (
            re.search(r"wpe|pos(ition)?s?_(embed|encod)|embed_positions", name)
            and context <= len(tensor) <= context + 2
        ):
            first = getattr(model.get_submodule(name.rpartition(".")[0]), "padding_idx", None)
            return context if first is None else min(context, len(tensor) - first - 1)
    return None


# ---- the description


class Family:
    """Describes one model, from its stock skeleton. `empty_model` keeps it as `model.family`."""

    def __init__(self, stock: PreTrainedModel, kept_stock: tuple[str, ...] = ()) -> None:
        """`kept_stock` names parts that a stored run left as they are, although a new run would not."""
        config, modules = stock.config.get_text_config(), dict(stock.named_modules())
        self.name: str = stock.config.model_type
        self.kept_stock = kept_stock

        # Modules, by path, that are neither quantised nor adapted.
        self.routers = list(routers(stock))
        self.indexers = [name for name in modules if name.endswith(".indexer")]  # they only choose: no gradient
        # Mamba's kernels and Gemma 3n take these layers' weights without calling them, which would skip an adapter.
        self.read_by_kernels = [
            f"{name}.{leaf}"
            for name, mixer in modules.items()
            for leaf in ("x_proj", "dt_proj", "out_proj")
            if hasattr(mixer, "conv1d") and hasattr(mixer, leaf)
            if not is_delta_net(mixer) or "delta net outputs" in kept_stock
        ]
        self.read_by_kernels += [name for name in modules if name.endswith("_coefs")]
        self.experts_a_token = next((k for key in TOP_K_KEYS if isinstance(k := getattr(config, key, None), int)), 8)

        # transformers' SDPA leaves a soft cap out.
        self.needs_eager = bool(getattr(config, "attn_logit_softcapping", None))

        self.context: int | None = getattr(config, "max_position_embeddings", None) or getattr(
            config, "max_seq_len", None
        )
        self.position_limit = _position_table(stock, self.context) if self.context else None
        # Beyond this length, RoPE's frequencies depend on the longest row of the call.
        self.rope_changes_after = min(
            (
                rope.get("original_max_position_embeddings") or self.context or 0
                if rope["rope_type"] == "longrope"
                else self.context or 0
                for rope in _rope_settings(config)
                if rope.get("rope_type") in ("longrope", "dynamic")
            ),
            default=math.inf,
        )
        self.reason = why_not_packed(stock)  # why rows are not packed
        self.batching: Batching = "padded" if self.reason else "packed"

    roles_of = staticmethod(roles_of)

    def keeps_stock(self, name: str) -> bool:
        """Whether the module of this name stays as transformers built it."""
        return any(f"{name}.".startswith(f"{path}.") for path in self.routers + self.indexers + self.read_by_kernels)

    def replaces_experts(self, stock: nn.Module) -> bool:
        """Whether our `Experts` takes this module's place."""
        if "irregular experts" in self.kept_stock:
            return has_plain_experts(stock)
        return expert_layout(stock) is not None

    def untie_head(self, head: Any, model: str) -> None:
        """Gives the head a weight of its own, since the files of `model` hold one although its config ties it."""
        if "tied head" in self.kept_stock:
            warn(f"{model} has a head of its own, which this run has ignored since it began. Start a new run.")
            return
        say(f"The config of {model} ties the head, but its files hold another one, which is used.")
        head.weight = nn.Parameter(head.weight.new_empty(head.weight.shape))

    def fall_back(self, batching: Batching, reason: str) -> None:
        """Takes a slower, exact way of batching rows, and says why."""
        self.batching, self.reason = batching, reason
        fallbacks.note(f"This {self.name} model {NOTICES[batching]}: {reason}.")

    def admit_rows(self, longest: int) -> None:
        """Refuses a row for which the model has no positions, and notes one that changes its RoPE."""
        if self.position_limit and longest > self.position_limit:
            raise UserError(
                f"A row has {longest:,} tokens, but this {self.name} model has only {self.position_limit:,} positions. "
                f"Use --max_length {self.position_limit}."
            )
        if longest > self.rope_changes_after and self.batching != "single":
            self.fall_back("single", f"beyond {self.rope_changes_after:,} tokens, its RoPE depends on the longest row")
