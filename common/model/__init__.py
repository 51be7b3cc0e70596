"""transformers' model with our layers in it: building it, adapting it, loading it and calling it on a micro-batch."""

from common.model.blocks import make_blocks_lean
from common.model.build import blocks_of, empty_model
from common.model.experts import Experts, expert_ranges
from common.model.family import is_stock_experts, roles_of, routers
from common.model.frozen import load_teacher
from common.model.layers import adapt, warn_of_whole_modules
from common.model.linear import Lora
from common.model.load import load_weights
from common.model.lora import adaptable, add_lora, block_linears, ends_with, is_adapter, match_modules, routed_experts
from common.model.packed_lm import PackedLM
from common.model.precision import set_precision
from common.model.untrained import warn_of_untrained_stop
from common.ops.quantized import Quantization

__all__ = [
    "Quantization",
    "Experts",
    "Lora",
    "PackedLM",
    "adapt",
    "adaptable",
    "add_lora",
    "block_linears",
    "blocks_of",
    "empty_model",
    "ends_with",
    "expert_ranges",
    "is_adapter",
    "is_stock_experts",
    "load_teacher",
    "load_weights",
    "make_blocks_lean",
    "match_modules",
    "roles_of",
    "routed_experts",
    "routers",
    "set_precision",
    "warn_of_untrained_stop",
    "warn_of_whole_modules",
]
