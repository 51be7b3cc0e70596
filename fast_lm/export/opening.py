"""Opens a result as a base model with what was trained on it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common.checkpoint.resume import Checkpoint
from common.checks import Finding, require_accepted
from common.console import say
from common.data.tokenizer import add_tokens, has_tokenizer, load_tokenizer, open_tokenizer, stop_tokens
from common.errors import UserError
from common.flags import Flags
from common.hints import hint
from common.hub import model_folder
from common.run.record import MODEL, has_recorded_model
from common.run.resolve import files_digest
from common.run.result import ResultFiles, base_of, find_result, is_stock, is_tuned_model
from fast_lm.export.merged import Merge
from fast_lm.export.peft_reader import Adapter, NotPlain
from fast_lm.export.stock_peft import MergedTensors, PeftLM
from fast_lm.model.build import empty_model
from fast_lm.model.load import load_weights
from fast_lm.model.new_tokens import train_new_rows
from fast_lm.model.packed_lm import PackedLM
from fast_lm.model.precision import set_precision
from fast_lm.model.probe import other_model
from fast_lm.model.trained_modules import TrainedModules
from fast_lm.ops.quantized import Quantization
from fast_lm.weights.reader import Weights
from fast_lm.weights.skeleton import load_config


class Loaded(NamedTuple):
    model: Any  # a PackedLM, or a PeftLM
    tokenizer: PreTrainedTokenizerFast
    flags: Flags
    active: Callable[[], AbstractContextManager[Any]] = nullcontext  # use the model inside it


@dataclass(kw_only=True)
class Result(ResultFiles):
    """A base model, which `flags` name, with `layers` on it. A full model is its own base, and has no layers."""

    folder: Any  # a Path; None for a base model
    layers: TrainedModules
    step: int | None = None
    needs_peft: bool = False  # then it has no layers of ours
    is_on_own_base: bool = True  # as far as we know: --model may name another

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        """The tokenizer and template that it was trained with."""
        if self.folder and has_tokenizer(self.folder):
            return open_tokenizer(self.folder, self.flags.trust_remote_code, load_config(self.flags))
        settings = self.record.get("settings", {})
        if not self.layers.chat_template:
            flags = copy.copy(self.flags)
            flags.chat_template = settings.get("chat_template")
            return load_tokenizer(
                flags, settings.get("prompt_format"), "instruction" if "trainable" in settings else "plain"
            )
        tokenizer = open_tokenizer(model_folder(self.flags.base), self.flags.trust_remote_code)
        tokenizer.chat_template = self.layers.chat_template
        add_tokens(tokenizer, self.layers.tokens, self.record.get("control_tokens"))
        return tokenizer

    @cached_property
    def stops(self) -> list[int]:
        return stop_tokens(self.flags.base, self.tokenizer)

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

    def merge(self, onto_quantized: bool = False) -> Merge:
        """Returns what training has made of each tensor of the base."""
        if onto_quantized and not self.layers.quantization:
            raise UserError("This result was not trained on a quantised base. Remove --onto_quantized.")
        if self.needs_peft:
            tensors = MergedTensors(self.folder, self.flags)
            return Merge(
                tensors, replace(self, layers=TrainedModules(in_full=list(tensors.fields))).skeleton(), self.flags
            )
        model = self.skeleton(self.layers.quantization if onto_quantized else None)
        return Merge(self.layers.tensors, model, self.flags, onto_quantized)

    def load(self, with_base: bool = False, quantized: bool = True) -> dict[str, Loaded]:
        """Loads the model as `tuned`, in the bits that it was trained in, and perhaps its `base`."""
        flags, layers = self.flags, self.layers
        tuned = Loaded(PeftLM(self.folder, flags) if self.needs_peft else self._model(quantized), self.tokenizer, flags)
        if not with_base:
            return {"tuned": tuned}
        if layers.loras and not (layers.in_full or layers.tokens or flags.rope_scaling):
            return {"tuned": tuned, "base": tuned._replace(active=tuned.model.adapters_off)}
        base_flags = copy.copy(flags)
        base = flags.base if layers.tensors or self.needs_peft else base_of(self)
        base_flags.model, base_flags.rope_scaling = base.name, None
        base_flags.found = replace(flags.found, base=base, added_tokens={})
        layers = TrainedModules(quantization=layers.quantization, chat_template=self.tokenizer.chat_template)
        untuned = Result(folder=None, record={}, flags=base_flags, layers=layers)
        return {"tuned": tuned, "base": untuned.load(False, quantized)["tuned"]}

    def _model(self, quantized: bool) -> PackedLM:
        flags = self.flags
        if self.layers.own:
            message = f"This result holds {self.layers.own[0]}, which only its own recipe can run. Use that recipe."
            require_accepted([Finding("lost_module", message)], flags.accept)
        lm = self.skeleton(self.layers.quantization if quantized else None).requires_grad_(False)
        set_precision(lm, flags.compute_dtype)
        model = PackedLM(lm, flags.compute_dtype).eval()
        load_weights(lm, flags, together=False)
        model.check(together=False)
        if self.folder and self.is_on_own_base and (quantized or not self.layers.quantization) and not self.layers.own:
            require_accepted(other_model(model, self.folder), flags.accept)
        return model


def open_result(name: str, exact: bool = False, **given: Any) -> Result:
    """Reads all but the base's weights. `given` are flags that win over the recorded ones, such as `model`."""
    files = find_result(name, exact, **given)
    result = Result(
        folder=files.folder, record=files.record, flags=files.flags, is_in_run=files.is_in_run, layers=TrainedModules()
    )
    if files.is_checkpoint:
        result.step = Checkpoint(files.folder).step
    if given.get("model") and MODEL in files.record.get("identity", {}):
        result.is_on_own_base = has_recorded_model(files.record, files.flags.base, files.flags.cache)
    if files.is_draft and is_tuned_model(files.flags.model):  # `chat` talks to its target
        target = open_result(files.flags.model, trust_remote_code=files.flags.trust_remote_code or None)
        result.flags, result.layers = target.flags, target.layers
    elif not files.is_draft:
        try:
            result.layers = _layers_of(files)
        except NotPlain:
            result.needs_peft = True
    return result


def _layers_of(files: ResultFiles) -> TrainedModules:
    """Returns what a checkpoint or an adapter puts on its base."""
    if not (files.is_checkpoint or files.is_adapter):
        return TrainedModules()
    layers = TrainedModules()
    if is_stock(files.record):
        say("This adapter was trained on a stock model. Here its base is not quantised, whatever that one was.")
    elif files.record.get("layers"):
        layers = TrainedModules.from_json(files.record["layers"])
    layers.tokens, layers.chat_template = files.tokens_and_template
    if files.is_adapter:
        adapter = Adapter(files.folder, Weights(files.flags), list(files.flags.found.added_tokens))
        layers.loras = adapter.loras
        layers.in_full = adapter.in_full
        layers.tensors = adapter
        layers.own = adapter.own
    else:
        layers.tensors = checkpoint = Checkpoint(files.folder)
        base = Weights(files.flags).shapes  # the recipe may have changed further weights as it ran
        layers.in_full += [name for name in checkpoint.fields if name in base and name not in layers.in_full]
    return layers


def open_target(flags: Flags) -> Result:
    """Opens a draft's --model, which may be a run with its adapter."""
    files = flags.found.target
    if files is None:
        return Result(folder=None, record={}, flags=flags, layers=TrainedModules())
    layers = _layers_of(files)
    if layers.tokens:
        raise UserError(f"{flags.model} has new tokens. Give its merged model instead: {hint('merge', flags.model)}")
    return Result(folder=files.folder, record=files.record, flags=flags, layers=layers)


def initial_layers(flags: Flags) -> TrainedModules:
    """Returns what --init_adapter has trained."""
    adapter = flags.found.initial_adapter
    assert adapter
    layers = _layers_of(adapter.files) if adapter.files else TrainedModules.from_json(flags.found.record["layers"])
    if not layers.loras:
        raise UserError(f"{flags.init_adapter} has no adapter. To train a full model further, give it as --model.")
    return layers
