"""What a run has put on its base model, as plain data: for its record, its checkpoints and a second stage."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common.console import say, warn
from common.errors import UserError
from common.flags import Flags
from common.model.build import codec_of, owner_of
from common.model.linear import Lora
from common.model.lora import adaptable, add_lora, is_adapter
from common.model.new_tokens import vocabulary_layers
from common.ops.quantized import Quantization

TARGET_FLAGS = """lora_targets trainable lora_module_name lora_experts lora_query lora_key lora_value lora_projection
    lora_mlp lora_head""".split()
LORA_FLAGS = {"rank": {"lora_r", "lora_rank", "lora_dim"}, "alpha": {"lora_alpha"}, "rslora": {"use_rslora"}}


class TrainedTensors(Protocol):
    """Trained weights under their names in our model: a checkpoint, or a peft adapter."""

    fields: dict[str, list[str]]

    def read(self, name: str, field: str = "weight", rows: range | None = None) -> Tensor: ...


@dataclass
class Layers:
    """The adapters, the weights that are trained in full, the new tokens, and how the base was held."""

    loras: dict[str, Lora] = field(default_factory=dict)
    whole: list[str] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)
    quantization: Quantization | None = None
    chat_template: Any = None
    tensors: TrainedTensors | None = None  # what `load_weights` puts into them
    fingerprint: list[str] | None = None  # of those

    @staticmethod
    def of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, flags: Flags) -> "Layers":
        return Layers(
            {name: module.lora for name, module in adaptable(model).items() if module.lora},
            [name for name, weight in model.named_parameters() if weight.requires_grad and not is_adapter(name)],
            tokenizer.convert_ids_to_tokens(list(flags.added_tokens)),
            model.base_quantization,
            tokenizer.chat_template,
        )

    def as_json(self) -> dict[str, Any]:
        by_settings: dict[Lora, list[str]] = {}
        for name, lora in self.loras.items():
            by_settings.setdefault(lora, []).append(name)
        loras = [[vars(lora), " ".join(names)] for lora, names in by_settings.items()]
        plain = {"whole": " ".join(self.whole), "tokens": self.tokens, "chat_template": self.chat_template}
        return {"loras": loras, "quantization": self.quantization and dataclasses.asdict(self.quantization), **plain}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Layers":
        loras = {name: Lora(**settings) for settings, names in stored["loras"] for name in names.split()}
        quantization = stored["quantization"] and Quantization(**stored["quantization"])
        return Layers(loras, stored["whole"].split(), stored["tokens"], quantization, stored["chat_template"])

    def apply(self, model: PreTrainedModel, dropout: float | None = None) -> None:
        """Gives an `empty_model` these adapters, and has it train them and these weights alone."""
        embedding, head = vocabulary_layers(model)
        names = dict(model.named_parameters(remove_duplicate=False))
        if unknown := sorted((self.loras.keys() - adaptable(model).keys()) | (set(self.whole) - names.keys())):
            raise UserError(f"The base model has no {unknown[0]}. Give --model the one that this was trained from.")
        if head.weight is embedding.weight and sum(names[name] is head.weight for name in self.whole) > 1:
            head.weight = nn.Parameter(head.weight.data.clone())  # stock peft trains the two apart
            head.is_untied = True
        model.requires_grad_(False)
        for name, lora in self.loras.items():
            model.get_submodule(name).add_lora(lora if dropout is None else dataclasses.replace(lora, dropout=dropout))
        for module, leaf in (owner_of(model, name) for name in self.whole):
            if codec_of(module, leaf):
                module.set_codec(leaf, None)
            getattr(module, leaf).requires_grad_(True)
        model.trained_tensors = self.tensors


def adapt(model: PreTrainedModel, flags: Flags, targets: list[str], lora: Lora) -> None:
    """Adds new adapters to the targets; or those of --init_adapter, which no given flag may contradict."""
    lora, first = dataclasses.replace(lora, rslora=flags.common_flag("use_rslora")), flags.first_stage
    if not first:
        return add_lora(model, targets, lora)
    for setting, names in LORA_FLAGS.items():
        has = {getattr(own, setting) for own in first.loras.values()}
        if (given := flags.given & names) and getattr(lora, setting) not in has:
            raise UserError(f"--init_adapter has {setting} {min(has)}, which cannot change. Remove --{min(given)}.")
    if (given := flags.given.intersection(TARGET_FLAGS)) and (others := set(targets) ^ first.loras.keys()):
        raise UserError(f"--{min(given)} and --init_adapter disagree on {min(others)}. Remove the first.")
    no_whole = getattr(flags, "only_optimize_lora", False) or getattr(flags, "modules_to_save", "").lower() == "none"
    if first.whole and no_whole:
        raise UserError(
            f"--init_adapter also trains {first.whole[0]}, which cannot be left out. Remove --modules_to_save none or "
            "--only_optimize_lora; or merge it, and give that as --model."
        )
    if first.quantization and first.quantization != model.base_quantization:
        warn(f"--init_adapter was trained on a base in {first.quantization.bits} bits, which this run holds otherwise.")
    first.apply(model, lora.dropout)
    say(f"Going on with the {len(first.loras):,} adapters of {flags.common_flag('init_adapter')}")


def warn_of_whole_modules(model: PreTrainedModel, fix: str) -> None:
    """Warns if most of what a LoRA run trains lies outside its adapters."""
    sizes = {name: weight.numel() for name, weight in model.named_parameters() if weight.requires_grad}
    total, adapters = sum(sizes.values()), sum(size for name, size in sizes.items() if is_adapter(name))
    if total > 2 * adapters:
        say(f"This run trains {total:,} parameters, of which the adapters are only {adapters:,}. {fix}")
