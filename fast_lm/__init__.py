"""The model library: transformers' models with faster and leaner layers, their memory plan and their exports. A recipe
can do without it. Only the names in a package's `__all__` are public."""

from fast_lm.adapters import add_adapters
from fast_lm.inference.sampling import AnswerSampler
from fast_lm.model.build import count_experts, empty_model
from fast_lm.model.frozen import load_teacher
from fast_lm.model.lora import find_targets
from fast_lm.ops.recompute import once
from fast_lm.trainable import FastLM

__all__ = ["FastLM", "add_adapters", "count_experts", "empty_model", "find_targets", "load_teacher", "once"]
__all__ += ["AnswerSampler"]
