"""A second model that only gives logits."""

from transformers import BitsAndBytesConfig, PreTrainedTokenizerFast

from common import ranks
from common.data.tokenizer import open_tokenizer
from common.errors import UserError
from common.flags import DTYPE_NAMES, Flags
from common.hub import model_fingerprint, model_folder
from common.run.record import require_same_input
from fast_lm.model.build import empty_model
from fast_lm.model.load import load_weights
from fast_lm.model.packed_lm import PackedLM
from fast_lm.model.precision import set_precision
from fast_lm.ops.quantized import Quantization


def load_teacher(name: str, flags: Flags, quantization: BitsAndBytesConfig | Quantization | None = None) -> PackedLM:
    """Loads a frozen model, unsharded on each rank, whose tokens are those of --model. Call it on every rank."""
    teacher_flags = Flags(
        model=name,
        dtype=DTYPE_NAMES[flags.compute_dtype],  # type: ignore[arg-type]
        trust_remote_code=flags.trust_remote_code,
        cache_dir=flags.cache_dir,
        kernels=flags.kernels,
    )
    tokenizers: list[PreTrainedTokenizerFast] = [
        open_tokenizer(model_folder(model), flags.trust_remote_code) for model in (teacher_flags.base, flags.base)
    ]
    if flags.found.added_tokens or not tokenizers[1].get_vocab().items() <= tokenizers[0].get_vocab().items():
        raise UserError(f"The teacher {name} lacks tokens of this run. Choose one with the same tokenizer.")
    lm = empty_model(teacher_flags, quantization).requires_grad_(False).eval()
    set_precision(lm, flags.compute_dtype)
    teacher = PackedLM(lm, flags.compute_dtype)
    load_weights(lm, teacher_flags)
    require_same_input(flags, name, ranks.on_main(lambda: model_fingerprint(teacher_flags.base, flags.cache)))
    teacher.check()
    return teacher
