"""Drafts on disk: writes ours, and reads the EAGLE-3 drafts of the EAGLE authors, SpecForge and speculators too."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from common.checkpoint.resume import MANIFEST, Checkpoint, damaged_file
from common.checks import Finding, require_accepted
from common.console import say, warn
from common.errors import UserError
from common.files import read_json, write_json
from common.flags import Flags
from common.hub import weight_files
from common.origin import ModelSource
from common.rounding import generator_of, round_to
from fast_lm.weights.pickled import load_pickled

TAPS = "eagle_aux_hidden_state_layer_ids"
NORMS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")
KEPT = """hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim hidden_act rms_norm_eps
    vocab_size draft_vocab_size rope_theta rope_scaling target_vocabulary""".split()


def save_draft(folder: Path, checkpoint: Checkpoint, settings: dict[str, Any], dtype: torch.dtype) -> None:
    """Writes the draft as engines load it: without the embedding, since they borrow the target's."""
    tensors = {name: round_to(checkpoint.read(name), dtype, generator_of(name)) for name in checkpoint.fields}
    if "vocabulary" in checkpoint.notes:  # else it proposes any token
        vocabulary = torch.tensor(checkpoint.notes["vocabulary"])
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))  # offsets, not ids
        tensors["t2d"] = torch.zeros(settings["vocab_size"], dtype=torch.bool).index_fill(0, vocabulary, True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if settings.get("norm_before_residual"):
        warn("SGLang does not read norm_before_residual, and would compute something else. Serve this draft in vLLM.")
    write_json(folder / "config.json", settings | {"torch_dtype": str(dtype).removeprefix("torch.")})


def flat_settings(stated: dict[str, Any]) -> dict[str, Any]:
    """Returns any of the draft configs in use under our keys."""
    flat = stated | stated.get("transformer_layer_config", {}) | {"draft_vocab_size": stated.get("draft_vocab_size")}
    if "transformer_layer_config" in stated:
        flat.setdefault("norm_before_residual", True)  # as vLLM reads speculators' format
    if not flat.get(TAPS) and (outputs := (flat.get("eagle_config") or {}).get(TAPS)):
        flat[TAPS] = [tap + 1 for tap in outputs]  # SpecForge counts the blocks' outputs
    if rope := dict(flat.pop("rope_parameters", None) or {}):  # transformers 5 writes both under this key
        flat["rope_theta"] = rope.pop("rope_theta")
        flat["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    return {key: value for key, value in flat.items() if value is not None or key == "rope_scaling"}


@dataclass
class StoredDraft:
    """A draft's settings under our keys, its tensors under our names, and the target's id of each of its tokens."""

    folder: Path
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    vocabulary: list[int]
    flags: Flags
    embedding: Tensor | None = None

    @staticmethod
    def read_settings(path: str) -> dict[str, Any]:
        """Returns a draft's config file under our keys."""
        return flat_settings(read_json(Path(path)))

    def fill(self, draft: nn.Module, embedding: Tensor | None = None) -> None:
        """Loads the tensors into a draft. `embedding` is the target's, which that draft will read."""
        wanted = {name: tensor.shape for name, tensor in draft.state_dict().items()}
        if odd := set(wanted.items()) ^ {(name, tensor.shape) for name, tensor in self.tensors.items()}:
            raise UserError(
                f"In {self.folder}, {min(odd)[0]} is missing, unknown or of another shape than its config says. "
                "Give an EAGLE-3 draft of one Llama layer, with its own config.json."
            )
        draft.load_state_dict(self.tensors)
        own = self.embedding
        if (
            own is not None
            and embedding is not None
            and not torch.allclose(own[::97].float(), embedding[::97].cpu().float(), 1e-2, 1e-4)
        ):
            _differs(f"{self.folder} has an embedding of its own, and here it reads the target's.", self.flags)


def _differs(message: str, flags: Flags) -> None:
    """Reports that a draft computes otherwise here than in an engine. Training makes up for that; --measure cannot."""
    if getattr(flags, "measure", None):
        require_accepted([Finding("other_draft", f"{message} Measure it in an engine.")], flags.accept)
    else:
        say(f"{message} So it may begin worse.")


def read_files(folder: Path, cache: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the config and the tensors of any kind of draft, or of a checkpoint of one."""
    if (folder / MANIFEST).exists():
        settings = read_json(folder.resolve().parent / "run.json")["identity"].get("draft")
        if (name := damaged_file(folder)) or not settings:
            raise UserError(f"{folder} {f'has a damaged {name}' if name else 'is not of a draft'}. Name another.")
        checkpoint = Checkpoint(folder)
        tensors = {name: checkpoint.read(name) for name in checkpoint.fields}
        if vocabulary := checkpoint.notes.get("vocabulary"):
            tensors["d2t"] = torch.tensor(vocabulary) - torch.arange(len(vocabulary))
        return settings, tensors
    stated, tensors = read_json(folder / "config.json"), {}
    if not re.search("draft_vocab_size|eagle3|markov_rank", str(stated).lower()):
        raise UserError(f"{folder} is not an EAGLE-3 draft, nor a DSpark one. Give the folder or the run of a draft.")
    for path in weight_files(ModelSource(str(folder))):
        try:
            tensors |= load_file(path) if path.suffix == ".safetensors" else load_pickled(path, cache)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged or cut short ({error}). Download it again.") from None
    return stated, tensors


def read_draft(folder: Path, ours: dict[str, Any], layers: int, flags: Flags) -> StoredDraft:
    """Reads a draft in any layout. It must agree with `ours` and suit a target of this many `layers`."""
    stated, tensors = read_files(folder, flags.cache)
    if "markov_rank" in stated:
        raise UserError(f"{folder} is a DSpark draft. Use `llm-recipes new eagle_draft NAME --edit dspark` for it.")
    flat = flat_settings(stated)
    heads = flat.get("num_attention_heads", 32)
    defaults = {"num_key_value_heads": heads, "head_dim": flat.get("hidden_size", 0) // heads, "rms_norm_eps": 1e-6}
    defaults |= {"rope_theta": 1e4, "rope_scaling": None, "draft_vocab_size": flat.get("vocab_size")}
    settings: dict[str, Any] = (
        defaults | {key: flat[key] for key in KEPT if key in flat} | {key: True for key in NORMS if flat.get(key)}
    )
    settings[TAPS] = list(flat.get(TAPS) or [2, layers // 2, layers - 3])
    differing = [key for key, value in ours.items() if value and settings.get(key, value) != value]
    if max(settings[TAPS]) >= layers:
        differing.append(TAPS)
    if differing:
        raise UserError(
            f"{folder} was trained for another target ({differing[0]} differs). Give that target as --model."
        )
    if flat.get("sliding_window") and "sliding_attention" in flat.get("layer_types", ()):
        _differs(f"{folder} attends to its last {flat['sliding_window']:,} tokens, and here to all.", flags)

    names = {key: key.removeprefix("model.").replace("layers.0.", "midlayer.") for key in tensors}
    tensors = {names[key]: tensor for key, tensor in tensors.items() if not key.startswith("verifier_")}
    size = settings["draft_vocab_size"]
    offsets = tensors.pop("d2t", torch.zeros(size if size == settings["vocab_size"] else 0))
    members = tensors.pop("t2d", None)
    vocabulary, order = (offsets.long() + torch.arange(len(offsets))).sort()
    is_listed = members is None or vocabulary.tolist() == members.nonzero()[:, 0].tolist()
    if len(vocabulary.unique()) != size or not is_listed or vocabulary[-1] >= settings["vocab_size"]:
        raise UserError(
            f"In {folder}, d2t, t2d and draft_vocab_size disagree: the vocabulary is stale. Export it again."
        )
    if len(tensors.get("lm_head.weight", ())) == size:
        tensors["lm_head.weight"] = tensors["lm_head.weight"][order]
    embedding = tensors.pop("embed_tokens.weight", None)
    return StoredDraft(folder, settings, tensors, vocabulary.tolist(), flags, embedding)
