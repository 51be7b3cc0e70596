"""A model's own head for multi-token prediction (MTP): reads it as transformers' `MtpLayer`, and writes it back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import MtpLayer

from common import ranks
from common.checkpoint.resume import Checkpoint
from common.checks import require_accepted
from common.data.tokenizer import save_tokenizer
from common.errors import UserError
from common.hub import has_weights
from common.run.training import TrainingRun
from fast_lm.drafts.pair import DraftPair
from fast_lm.drafts.target import Target
from fast_lm.export.merged import Merge, save_model
from fast_lm.export.opening import open_target
from fast_lm.export.verify import check_export
from fast_lm.plan.memory import Plan
from fast_lm.weights.reader import Weights
from fast_lm.weights.skeleton import path_of, stock_skeleton

# Where the files hold each part of an `MtpLayer`. N is the number of the model's own layers.
QWEN = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "mtp_block": "mtp.layers.0",
    "post_norm": "mtp.norm",
}
GLM = {
    "enorm": "model.layers.N.enorm",
    "hnorm": "model.layers.N.hnorm",
    "eh_proj": "model.layers.N.eh_proj",
    "mtp_block": "model.layers.N",
    "post_norm": "model.layers.N.shared_head.norm",
}
LAYOUTS = {"qwen3_5": QWEN, "qwen3_5_moe": QWEN, "glm4_moe": GLM, "glm4_moe_lite": GLM}
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class MtpHead:
    """The MTP head in a target's files. Making one refuses a target that has none."""

    def __init__(self, target: Target) -> None:
        self.target = target
        sizes = target.sizes
        kind = sizes.model_type.removesuffix("_text")
        if kind not in LAYOUTS:
            raise UserError(f"{target.name} is a {kind} model. MTP heads are read for: {', '.join(LAYOUTS)}.")
        counts = [getattr(sizes, name, None) or 1 for name in ("mtp_num_hidden_layers", "num_nextn_predict_layers")]
        if max(counts) > 1:
            raise UserError(f"{target.name} has several MTP layers, and only one can be tuned. Use eagle_draft.")
        self.paths = {part: path.replace("N", str(sizes.num_hidden_layers)) for part, path in LAYOUTS[kind].items()}
        if has_weights(target.config) and (key := self.key_of("eh_proj.weight")) not in Weights(target.config).keys:
            raise UserError(f"The files of {target.name} have no MTP head ({key}). Use eagle_draft for a new draft.")

    def key_of(self, name: str) -> str:
        """Returns the name in the files of a tensor of the layer."""
        part, _, rest = name.partition(".")
        return f"{self.paths[part]}.{rest}"

    def empty(self) -> Any:
        """Returns the layer on the meta device."""
        model = stock_skeleton(self.target.config)
        config = model.config.get_text_config()
        config.num_mtp_layers = 1
        config.mtp_layer_types = ["full_attention"]
        config.mtp_mlp_layer_types = ["sparse"]
        block = model.get_decoder().layers[-1]
        with torch.device("meta"):
            return MtpLayer(config.get_mtp_config(), type(block), type(block.input_layernorm), layer_idx=0)

    def loaded(self) -> Any:
        """Returns the layer with its weights: parameters in the compute dtype, and buffers in fp32."""
        layer, weights = self.empty(), Weights(self.target.config)
        parameters = dict(layer.named_parameters())
        tensors = {}
        for name, empty in layer.state_dict().items():
            dtype = self.target.config.compute_dtype if name in parameters else torch.float32
            tensors[name] = _read(weights, self.key_of(name), empty.shape, dtype).to(ranks.device())
        layer.load_state_dict(tensors, assign=True)
        return layer

    def copies(self, merge: Merge) -> dict[str, Tensor]:
        """Returns the merged model's embedding and head under the names of the copies that GLM stores."""
        lm, weights, block = merge.model, merge.weights, self.paths["mtp_block"]
        embedding, head = (f"{path_of(lm, x)}.weight" for x in (lm.get_input_embeddings(), lm.get_output_embeddings()))
        found = {}
        for key, name in ((f"{block}.embed_tokens.weight", embedding), (f"{block}.shared_head.head.weight", head)):
            if key in weights.keys:
                found[key] = merge.tuned(name, None, weights.read(name if weights.has(name) else embedding))
        return found


def _read(weights: Weights, key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Reads a tensor, or stacks it from those of single experts."""
    path, _, leaf = key.rpartition(".")
    try:
        if key in weights.keys or leaf not in EXPERT_PARTS:
            tensor = weights.stored(key).to(dtype)
        else:
            by_expert = [
                [f"{path}.{expert}.{part}.weight" for part in EXPERT_PARTS[leaf]] for expert in range(shape[0])
            ]
            tensor = torch.stack([torch.cat([weights.stored(own).to(dtype) for own in keys]) for keys in by_expert])
    except KeyError as error:
        raise UserError(f"The files of {weights.flags.model} lack {error}. Download the model again.") from None
    if tensor.shape != shape:
        raise UserError(
            f"{key} is {tuple(tensor.shape)}, but {tuple(shape)} by the config. Restore the model's config."
        )
    return tensor


@dataclass
class MtpPair(DraftPair):
    """A target with a draft whose `layer` is its MTP head. The result is the merged model with that head."""

    def plan(self, config: Any, *arguments: Any, **named: Any) -> Plan:
        plan = super().plan(config, *arguments, **named)
        frozen = sum(weight.numel() for weight in self.outline.parameters() if not weight.requires_grad)
        plan.per_rank["head's experts"] = frozen * config.compute_dtype.itemsize
        plan.disk["result"] = plan.work.published_bytes
        return plan

    def write_result(self, folder: Path, checkpoint: Checkpoint, run: TrainingRun, as_adapter: bool) -> None:
        head, result = MtpHead(self.target), open_target(run.config)  # as it was trained, whatever --bits says
        merge = result.merge()
        merge.replaced = head.copies(merge)
        for name in checkpoint.fields:
            if not name.startswith("layer."):
                raise UserError(f"A model's files have no place for {name}. Train only the head's own tensors.")
            merge.replaced[head.key_of(name.removeprefix("layer."))] = checkpoint.read(name)
        share = save_model(folder, merge, None)
        save_tokenizer(folder, run.tokenizer, run.config)
        if result.layers.tensors:
            self.target.unload()  # the check loads the model again
            fix = "Merge the target in a way that keeps more, and tune the head of that model."
            require_accepted(check_export(result, folder, share, fix), run.config.accept)
