"""Holds peft's and transformers' configs against what our layers can do. An option that they lack is refused."""

import dataclasses
from typing import TYPE_CHECKING, NoReturn

from transformers import BitsAndBytesConfig

from common.errors import UserError
from common.flags import Flags
from fast_lm.ops.quantized import Quantization

if TYPE_CHECKING:
    from peft import LoraConfig

LORA_OPTIONS = """r lora_alpha lora_dropout use_rslora rank_pattern alpha_pattern init_lora_weights target_modules
    target_parameters exclude_modules layers_to_transform layers_pattern modules_to_save""".split()
# These follow from the model, or only describe the adapter.
LORA_FACTS = "task_type fan_in_fan_out ensure_weight_tying base_model_name_or_path revision peft_version".split()
BNB_OPTIONS = "load_in_4bit load_in_8bit bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype".split()


def lacks(option: str) -> NoReturn:
    raise UserError(
        f"fast_lm has no {option}. Stock peft and bitsandbytes have: start from `llm-recipes new coder_sft NAME "
        "--edit stock`, or the same of qlora_moe."
    )


def check_lora_options(config: "LoraConfig") -> None:
    from peft import LoraConfig

    if type(config) is not LoraConfig:
        lacks(type(config).__name__)
    plain = LoraConfig()
    for name in (field.name for field in dataclasses.fields(plain)):
        if name not in LORA_OPTIONS + LORA_FACTS and getattr(config, name) != getattr(plain, name):
            lacks(f"{name}={getattr(config, name)!r}")
    if config.init_lora_weights not in (True, "gaussian"):
        lacks(f"init_lora_weights={config.init_lora_weights!r}")
    if config.task_type not in (None, "CAUSAL_LM"):
        lacks(f"task_type={config.task_type}")


def read_quantization(config: BitsAndBytesConfig | Quantization | None, flags: Flags) -> Quantization | None:
    """Returns how to hold the base weights. Our 8 bits have one scale a row, and keep no outliers apart."""
    if config is None or isinstance(config, Quantization):
        return config
    if not isinstance(config, BitsAndBytesConfig):
        lacks(type(config).__name__)
    for name, plain in vars(BitsAndBytesConfig()).items():
        if name.lstrip("_") not in BNB_OPTIONS and getattr(config, name) != plain:
            lacks(f"{name}={getattr(config, name)!r}")
    if not (config.load_in_4bit or config.load_in_8bit):
        return None
    if config.bnb_4bit_quant_type not in ("nf4", "fp4"):
        raise UserError(f"bnb_4bit_quant_type is {config.bnb_4bit_quant_type!r}; it must be 'nf4' or 'fp4'.")
    if config.load_in_4bit and config.bnb_4bit_compute_dtype != flags.compute_dtype:
        lacks(f"bnb_4bit_compute_dtype={config.bnb_4bit_compute_dtype} in a run whose --dtype is {flags.compute_dtype}")
    return Quantization(4 if config.load_in_4bit else 8, config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant)
