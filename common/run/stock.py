"""A stock transformers model in a run, with any peft method: padded rows, full logits and no memory plan."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from common import ranks
from common.checkpoint.resume import Checkpoint
from common.console import say
from common.data.batches import Batch
from common.data.tokenizer import save_tokenizer
from common.errors import UserError
from common.flags import Flags
from common.hints import hint
from common.hub import commit_of, model_folder, transformers_config
from common.rounding import generator_of, round_to
from common.run.plain import PlainLM, refuse_flags
from common.run.result import locate
from common.run.training import TrainingRun

ADAPTER_FLAGS = {"lora_r": "r", "lora_rank": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora"}
ADAPTER_FLAGS |= dict.fromkeys(("lora_targets", "trainable"), "target_modules")


class StockLM(PlainLM):
    """A function from a micro-batch to the loss of each trained token. `load` makes the model, once the run has
    started. The recipe's `needs_fast_lm` are further flags to refuse."""

    batching = "padded"

    def __init__(self, load: Callable[[Any], nn.Module], config: Flags, *needs_fast_lm: str) -> None:
        super().__init__(functools.partial(load, config), config)
        refuse_flags(config, list(needs_fast_lm), "fast_lm")
        if config.found.initial_adapter and config.found.initial_adapter.tokens:
            raise UserError("--init_adapter has new tokens, which need fast_lm. Merge it, and give that as --model.")
        self.config = transformers_config(config)
        self.width = self.config.get_text_config().hidden_size

    @staticmethod
    def pretrained_options(config: Flags) -> dict[str, Any]:
        """Returns the arguments of `from_pretrained` that the common flags decide."""
        return {
            **({"config": transformers_config(config)} if config.rope_scaling else {}),
            "revision": commit_of(config.base),
            "trust_remote_code": config.trust_remote_code,
            "device_map": {"": ranks.device()},
        }

    @staticmethod
    def with_first_adapter(lm: nn.Module, config: Any) -> nn.Module:
        """Returns the model with the adapter of --init_adapter, which brings its own settings, but for the dropout."""
        from peft import PeftConfig, PeftModel

        folder = locate(config.init_adapter)
        if not (folder / "adapter_config.json").exists():
            export = hint("export", folder, "--format", "peft", "--output_dir", "adapter")
            raise UserError(f"Stock peft cannot read {folder}. Make an adapter of it first: {export}")
        settings = PeftConfig.from_pretrained(folder)
        for name, option in ADAPTER_FLAGS.items():
            if name in config.given and getattr(config, name) != getattr(settings, option, None):
                raise UserError(f"--init_adapter decides {option}, which cannot change. Remove --{name}.")
        settings.lora_dropout = config.lora_dropout
        say(f"Continuing the adapter {config.init_adapter}, in its own settings.")
        return PeftModel.from_pretrained(lm, folder, config=settings, is_trainable=True)

    def load_weights(self, partition: object = None) -> None:
        """Makes the model, with fp32 masters of what it trains. Call it on every rank."""
        super().load_weights()
        if partition and getattr(self.lm, "is_quantized", False):
            raise UserError("Under ZeRO-3, a stock quantised model gets wrong losses. Use stage 2, or no quantisation.")

    def _made(self) -> nn.Module:
        unset_hf_deepspeed_config()  # the engine partitions the model later
        try:
            lm: Any = self.make()
        except ValueError as error:
            raise UserError(f"transformers or peft refuses this model or its adapters: {error}") from None
        if self.flags.gradient_checkpointing:
            lm.activation_checkpointing_enable({"use_reentrant": False, "determinism_check": "none"})
        for module in lm.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):  # with it, bitsandbytes 0.50.2 passes no gradient on
                module.support_avx512bf16_for_cpu = False
        return lm

    def forward(self, batch: Batch) -> torch.Tensor:
        ids = pad_sequence(list(batch.input_ids.split(batch.bounds.lengths)), batch_first=True)  # [rows, longest]
        is_real = torch.arange(ids.shape[1], device=ids.device) < batch.bounds.cu_seqlens.diff()[:, None]
        dtype = self.flags.compute_dtype
        with torch.autocast(ids.device.type, dtype, enabled=dtype != torch.float32):
            logits = self.lm(input_ids=ids, attention_mask=is_real.long(), use_cache=False).logits
        logits = logits[:, -ids.shape[1] :]  # prompt tuning puts tokens of its own in front
        places = is_real.flatten().nonzero()[batch.label_positions - 1, 0]
        return F.cross_entropy(logits.flatten(0, 1)[places].float(), batch.targets, reduction="none")

    def layers(self) -> dict[str, Any]:
        return {"stock": True}

    def adapters(self) -> tuple[float, int, bool] | None:
        """Judges by the flags, since the model is not made yet."""
        flags = self.flags.values()
        if not flags.get("use_lora", True) or "lora_alpha" not in flags:
            return None
        return flags["lora_alpha"], self.width, flags.get("modules_to_save", "none").lower() == "none"

    def untrained_state(self) -> list[str]:
        """Names nothing: the base model's files hold the rest."""
        return []

    def write_result(self, folder: Path, checkpoint: Checkpoint, run: TrainingRun, as_adapter: bool) -> None:
        """Has peft or transformers save the model, with the checkpoint's weights."""
        names = {id(weight): name for name, weight in self.lm.named_parameters() if name in checkpoint.fields}
        dtype = torch.float32 if as_adapter else self.flags.compute_dtype
        saved = {name: round_to(checkpoint.read(name), dtype, generator_of(name)) for name in names.values()}
        state = self.lm.state_dict()
        for alias, weight in self.lm.named_parameters(remove_duplicate=False):
            if id(weight) in names:
                state[alias] = saved[names[id(weight)]]
        for adapter in getattr(self.lm, "peft_config", {}).values():
            adapter.revision = commit_of(self.flags.base)
            if not adapter.revision:
                adapter.base_model_name_or_path = str(model_folder(self.flags.base).resolve())
        self.lm.save_pretrained(folder, state_dict=state)
        save_tokenizer(folder, run.tokenizer, self.flags)
