"""Opens a result as a base model with what was trained on it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common import released
from common.checkpoint.resume import MANIFEST, Checkpoint
from common.console import say, warn
from common.data.tokenizer import add_tokens, has_tokenizer, load_tokenizer, open_tokenizer, stop_tokens
from common.errors import UserError
from common.flags import Flags
from common.hints import hint
from common.hub import model_folder
from common.run.origin import files_digest, inherit_prompt
from common.run.result import ResultFiles, base_of, find_result, is_stock
from fast_lm.export.peft_reader import Adapter
from fast_lm.model.build import empty_model
from fast_lm.model.layers import Layers
from fast_lm.model.load import load_weights
from fast_lm.model.new_tokens import train_new_rows
from fast_lm.model.packed_lm import PackedLM
from fast_lm.model.precision import set_precision
from fast_lm.ops.quantized import Quantization
from fast_lm.weights.reader import Weights
from fast_lm.weights.skeleton import load_config


class Loaded(NamedTuple):
    model: PackedLM
    tokenizer: PreTrainedTokenizerFast
    flags: Flags
    active: Callable[[], AbstractContextManager[Any]] = nullcontext  # use the model inside it


@dataclass
class Result:
    """A base model, which `flags` name, with `layers` on it. A whole model is its own base, and has no layers."""

    folder: Any  # a Path; None for a base model
    record: dict[str, Any]  # of its run or its export; empty for a stranger's
    flags: Flags
    layers: Layers
    step: int | None = None

    @property
    def is_draft(self) -> bool:
        return "draft" in self.record.get("identity", {})

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        """The tokenizer and template that it was trained with."""
        if self.folder and has_tokenizer(str(self.folder)):
            return open_tokenizer(self.folder, self.flags.trust_remote_code, load_config(self.flags))
        settings = self.record.get("settings", {})
        if not self.layers.chat_template:
            flags = replace(self.flags, chat_template=settings.get("chat_template"))
            return load_tokenizer(
                flags, settings.get("prompt_format"), "instruction" if "trainable" in settings else "plain"
            )
        tokenizer = open_tokenizer(model_folder(self.flags.model), self.flags.trust_remote_code)
        tokenizer.chat_template = self.layers.chat_template
        add_tokens(copy.copy(self.flags), tokenizer, self.layers.tokens)
        return tokenizer

    @cached_property
    def stops(self) -> list[int]:
        return stop_tokens(self.flags.model, self.tokenizer)

    @cached_property
    def fingerprint(self) -> list[Any]:
        """What the layers add to the base model's fingerprint."""
        files = files_digest(self.folder) if self.layers.tensors else []
        quantization = self.layers.quantization
        return [*files, vars(quantization)] if quantization else [*files]

    def skeleton(self, quantization: Quantization | None = None) -> PreTrainedModel:
        """Returns the empty model as it was trained."""
        lm = empty_model(self.flags, quantization)
        self.layers.apply(lm)
        train_new_rows(lm)
        return lm

    def load(self, with_base: bool = False, quantized: bool = True) -> dict[str, Loaded]:
        """Loads the model as `tuned`, in the bits that it was trained in, and perhaps its `base`."""
        flags = self.flags
        if self.layers.own:
            warn(f"this result has modules of its recipe's own, such as {self.layers.own[0]}, which are not run here.")
        lm = self.skeleton(self.layers.quantization if quantized else None).requires_grad_(False)
        set_precision(lm, flags.compute_dtype)
        tuned = Loaded(PackedLM(lm, flags.compute_dtype).eval(), self.tokenizer, flags)
        load_weights(lm, flags, together=False)
        tuned.model.check(together=False)
        if not with_base:
            return {"tuned": tuned}
        if self.layers.loras and not (self.layers.whole or self.layers.tokens):
            return {"tuned": tuned, "base": tuned._replace(active=tuned.model.adapters_off)}
        base = replace(flags, model=flags.model if self.layers.tensors else base_of(self.record, self.folder, flags))
        base.found.layer_rules = flags.found.layer_rules
        layers = Layers(quantization=self.layers.quantization, chat_template=self.tokenizer.chat_template)
        return {"tuned": tuned, "base": Result(None, {}, base, layers).load(False, quantized)["tuned"]}


def open_result(name: str, exact: bool = False, **given: Any) -> Result:
    """Reads all but the base's weights. `given` are flags that win over the recorded ones, such as `model`."""
    files = find_result(name, exact, **given)
    step = Checkpoint(files.folder).step if files.is_checkpoint else None
    if files.is_draft:
        return replace(open_model(files.flags), folder=files.folder, record=files.record, step=step)
    layers = _layers_of(files) if files.is_checkpoint or files.is_adapter else Layers()
    return Result(files.folder, files.record, files.flags, layers, step)


def _layers_of(files: ResultFiles) -> Layers:
    """Returns what a checkpoint or an adapter puts on its base, and notes its new tokens in its flags."""
    checkpoint = Checkpoint(files.folder) if files.is_checkpoint else None
    layers = _recorded_layers(files.record, checkpoint)
    layers.tensors = checkpoint
    layers.tokens, layers.chat_template = files.tokens_and_template()
    flags = files.flags
    add_tokens(flags, open_tokenizer(model_folder(flags.model), flags.trust_remote_code), layers.tokens)
    if files.is_adapter:
        adapter = Adapter(files.folder, Weights(flags), list(flags.found.added_tokens))
        layers.loras = adapter.loras
        layers.whole = adapter.whole
        layers.tensors = adapter
        layers.own = adapter.own
    elif checkpoint:  # the recipe may have changed further weights as it ran
        base = Weights(flags).shapes
        layers.whole += [name for name in checkpoint.fields if name in base and name not in layers.whole]
    return layers


def _recorded_layers(record: dict[str, Any], checkpoint: Checkpoint | None) -> Layers:
    if is_stock(record):
        say("This adapter was trained on a stock model. Here its base is not quantised, whatever that one was.")
    if not record or is_stock(record):
        return Layers()
    if record.get("layers"):
        return Layers.from_json(record["layers"])
    return released.load("layers").unrecorded_layers(record.get("settings", {}), checkpoint)


def open_model(flags: Flags) -> Result:
    """Opens --model, which may be a result. The flags then name its base."""
    folder = Path(flags.model).expanduser()
    if not any((folder / name).exists() for name in ("run.json", MANIFEST, "adapter_config.json")):
        return Result(None, {}, flags, Layers())
    result = open_result(flags.model, trust_remote_code=flags.trust_remote_code or None, dry_run=flags.dry_run)
    if result.layers.tokens:
        raise UserError(f"{flags.model} has new tokens. Give its merged model instead: {hint('merge', flags.model)}")
    flags.model = result.flags.model
    flags.found.layer_rules = result.flags.found.layer_rules
    flags.found.model_result = str(folder.resolve())
    inherit_prompt(flags, vars(result.flags))
    return replace(result, flags=flags)


def first_stage_layers(flags: Flags) -> Layers:
    """Returns what --init_adapter has trained. It is read once."""
    stage = flags.found.first_stage
    if not isinstance(stage.layers, Layers):
        stage.layers = _layers_of(stage.files) if stage.files else Layers.from_json(stage.layers)
    if not stage.layers.loras:
        raise UserError(f"{flags.init_adapter} has no adapter. To train a whole model further, give it as --model.")
    return stage.layers
