"""Constants of earlier releases, which today's code has no use for."""

import dataclasses

from common.flags import Flags, RunFlags

# The one layout of experts and of FP8 that the first release knew.
MATRICES = ("gate_up_proj", "down_proj")
SCALE = "_scale_inv"
SUPPORTED_LAYOUT = {"has_gate": True, "is_concatenated": True}
SUPPORTED_LAYOUT |= dict.fromkeys(("has_bias", "is_transposed", "has_post_expert_norm"), False)

STOCK_NAME = "apply_rotary_pos_emb"

# Lists of flags, which now have traits instead.
POSITIVE = " ".join(Flags().names_with("positive"))
NOT_NEGATIVE = """learning_rate seed eval_fraction weight_decay grad_clip lora_dropout lora_dim warmup_steps
    warmup_ratio num_warmup_steps router_aux_loss_coef devices"""
LATER_FREE = {"kernels", "micro_batch_tokens", "stall_minutes", "rewind_to", "eval_samples"}
FREE = {*Flags().names_with("free"), *(field.name for field in dataclasses.fields(RunFlags))} - LATER_FREE
RESOLVED = set(Flags().names_with("resolved"))
ROW_FLAGS = Flags().names_with("shapes_rows")
USE_SETTINGS = Flags().names_with("in_result")
PREFERENCE = ("chosen", "rejected")
