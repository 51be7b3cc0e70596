"""Compares the fast path with the model's own forward before the first step, on a few short rows."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from common import ranks
from common.data.rows import Row
from common.errors import UserError
from fast_lm.model.head import Head

# Of a row's median token, as a share of its state's length. Half precision drifts this far with other kernels, and
# the median leaves out the tokens at which rounding breaks a router's tie the other way.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 0.02, torch.bfloat16: 0.1}
SHARED_TOKENS = 3
LENGTHS = (9, 14, 7)


def probe_rows(vocab_size: int) -> list[Row]:
    """Returns rows of unequal length that share a prefix, of distinct tokens from the middle of the vocabulary."""
    # Their low bytes must rise. Else the row that `leak` poisons could be the one that computes the shared prefix.
    tokens = itertools.count(vocab_size // 1024 * 256 or min(vocab_size // 4, 200))
    prefix = list(itertools.islice(tokens, SHARED_TOKENS))
    rows = [np.array(prefix + list(itertools.islice(tokens, n - SHARED_TOKENS))) % vocab_size for n in LENGTHS]
    return [Row.of(ids, ids, "probe") for ids in rows]


def errors(found: Tensor, expected: Tensor) -> Tensor:
    """Returns each token's relative error. What is not finite counts as infinite."""
    error = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-30)
    return error.nan_to_num(torch.inf)


def tolerance_of(dtype: torch.dtype) -> float:
    rounds_products = dtype == torch.float32 and ranks.on_gpu()  # cuDNN's convolutions and --tf32 keep 10 bits
    return TOLERANCE[torch.float16 if rounds_products else dtype]


def require_causal(name: str, own: list[Tensor], tolerance: float) -> None:
    """Refuses a model in which a token's state depends on later tokens, since it would read its own answer."""
    if min(errors(states[:SHARED_TOKENS], own[0][:SHARED_TOKENS]).median() for states in own[1:]) > tolerance:
        raise UserError(
            f"In this {name} model, tokens see later ones, so it cannot learn to predict them. "
            "Choose a causal model, or set is_decoder in its config."
        )


def difference(found: Tensor, own: list[Tensor], tolerance: float) -> str | None:
    """Says how the states of rows end to end differ from those of each row alone, if they do."""
    by_row = [error[SHARED_TOKENS:] for error in errors(found, torch.cat(own)).split(LENGTHS)]
    # A short convolution reaches only the first tokens after a boundary.
    worst = max(*(error.median() for error in by_row), torch.stack([error[0] for error in by_row]).median())
    return f"its states differ by {worst:.2%} from those of its own forward" if worst > tolerance else None


def leak(lm: PreTrainedModel, states_of: Callable[[], Tensor], rows: list[Row]) -> str | None:
    """Makes the middle row's last token NaN, which shows in any row that it reaches, however faintly."""

    def poison(module: nn.Module, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        return embedded.masked_fill((inputs[0] == int(rows[1].input_ids[-1]))[..., None], torch.nan)

    with lm.get_input_embeddings().register_forward_hook(poison):
        first, _, last = states_of().split(LENGTHS)
    return None if first.isfinite().all() and last.isfinite().all() else "one row reaches into another"


def probe_logits(head: Head, device: torch.device) -> Tensor:
    """Returns raw logits from which `fit_head` can tell a scale and a soft cap."""
    logits = torch.linspace(-40, 40, head.out_features, device=device)
    logits[:2] = torch.tensor([2.0**-10, 2.0**40])
    return logits


def fit_head(name: str, head: Head, raw: Tensor, final: Tensor) -> None:
    """Sets the head to turn `raw` logits into the model's `final` ones, and refuses a model where it cannot."""

    def agrees() -> bool:
        return torch.allclose(head.final_logits(raw.clone())[2 : len(final)], final[2:], rtol=1e-5, atol=1e-5)

    head.vocab_size = len(final)
    if not agrees() or bool(head.softcap) != bool(final[1] < 2**20):
        head.logit_scale, head.softcap = float(final[0] / raw[0]), float(final[1]) if final[1] < 2**20 else None
    if not agrees():
        raise UserError(
            f"This {name} model changes its logits by more than a scale and a soft cap, which the chunked loss cannot "
            "follow. Add that step to Head.final_logits in fast_lm/model/head.py."
        )
