"""What a run has put on its base model, as plain data: for its record, its checkpoints and a second stage."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common.errors import UserError
from common.files import digest
from common.flags import Flags
from fast_lm.model.build import codec_of, owner_of
from fast_lm.model.linear import Lora, is_adapter
from fast_lm.model.lora import adaptable
from fast_lm.model.new_tokens import vocabulary_layers
from fast_lm.model.own import freeze_base, is_own
from fast_lm.ops.quantized import Quantization


class TrainedTensors(Protocol):
    """Trained weights under their names in our model: a checkpoint, or a peft adapter."""

    fields: dict[str, list[str]]

    def read(self, name: str, field: str = "weight", rows: range | None = None) -> Tensor: ...


@dataclass
class TrainedModules:
    """The adapters, the weights that are trained in full, the new tokens, and how the base was held."""

    loras: dict[str, Lora] = field(default_factory=dict)
    in_full: list[str] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)
    quantization: Quantization | None = None
    chat_template: Any = None
    tensors: TrainedTensors | None = None  # what `load_weights` puts into them
    fingerprint: list[str] | None = None  # of those
    own: list[str] = field(default_factory=list)  # the tensors of a recipe's own modules

    @staticmethod
    def of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, flags: Flags) -> "TrainedModules":
        return TrainedModules(
            {name: module.lora for name, module in adaptable(model).items() if module.lora},
            [name for name, weight in model.named_parameters() if weight.requires_grad and not is_adapter(name)],
            tokenizer.convert_ids_to_tokens(list(flags.found.added_tokens)),
            model.base_quantization,
            tokenizer.chat_template,
            own=[name for name in model.state_dict() if is_own(model, name)],
        )

    def as_json(self) -> dict[str, Any]:
        by_settings: dict[Lora, list[str]] = {}
        for name, lora in self.loras.items():
            by_settings.setdefault(lora, []).append(name)
        loras = [[vars(lora), " ".join(names)] for lora, names in by_settings.items()]
        plain = {"whole": " ".join(self.in_full), "tokens": self.tokens, "chat_template": self.chat_template}
        quantization = self.quantization and dataclasses.asdict(self.quantization)
        shapes = {name: (lora.rank, lora.scale, lora.gaussian) for name, lora in self.loras.items()}
        fingerprint = digest([shapes, self.in_full, quantization])  # a run resumes only with the same
        return {"loras": loras, "quantization": quantization, **plain, "fingerprint": fingerprint, "own": self.own}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "TrainedModules":
        loras = {name: Lora(**settings) for settings, names in stored["loras"] for name in names.split()}
        quantization = stored["quantization"] and Quantization(**stored["quantization"])
        own = stored.get("own", [])
        return TrainedModules(
            loras, stored["whole"].split(), stored["tokens"], quantization, stored["chat_template"], own=own
        )

    def apply(self, model: PreTrainedModel, dropout: float | None = None) -> None:
        """Gives an `empty_model` these adapters, and has it train them and these weights alone."""
        embedding, head = vocabulary_layers(model)
        names = dict(model.named_parameters(remove_duplicate=False))
        in_full = [name for name in self.in_full if name not in self.own and name not in dict(model.named_buffers())]
        if unknown := sorted((self.loras.keys() - adaptable(model).keys()) | (set(in_full) - names.keys())):
            raise UserError(f"The base model has no {unknown[0]}. Give --model the one that this was trained from.")
        if head.weight is embedding.weight and sum(names[name] is head.weight for name in in_full) > 1:
            head.weight = nn.Parameter(head.weight.data.clone())  # stock peft trains the two apart
            head.is_untied = True
        freeze_base(model)
        for name, lora in self.loras.items():
            model.get_submodule(name).add_lora(lora if dropout is None else dataclasses.replace(lora, dropout=dropout))
        for module, leaf in (owner_of(model, name) for name in in_full):
            if codec_of(module, leaf):
                module.set_codec(leaf, None)
            getattr(module, leaf).requires_grad_(True)
        model.trained_tensors = self.tensors
