"""Writes an adapter in peft's format."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from common.flags import Flags
from common.hub import commit_of
from fast_lm.model.build import is_transposed, owner_of
from fast_lm.model.experts import Experts
from fast_lm.model.linear import Linear, Lora, factor_names, is_adapter
from fast_lm.model.lora import adaptable
from fast_lm.model.own import is_own
from fast_lm.model.trained_modules import TrainedTensors
from fast_lm.weights.reader import Weights
from fast_lm.weights.skeleton import published_paths, renamed

PEFT_PREFIX = "base_model.model."
# peft tells the two matrices of a set of experts apart only by how its wrappers nest.
PEFT_EXPERT_PATHS = {"gate_up_proj": "base_layer.", "up_proj": "base_layer.", "down_proj": ""}
PEFT_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # the rows themselves, whatever the name says
SCORE = "score.weight"  # transformers' name for the head of a sequence classifier


def merge_lora(base: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool) -> Tensor:
    """Returns base + scale * up @ down, in fp32. A `transposed` base is [in, out]."""
    change = scale * (up.float() @ down.float())
    return base.float() + (change.T if transposed else change)


def beyond_peft(model: PreTrainedModel, saved: Iterable[str] | None = None) -> str | None:
    """Names a weight that peft's format cannot hold: one of the base, inside an adapted or a quantised module, or any
    at all without an adapter. The `saved` weights are by default those that train."""
    if saved is None:
        saved = [name for name, weight in model.named_parameters() if weight.requires_grad]
    in_full = [name for name in saved if not is_adapter(name)]
    if not any(module.lora for module in adaptable(model).values()):
        return next(iter(in_full), None)
    ours = [f"{name}." for name, module in adaptable(model).items() if module.lora or _is_quantized(module)]
    of_base = (name for name in in_full if not is_own(model, name))
    return next((name for name in of_base if any(x.startswith(name.rpartition(".")[0] + ".") for x in ours)), None)


def _is_quantized(module: Linear | Experts) -> bool:
    return bool(module.codecs if isinstance(module, Experts) else module.codec)


def save_adapter(folder: Path, checkpoint: TrainedTensors, model: PreTrainedModel, flags: Flags) -> None:
    """Writes the checkpoint's adapters, and any modules that were trained in full, as a peft adapter."""
    from peft import LoraConfig

    tensors: dict[str, Tensor] = {}
    modules: dict[str, Lora] = {}
    parameters: dict[str, Lora] = {}
    for name, module in adaptable(model).items():
        if isinstance(module, Experts) and module.lora:
            for matrix in module.layout.matrices:
                down, up = map(checkpoint.read, factor_names(f"{name}.{matrix}"))
                if module.layout.scales_input:  # Llama 4 does not tell peft that its matrices are transposed
                    down, up = up.mT, down.mT
                nesting = PEFT_EXPERT_PATHS[matrix]
                # peft orders the rows of A by expert and then rank, but the columns of B by rank and then expert.
                tensors[f"{name}.{nesting}lora_A.weight"] = down.flatten(0, 1)
                tensors[f"{name}.{nesting}lora_B.weight"] = up.permute(1, 2, 0).flatten(1)
                parameters[f"{name}.{matrix}"] = module.lora
        elif module.lora:
            tensors |= {f"{factor}.weight": checkpoint.read(factor) for factor in factor_names(f"{name}.weight")}
            modules[name] = module.lora
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    in_full = {
        name: first_names[id(weight)]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if first_names[id(weight)] in checkpoint.fields and not (is_adapter(name) or is_own(model, name))
    }
    in_full |= {
        name: name for name, _ in model.named_buffers() if name in checkpoint.fields and not is_own(model, name)
    }
    for name, saved_as in in_full.items():
        module, leaf = owner_of(model, name)
        tensors[name] = checkpoint.read(saved_as).clone()
        tensors[name] = tensors[name].T if isinstance(module, Linear) and is_transposed(module, leaf) else tensors[name]
    saved_modules = {name.rpartition(".")[0] for name in in_full}
    frozen = [f"{path}.{leaf}" for path in saved_modules for leaf in model.get_submodule(path).state_dict()]
    if frozen := [name for name in frozen if name not in tensors and not (is_adapter(name) or is_own(model, name))]:
        base_weights = Weights(flags)  # peft wants all of a module that it saves
        tensors |= {name: base_weights.read(name).clone() for name in frozen}
    own = [name for name in checkpoint.fields if is_own(model, name)]
    tensors |= {name: checkpoint.read(name) for name in own}
    saved_modules |= {
        name.partition(".")[0] for name in own if not name.startswith(model.base_model_prefix) and "." in name
    }
    with_tokens = [name.removesuffix(".token_rows") for name in first_names.values() if name.endswith(".token_rows")]
    tensors |= {f"{name}.{PEFT_TOKEN_ROWS}": checkpoint.read(f"{name}.token_rows") for name in with_tokens}
    paths = published_paths(model, flags)
    tensors = {PEFT_PREFIX + renamed(name, paths): tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"} | ({"own": " ".join(own)} if own else {}))

    targets = {renamed(name, paths): lora for name, lora in (modules | parameters).items()}
    base = Path(flags.base.name).expanduser()
    if not (rslora := all(lora.rslora for lora in targets.values())):
        targets = {name: Lora(x.rank, x.scale * x.rank, x.dropout) if x.rslora else x for name, x in targets.items()}
    usual = Counter(targets.values()).most_common(1)[0][0]
    # Full names: a suffix such as gate_proj would match the routed experts too on reloading.
    LoraConfig(
        task_type="SEQ_CLS" if SCORE in own else "CAUSAL_LM",
        base_model_name_or_path=str(base.resolve()) if base.is_dir() else flags.base.name,
        revision=commit_of(flags.base),
        inference_mode=True,
        r=usual.rank,
        use_rslora=rslora,
        trainable_token_indices={renamed(name, paths): list(flags.found.added_tokens) for name in with_tokens} or None,
        lora_alpha=usual.alpha,
        rank_pattern={name: lora.rank for name, lora in targets.items() if lora.rank != usual.rank},
        alpha_pattern={name: lora.alpha for name, lora in targets.items() if lora.alpha != usual.alpha},
        lora_dropout=0.0 if parameters else usual.dropout,  # peft refuses dropout on experts
        fan_in_fan_out=any(model.get_submodule(name).stored_transposed for name in modules),
        target_modules=[renamed(name, paths) for name in modules],
        target_parameters=[renamed(name, paths) for name in parameters] or None,
        modules_to_save=sorted(renamed(path, paths) for path in saved_modules) or None,
        ensure_weight_tying=len(set(in_full.values())) < len(in_full),
    ).save_pretrained(folder)
