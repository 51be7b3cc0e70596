"""Adapters that only peft itself can apply, such as DoRA, PiSSA or prompt tuning, on a stock model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.errors import UserError
from common.flags import Flags
from common.hub import weight_files
from common.run.stock import StockLM
from fast_lm.model.build import empty_model
from fast_lm.weights.reader import Weights
from fast_lm.weights.skeleton import auto_class, load_config


def _load(folder: Path, flags: Flags, dtype: torch.dtype, device: torch.device) -> Any:
    from peft import PeftModel

    config = load_config(flags)
    options = {"config": config, "dtype": dtype, "trust_remote_code": flags.trust_remote_code}
    base = auto_class(config).from_pretrained(weight_files(flags.base)[0].parent, **options).to(device)
    try:
        return PeftModel.from_pretrained(base, folder).eval()
    except (ValueError, RuntimeError) as error:
        raise UserError(f"peft cannot put {folder} on {flags.model}: {str(error)[:300]}") from None


class PeftLM(StockLM):
    """Stands in for a `PackedLM` in `eval` and `chat`."""

    packed = False

    def __init__(self, folder: Path, flags: Flags) -> None:
        super().__init__(lambda flags: _load(folder, flags, flags.compute_dtype, ranks.device()), flags)
        self.lm = self.make()
        self.family = empty_model(flags).family
        self.family.batching = "single"  # for generating: padding would stand between a learned prompt and the text

    def forward(self, batch: Any) -> Any:
        return batch(self) if callable(batch) else super().forward(batch)

    @contextmanager
    def stock(self, attention: None) -> Iterator[Any]:
        yield self.lm.eval()


class MergedTensors:
    """The weights that change when peft merges the adapter, as a checkpoint gives them. They are all in memory."""

    def __init__(self, folder: Path, flags: Flags) -> None:
        model = _load(folder, flags, torch.float32, torch.device("cpu"))
        try:
            merged = model.merge_and_unload()
        except (AttributeError, NotImplementedError, ValueError):
            raise UserError(f"peft cannot merge {folder}. Serve it as it is, with peft.") from None
        weights = Weights(flags)
        self.tensors = {}
        for name, weight in merged.named_parameters():
            if name in weights.shapes and not (weights.has(name) and weight.equal(weights.read(name).float())):
                is_conv1d = type(merged.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
                self.tensors[name] = weight.data.t() if is_conv1d else weight.data
        self.fields = {name: ["weight"] for name in self.tensors}

    def read(self, name: str, field: str = "weight", rows: range | None = None) -> Tensor:
        return self.tensors[name] if rows is None else self.tensors[name][rows.start : rows.stop]
