"""Checks our draft against speculators' own model class: a draft that it saves must give its logits here.

    .venv/bin/pip install --no-deps --target /tmp/speculators speculators==0.9.0 hs-connectors loguru \\
        pydantic-settings python-dotenv
    PYTHONPATH=/tmp/speculators .venv/bin/python -m benchmarks.speculators_check

Its pins differ from ours, so it is not among the requirements.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig

from common.data import Batch, Row
from fast_lm.export.draft import NORMS, TAPS, read_draft
from recipes.eagle_draft import Draft

WIDTH, VOCAB, DRAFT_VOCAB, TOKENS, STEPS = 32, 50, 20, 12, 3


def their_draft(norms: list[str]) -> Any:
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
    layer = LlamaConfig(
        num_attention_heads=4, num_key_value_heads=2, rope_theta=500.0, attn_implementation="eager", **sizes
    )
    settings = {name: name in norms for name in NORMS} | {TAPS: [1, 2, 4], "draft_vocab_size": DRAFT_VOCAB}
    model = Eagle3DraftModel(Eagle3SpeculatorConfig(transformer_layer_config=layer, **settings)).eval()
    for weight in model.parameters():
        weight.data = 0.3 * torch.randn_like(weight) + (weight.dim() == 1)
    ids = torch.randperm(VOCAB)[:DRAFT_VOCAB].sort().values
    model.d2t, model.t2d = ids - torch.arange(DRAFT_VOCAB), torch.isin(torch.arange(VOCAB), ids)
    return model


@torch.no_grad()
def difference(norms: list[str], folder: Path) -> float:
    theirs, expected = their_draft(norms), []
    theirs.save_pretrained(folder)
    stored = read_draft(folder, {}, 8, folder)
    stored.fill(ours := Draft(stored.settings, stored.vocabulary))
    ids, features = torch.randint(VOCAB, (TOKENS,)), 5 * torch.randn(TOKENS, 3 * WIDTH)
    theirs.lm_head.register_forward_hook(lambda module, inputs, logits: expected.append(logits[0]))
    theirs(features[None, :-1], ids[None, 1:], torch.zeros(1, TOKENS - 1, dtype=torch.long), ttt_steps=STEPS)
    batch = Batch([Row.of(np.array(ids.tolist()), np.array(ids.tolist()), "")], 1.0, torch.device("cpu"))
    found = ours.lm_head(ours.unroll(batch, features, theirs.embed_tokens(ids), STEPS)[0])
    return max(float((found[k, k:] - expected[k][: TOKENS - 1 - k]).abs().max()) for k in range(STEPS))


def main() -> None:
    torch.manual_seed(0)
    for norms in ([], ["fc_norm", "norm_output"], ["norm_before_fc", "norm_before_residual", "norm_output"]):
        with tempfile.TemporaryDirectory() as folder:
            most = difference(norms, Path(folder))
        print(f"{', '.join(norms) or 'no further norms'}: logits differ by {most:.1e}")
        if not most < 1e-4:
            raise SystemExit("That is more than rounding.")


if __name__ == "__main__":
    main()
