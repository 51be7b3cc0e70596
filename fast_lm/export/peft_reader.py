"""Reads a peft adapter, ours or another's, as tensors under their names in our model."""

import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from common.errors import UserError
from common.files import read_json
from fast_lm.export.adapter import PEFT_EXPERT_PATHS, PEFT_PREFIX, PEFT_TOKEN_ROWS
from fast_lm.export.vllm import expert_modules
from fast_lm.model.family import expert_layout, is_stock_experts
from fast_lm.model.linear import Lora, factor_names
from fast_lm.model.new_tokens import vocabulary_layers, with_rows
from fast_lm.weights.pickled import load_pickled
from fast_lm.weights.reader import Weights
from fast_lm.weights.skeleton import path_of, published_paths, renamed

# With these, the update is not scale * B @ A on the unchanged base.
NOT_PLAIN = (
    "use_dora lora_bias use_qalora use_bdlora layer_replication alora_invocation_tokens arrow_config kasa_config"
)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
Factors = tuple[Tensor, Tensor, Lora]  # A, B and their settings


class NotPlain(UserError):
    """An adapter that only peft itself can apply."""


class Adapter:
    """An adapter's `loras`, the names of the weights that it holds `in_full`, and all its tensors as a checkpoint gives
    them. `new_ids` are the tokens that its tokenizer adds."""

    def __init__(self, folder: Path, weights: Weights, new_ids: list[int] | None = None) -> None:
        self.folder, self.weights, self.config = folder, weights, read_json(folder / "adapter_config.json")
        odd = [key for key in NOT_PLAIN.split() if self.config.get(key)]
        if self.config.get("peft_type", "LORA") != "LORA":
            odd.append("peft_type")
        if self.config.get("init_lora_weights", True) not in PLAIN_STARTS:
            odd.append("init_lora_weights")
        if odd:
            raise NotPlain(
                f"{folder} has {odd[0]} {self.config[odd[0]]}, so it is no plain LoRA adapter. Export it with "
                "--format merged, and give that model."
            )
        self.paths = published_paths(weights.skeleton, weights.flags)
        in_memory = {published: ours for ours, published in self.paths.items()}
        self._left = {renamed(key.removeprefix(PEFT_PREFIX), in_memory): x for key, x in self._load().items()}
        self.loras: dict[str, Lora] = {}
        self.tensors: dict[str, Tensor] = {}
        for path, module in weights.skeleton.named_modules():
            if is_stock_experts(path, module) and expert_layout(module):
                self._take_experts(path, module)
            elif f"{path}.weight" in weights.shapes and (found := self._pair(path, path)):
                down, up, self.loras[path] = found
                self._put(f"{path}.weight", down, up)
        self._take_whole(new_ids or [])
        self.in_full = [name for name in self.tensors if name in weights.shapes]
        self.own = [name for name in self._own_names() if name in self._left]
        self.tensors |= {name: self._left.pop(name) for name in self.own}
        self.fields = {name: ["weight"] for name in self.tensors}
        # The first release gave towers adapters too. They never got a gradient, so their B is zero.
        ups = {key: self._left.get(key.replace(".lora_A.", ".lora_B.")) for key in self._left}
        if unused := sorted(key for key, up in ups.items() if ".lora_" not in key or up is None or up.any()):
            kind = NotPlain if all(".lora_embedding_" in key for key in unused) else UserError
            raise kind(
                f"{len(unused)} tensors of {folder} match nothing in {weights.flags.model} that LoRA adapts here, such "
                f"as {unused[0]}. Give --model the base model that the adapter was trained on."
            )

    def read(self, name: str, field: str = "weight", rows: range | None = None) -> Tensor:
        tensor = self.tensors[name] if rows is None else self.tensors[name][rows.start : rows.stop]
        return tensor.float() if tensor.is_floating_point() else tensor

    def _own_names(self) -> list[str]:
        """Names the tensors of a recipe's own modules, which the file lists."""
        path = self.folder / "adapter_model.safetensors"
        if not path.exists():
            return []
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("own", "").split()

    def _put(self, weight: str, down: Tensor, up: Tensor) -> None:
        self.tensors.update(zip(factor_names(weight), (down, up), strict=True))

    def _load(self) -> dict[str, Tensor]:
        path = self.folder / "adapter_model.safetensors"
        if not path.exists() and path.with_suffix(".bin").exists():
            return load_pickled(path.with_suffix(".bin"), self.weights.flags.cache)
        try:
            return load_file(path)
        except (FileNotFoundError, SafetensorError) as error:
            raise UserError(f"Cannot read {path} ({error}). Restore it, or download it again.") from None

    def _pair(self, key: str, target: str, experts: int = 1) -> Factors | None:
        """Takes the A and B under this key. `target` is the name by which the config may give them their own alpha."""
        if not self._left.keys() >= {f"{key}.lora_A.weight", f"{key}.lora_B.weight"}:
            return None
        down, up = (self._left.pop(f"{key}.lora_{letter}.weight") for letter in "AB")
        target, alphas = renamed(target, self.paths), self.config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", target))
        alpha, rslora = next(own, self.config["lora_alpha"]), bool(self.config.get("use_rslora"))
        return down, up, Lora(len(down) // experts, alpha, self.config.get("lora_dropout") or 0.0, rslora)

    def _take_experts(self, path: str, stock: Any) -> None:
        layout, count = expert_layout(stock), len(stock.down_proj)
        assert layout
        targets, found = self.config.get("target_parameters") or [], dict[str, Factors]()
        is_nested = f"{path}.base_layer.lora_A.weight" in self._left
        for matrix in layout.matrices:
            if is_nested or any(f".{renamed(path, self.paths)}.{matrix}".endswith(f".{name}") for name in targets):
                key = f"{path}.{PEFT_EXPERT_PATHS[matrix] * is_nested}".rstrip(".")
                if stacked := self._pair(key, f"{path}.{matrix}", count):
                    down, up = (
                        stacked[0].unflatten(0, (count, -1)),
                        stacked[1].unflatten(1, (-1, count)).permute(2, 0, 1),
                    )
                    found[matrix] = (*((up.mT, down.mT) if layout.scales_input else (down, up)), stacked[2])
            elif each := self._one_by_one(path, matrix, count):
                found[matrix] = each
        if not found:
            return
        # Our two matrices have one rank and one scale. Zeros fill the smaller, and stay zero in training.
        lora = self.loras[path] = max((own for *_, own in found.values()), key=lambda own: own.rank)
        for matrix in layout.matrices:
            rows, columns = getattr(stock, matrix).shape[1:][:: -1 if layout.transposed else 1]
            down, up, own = found.get(matrix) or (torch.zeros(count, 0, columns), torch.zeros(count, rows, 0), lora)
            if own != lora or down.shape[1] != lora.rank:
                missing = lora.rank - down.shape[1]
                down, up = F.pad(down, (0, 0, 0, missing)), F.pad(up.float() * (own.scale / lora.scale), (0, missing))
            self._put(f"{path}.{matrix}", down, up)

    def _one_by_one(self, path: str, matrix: str, count: int) -> Factors | None:
        """Stacks the adapters of single experts. Gate and up share one A, or else get twice the rank."""
        names = [expert_modules(self.weights, path, matrix, expert) for expert in range(count)]
        if not all(f"{name}.lora_A.weight" in self._left for own in names for name in own):
            return None
        pairs: list[Any] = [[self._pair(name, name) for name in own] for own in names]
        lora = pairs[0][0][2]
        downs, ups = (torch.stack([torch.stack([pair[i] for pair in own]) for own in pairs]).float() for i in (0, 1))
        if torch.equal(downs[:, 0], downs[:, -1]):
            return downs[:, 0], ups.flatten(1, 2), lora
        doubled = Lora(2 * lora.rank, lora.scale * 2 * lora.rank, lora.dropout)
        return downs.flatten(1, 2), torch.stack([torch.block_diag(*own) for own in ups]), doubled

    def _take_whole(self, new_ids: list[int]) -> None:
        """Takes the weights that were trained in full, and the rows of single tokens."""
        skeleton, weights = self.weights.skeleton, self.weights
        embedding, head = (f"{path_of(skeleton, module)}.weight" for module in vocabulary_layers(skeleton))
        is_tied = skeleton.get_parameter(embedding) is skeleton.get_parameter(head) and not weights.differ(
            embedding, head
        )

        def base(name: str) -> Tensor:
            return weights.read(name if weights.has(name) else embedding).float()

        self._left = {key: x for key, x in self._left.items() if ".original_module." not in key}  # the resized base
        for key in list(self._left):
            name = re.sub(r"\.(base_layer|modules_to_save)\.(?=weight$|bias$)", ".", key)
            if name in weights.shapes:
                tensor = self._left.pop(key)
                is_copy = ".base_layer." in key and torch.equal(tensor.float(), base(name).to(tensor.dtype).float())
                module = skeleton.get_submodule(name.rpartition(".")[0])
                if not is_copy:  # peft saves an adapted head's weight too
                    self.tensors[name] = tensor.T if type(module).__name__ == "Conv1D" and tensor.dim() == 2 else tensor
        for name in {embedding, head, head.removesuffix("weight") + "bias"} & self.tensors.keys():
            # Its owner may have resized it to another number of spare rows.
            size = max(weights.shapes[name][0], max(new_ids, default=0) + 1)
            self.tensors[name] = torch.cat([self.tensors[name].float(), base(name)[len(self.tensors[name]) :]])[:size]
        if is_tied and len(saved := {embedding, head} & self.tensors.keys()) == 1:
            other = ({embedding, head} - saved).pop()
            self.tensors[other] = self.tensors[saved.pop()] if self.config.get("ensure_weight_tying") else base(other)
        for name in (embedding, head):
            path, stated = name.removesuffix(".weight"), self.config.get("trainable_token_indices") or []
            if (rows := self._left.pop(f"{path}.{PEFT_TOKEN_ROWS}", None)) is not None:
                if isinstance(stated, dict):
                    stated = next(ids for key, ids in stated.items() if renamed(path, self.paths).endswith(key))
                if stated == new_ids:
                    self.tensors[f"{path}.token_rows"] = rows
                else:
                    self.tensors[name] = with_rows(base(name), stated, rows.float())
        if is_tied and {embedding, head} <= self.tensors.keys() and self.tensors[embedding].equal(self.tensors[head]):
            del self.tensors[head]
