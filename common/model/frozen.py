"""A second model that only gives logits."""

from transformers import PreTrainedTokenizerFast

from common.data.tokenizer import open_tokenizer
from common.errors import UserError
from common.flags import Flags
from common.model.build import empty_model
from common.model.load import load_weights
from common.model.packed_lm import PackedLM
from common.model.precision import set_precision
from common.ops.quantized import Quantization
from common.weights.hub import model_folder


def load_teacher(name: str, flags: Flags, quantization: Quantization | None = None) -> PackedLM:
    """Loads a frozen model, whole on each rank, whose tokens are those of --model. Call it on every rank."""
    own = Flags(model=name, trust_remote_code=flags.trust_remote_code, cache_dir=flags.cache_dir)
    own.auto_dtype, own.kernels = flags.compute_dtype, flags.common_flag("kernels")
    tokenizers: list[PreTrainedTokenizerFast] = [
        open_tokenizer(model_folder(model), flags.trust_remote_code) for model in (name, flags.model)
    ]
    if flags.added_tokens or not tokenizers[1].get_vocab().items() <= tokenizers[0].get_vocab().items():
        raise UserError(f"The teacher {name} lacks tokens of this run. Choose one with the same tokenizer.")
    lm = empty_model(own, quantization).requires_grad_(False).eval()
    set_precision(lm, flags.compute_dtype)
    teacher = PackedLM(lm, flags.compute_dtype)
    load_weights(lm, own)
    teacher.check()
    return teacher
