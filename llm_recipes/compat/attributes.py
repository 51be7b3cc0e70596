"""The attributes that classes had in earlier releases. `released.attributes` marks their places."""

import importlib
import operator
from typing import Any

from common.flags import TuningFlags

FINDINGS = "layer_rules reading is_resumed asked_checkpoint model_result added_tokens auto_dtype may_use_fp16".split()


def _alias(path: str) -> property:
    def assign(instance: Any, value: Any) -> None:
        owner, _, name = path.rpartition(".")
        setattr(getattr(instance, owner) if owner else instance, name, value)

    return property(operator.attrgetter(path), assign)


def common_flag(self: Any, name: str) -> Any:
    return getattr(self, name) if is_common(self, name) else TuningFlags.__dataclass_fields__[name].default


def is_common(self: Any, name: str) -> bool:
    is_own = hasattr(self, "found") and name in self.found.own_flags
    return name in self.__dataclass_fields__ and not is_own


def _first_stage(self: Any) -> Any:
    return self.found.first_stage and importlib.import_module("fast_lm.export.opening").first_stage_layers(self)


def _set_first_stage(self: Any, layers: Any) -> None:
    origin = importlib.import_module("common.run.origin")
    self.found.first_stage = layers and origin.FirstStage(layers.tokens, layers.chat_template, layers=layers)


def _shared(self: Any) -> Any:
    return importlib.import_module("fast_lm.ops.prefixes").shared_prefixes_of(self)


def _sampler_fullest(self: Any, world_size: int) -> int:
    return self.max_tokens(world_size)


def _data_fullest(self: Any, rows: int, max_length: int) -> int:
    return self.max_tokens(rows, max_length)


def _check_head(self: Any) -> None:
    self.check(together=False)


def _factors(self: Any, name: str) -> list[str]:
    prefix = f"{name.removesuffix('weight')}lora_" if name.endswith(".weight") else f"{name}_lora_"
    return [prefix + letter for letter in "AB" if prefix + letter in self.fields]


def _update(self: Any, name: str, expert: int | None, base: Any, as_stored: bool = True) -> Any:
    path, skeleton = name.rpartition(".")[0], self.weights.skeleton
    weights = skeleton.state_dict(keep_vars=True) if self.whole else {}
    tied = [other for other in self.whole if weights[other] is weights.get(name)]
    base = self.read(name if name in tied else tied[0]) if tied else base
    if not (factors := _factors(self, name)):
        return base
    down, up = (self.read(key) if expert is None else self.tensors[key][expert] for key in factors)
    module = skeleton.get_submodule(path)
    transposed = getattr(module, "is_transposed", as_stored and type(module).__name__ == "Conv1D")
    return importlib.import_module("fast_lm.export.adapter").merge_lora(
        base, down, up, self.loras[path].scale, transposed
    )


ATTRIBUTES: dict[str, dict[str, Any]] = {
    "Adapter": {"factors": _factors, "update": _update},
    "Batch": {"weight": _alias("loss_weight"), "trained": _alias("label_positions"), "shared": property(_shared)},
    "BatchSampler": {"fullest": _sampler_fullest},
    "Data": {"fullest": _data_fullest},
    "Flags": {
        "first_stage": property(_first_stage, _set_first_stage),
        "memory_advice": "use more GPUs, LoRA, or ZeRO-3 with offload (see --help)",
        **{name: _alias(f"found.{name}") for name in FINDINGS},
    },
    "ModelFlags": {"common_flag": common_flag, "is_common": is_common},
    "PackedLM": {"head_checked": _alias("checked"), "check_head": _check_head},
    "RowBounds": {"offsets": _alias("cu_seqlens")},
}
