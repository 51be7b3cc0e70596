"""What a user names as a result: a run, finished or not, a checkpoint, an exported folder, or a peft adapter."""

import contextlib
import copy
import io
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common.checkpoint.resume import MANIFEST, Checkpoint, checkpoint_folders, damaged_file
from common.console import say, warn
from common.data.tokenizer import add_tokens, has_tokenizer, load_tokenizer, open_tokenizer, stop_tokens
from common.errors import UserError
from common.export.model_card import public_name
from common.export.peft_reader import Adapter
from common.files import file_digest, read_json
from common.flags import Flags
from common.hints import hint
from common.model.build import empty_model
from common.model.layers import Layers
from common.model.linear import Lora
from common.model.load import load_weights
from common.model.new_tokens import train_new_rows
from common.model.packed_lm import PackedLM
from common.model.precision import set_precision
from common.ops.quantized import Quantization
from common.run.record import read_record
from common.weights.hub import load_config, model_fingerprint, model_folder, pin_revision
from common.weights.reader import Weights

EXPORT_RECORD = "llm_recipes.json"
# The settings that say how to use a result. An export carries them.
USE_SETTINGS = """dtype system_prompt chat_template_kwargs prompt_field response_field text_field split_text max_length
    train_on keep_control_tokens""".split()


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
        files, quantization = _files_digest(self.folder) if self.layers.tensors else [], self.layers.quantization
        return [*files, vars(quantization)] if quantization else [*files]

    def skeleton(self, quantization: Quantization | None = None) -> PreTrainedModel:
        """Returns the empty model as it was trained."""
        lm = empty_model(self.flags, quantization)
        self.layers.apply(lm)
        train_new_rows(lm)
        return lm

    def load(self, with_base: bool = False, quantized: bool = True) -> dict[str, Loaded]:
        """Loads the model as `tuned`, in the bits that it was trained in, and perhaps its `base`."""
        flags, lm = self.flags, self.skeleton(self.layers.quantization if quantized else None).requires_grad_(False)
        set_precision(lm, flags.compute_dtype)
        tuned = Loaded(PackedLM(lm, flags.compute_dtype).eval(), self.tokenizer, flags)
        load_weights(lm, flags, together=False)
        tuned.model.check(together=False)
        if not with_base:
            return {"tuned": tuned}
        if self.layers.loras and not (self.layers.whole or self.layers.tokens):
            return {"tuned": tuned, "base": tuned._replace(active=tuned.model.adapters_off)}
        base = replace(flags, model=flags.model if self.layers.tensors else _base_of(self.record, self.folder, flags))
        base.layer_rules = flags.layer_rules
        layers = Layers(quantization=self.layers.quantization, chat_template=self.tokenizer.chat_template)
        return {"tuned": tuned, "base": Result(None, {}, base, layers).load(False, quantized)["tuned"]}


def _files_digest(folder: Path) -> list[str]:
    """Returns the checksums of an adapter, or of a checkpoint's list of checksums."""
    return list(map(file_digest, sorted(folder.glob("adapter_*")) or [folder / MANIFEST]))


def locate(name: str, exact: bool = False) -> Path:
    """Returns the folder with the weights. `exact` prefers a run's fp32 checkpoint to its merged `final/`."""
    folder = Path(name).expanduser()
    if not folder.exists() and re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", name) and not folder.parent.exists():
        try:
            folder = Path(
                snapshot_download(
                    name,
                    allow_patterns=[
                        "adapter_*",
                        "*.json",
                        "*.jinja",
                        "*.model",
                        "model*.safetensors",
                        "pytorch_model*.bin",
                    ],
                )
            )
        except Exception as error:  # the hub client has no common base for its errors
            raise UserError(f"{name} is no folder, and the hub says: {str(error).splitlines()[0][:200]}") from None
    folder = folder.parent if folder.name == "final" and (folder.parent / "run.json").exists() else folder
    if name and (folder / "run.json").exists():
        final, checkpoints = folder / "final", checkpoint_folders(folder)
        if final.exists():
            step = (folder / "completed").read_text().strip() if (folder / "completed").exists() else ""
            wants_more = exact and not (final / "adapter_config.json").exists()
            return checkpoints.get(int(step), final) if wants_more and step.isdigit() else final
        if not checkpoints:
            raise UserError(f"{folder} has no checkpoint yet. Wait for the first, or lower --save_steps.")
        say(f"{folder} is not finished, so this is its newest checkpoint, of step {max(checkpoints)}.")
        return checkpoints[max(checkpoints)]
    if name and any((folder / file).exists() for file in (MANIFEST, "adapter_config.json", "config.json")):
        return folder
    raise UserError(f"'{name}' is not a run folder, a checkpoint, an adapter or a model. Name one, such as runs/NAME.")


def _base_of(record: dict[str, Any], folder: Path, flags: Flags) -> str:
    """Returns where the base model is, and checks that it has not changed."""
    stated = read_json(path) if (path := folder / "adapter_config.json").exists() else {}
    fingerprint = record.get("identity", {}).get("model (fingerprint)")
    base = (
        stated.get("base_model_name_or_path") or record.get("model_folder") or record.get("settings", {}).get("model")
    )
    if fingerprint and "id" not in record and (place := flags.cache / "bases" / fingerprint).exists():
        base = place.read_text()  # an export names no local path
    if not base:
        raise UserError(f"{folder} does not name its base model. Give it with --model, or leave out --base.")
    if not Path(base).expanduser().is_dir():
        pin_revision(base, record.get("model_commit") or stated.get("revision"))
    if fingerprint and not flags.dry_run and model_fingerprint(base) != fingerprint:
        raise UserError(
            f"{base} has changed since this run. To use it all the same, give it as --model (MODEL= in make)."
        )
    return str(base)


def _layers_of_first_release(settings: dict[str, Any], checkpoint: Checkpoint | None) -> Layers:
    """Derives what a run that did not record its layers has trained."""
    layers = Layers(quantization=Quantization() if "lora_experts" in settings else None)
    if settings.get("bits", 16) < 16:
        layers.quantization = Quantization(settings["bits"], settings["quant_type"], settings["double_quant"])
    rank = settings.get("lora_r") or settings.get("lora_rank") or settings.get("lora_dim")
    for name in checkpoint.fields if checkpoint else ():
        if checkpoint and name.endswith("lora_B"):
            if checkpoint.read(name, rows=range(1)).shape[-1] != rank:
                raise UserError(
                    f"{checkpoint.folder} does not record its adapters' scale. Run its command again first."
                )
            layers.loras[name.rpartition(".")[0]] = Lora(int(rank or 0), settings["lora_alpha"])
        elif not name.endswith("lora_A"):
            layers.whole.append(name)
    return layers


def open_result(name: str, exact: bool = False, **given: Any) -> Result:
    """Reads all but the base's weights. `given` are flags that win over the recorded ones, such as `model`."""
    folder, given = locate(name, exact), {key: value for key, value in given.items() if value is not None}
    is_checkpoint, is_adapter = (folder / MANIFEST).exists(), (folder / "adapter_config.json").exists()
    if is_checkpoint or re.fullmatch(r"final(-\d+_*)?", folder.name):
        record = next(filter(None, map(read_record, folder.resolve().parents[:2])), {})
    else:
        record = read_json(folder / EXPORT_RECORD) if (folder / EXPORT_RECORD).exists() else {}
    if is_checkpoint and (
        problem := f"has a damaged {bad}"
        if (bad := damaged_file(folder))
        else not record and "lacks the run.json beside it"
    ):
        raise UserError(f"{folder} {problem}. Restore that file, or name another checkpoint.")
    settings = record.get("settings", {})
    own = USE_SETTINGS + ["trust_remote_code", "cache_dir"] * (
        "id" in record
    )  # never from a folder that may be a download
    flags = Flags(**{key: settings[key] for key in own if key in settings} | given)
    flags.layer_rules = record.get("layer_rules", 1 if record else flags.layer_rules)
    checkpoint = Checkpoint(folder) if is_checkpoint else None
    result = Result(folder, record, flags, Layers(), checkpoint.step if checkpoint else None)
    if not (is_checkpoint or is_adapter or result.is_draft):
        flags.model = str(folder)
        record |= {"model_folder": given["model"], "identity": {}} if "model" in given else {}
        return result
    if result.is_draft and (tuned := given.get("model") or record.get("target")):
        flags.model = tuned
        return replace(open_model(flags), folder=folder, record=record, step=result.step)
    flags.model = given.get("model") or _base_of(record, folder, flags)
    if result.is_draft:
        return result
    layers = (
        Layers.from_json(record["layers"]) if record.get("layers") else _layers_of_first_release(settings, checkpoint)
    )
    result.layers, layers.tensors = layers, checkpoint
    tokenizer = open_tokenizer(model_folder(flags.model), flags.trust_remote_code)
    if is_adapter and has_tokenizer(str(folder)):
        vocabulary, layers.chat_template = result.tokenizer.get_vocab(), result.tokenizer.chat_template
        layers.tokens = sorted(vocabulary.keys() - tokenizer.get_vocab().keys(), key=vocabulary.__getitem__)
    add_tokens(flags, tokenizer, layers.tokens)
    if is_adapter:
        adapter = Adapter(folder, Weights(flags), list(flags.added_tokens))
        layers.loras, layers.whole, layers.tensors = adapter.loras, adapter.whole, adapter
    return result


def _inherit_prompt(flags: Flags, earlier: dict[str, Any]) -> None:
    """Has a run write its chats as the result that it builds on did, unless its flags say otherwise."""
    for name in {"system_prompt", "chat_template_kwargs"} - flags.given:
        if earlier.get(name) and earlier[name] != getattr(flags, name):
            setattr(flags, name, earlier[name])
            say(f"Keeping the earlier --{name}. To drop it, give --{name} ''.")


def open_model(flags: Flags) -> Result:
    """Opens --model, which may be a result. The flags then name its base."""
    folder = Path(flags.model).expanduser()
    if not any((folder / name).exists() for name in ("run.json", MANIFEST, "adapter_config.json")):
        return Result(None, {}, flags, Layers())
    result = open_result(flags.model, trust_remote_code=flags.trust_remote_code or None, dry_run=flags.dry_run)
    if result.layers.tokens:
        raise UserError(f"{flags.model} has new tokens. Give its merged model instead: {hint('merge', flags.model)}")
    flags.model, flags.layer_rules, flags.model_result = (
        result.flags.model,
        result.flags.layer_rules,
        str(folder.resolve()),
    )
    _inherit_prompt(flags, vars(result.flags))
    return replace(result, flags=flags)


def read_first_stage(config: Flags, stored: dict[str, Any] | None) -> None:
    """Gives the config the layers of --init_adapter, and by default its base model. A `stored` run has its own."""
    name, model = config.common_flag("init_adapter"), config.model if "model" in config.given else None
    if stored and stored.get("layers"):
        config.model, config.first_stage = model or stored["settings"]["model"], Layers.from_json(stored["layers"])
        now = config.first_stage.fingerprint = stored.get("first_stage")
        _inherit_prompt(config, stored["settings"])
        with contextlib.suppress(UserError, OSError), contextlib.redirect_stdout(io.StringIO()):  # it may be gone
            now = _files_digest(locate(name, exact=True))
        if now != stored.get("first_stage"):
            warn(f"{name} has changed since this run began from it. To use it as it is now, give another --output_dir.")
        return
    given = {"trust_remote_code": config.trust_remote_code or None, "cache_dir": config.cache_dir}
    result = open_result(name, exact=True, model=model, dry_run=config.dry_run, **given)
    if not result.layers.loras:
        raise UserError(
            f"{name} has no adapter. To train a whole model further, give its final/ or its export as --model."
        )
    earlier = result.record.get("settings", {}).get("model", model)
    if model and public_name(earlier) != public_name(model):
        warn(
            f"{name} was trained from {earlier}, and this run puts it on {model}. Without --model, it takes the former."
        )
    config.model, config.first_stage = (
        result.flags.model,
        replace(result.layers, fingerprint=_files_digest(result.folder)),
    )
    _inherit_prompt(config, vars(result.flags))
