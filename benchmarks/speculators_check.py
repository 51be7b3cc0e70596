"""Checks our drafts against speculators' own model classes: a draft that it saves must give its logits here.

    .venv/bin/pip install --no-deps --target /tmp/speculators speculators==0.9.0 hs-connectors loguru \\
        pydantic-settings python-dotenv
    PYTHONPATH=/tmp/speculators .venv/bin/python -m benchmarks.speculators_check

Its pins differ from ours, so it is not among the requirements.
"""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import LlamaConfig, Qwen3Config

from common import Flags
from common.data import Batch, Row
from examples.eagle_draft import dspark
from fast_lm.export.draft import NORMS, TAPS, flat_settings, read_draft, read_files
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
    stored = read_draft(folder, {}, 8, Flags(cache_dir=str(folder)))
    stored.fill(ours := Draft(stored.settings, stored.vocabulary))
    ids, features = torch.randint(VOCAB, (TOKENS,)), 5 * torch.randn(TOKENS, 3 * WIDTH)
    theirs.lm_head.register_forward_hook(lambda module, inputs, logits: expected.append(logits[0]))
    theirs(features[None, :-1], ids[None, 1:], torch.zeros(1, TOKENS - 1, dtype=torch.long), ttt_steps=STEPS)
    batch = Batch([Row.of(np.array(ids.tolist()), np.array(ids.tolist()), "")], 1.0, torch.device("cpu"))
    found = ours.lm_head(ours.unroll(batch, features, theirs.embed_tokens(ids), STEPS)[0])
    return max(float((found[k, k:] - expected[k][: TOKENS - 1 - k]).abs().max()) for k in range(STEPS))


@torch.no_grad()
def dspark_differences(folder: Path) -> tuple[float, float]:
    """Returns how far the logits and the loss differ, on the same anchors."""
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import core as dflash
    from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig, core

    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    layer = Qwen3Config(num_attention_heads=4, num_key_value_heads=2, attn_implementation="eager", **sizes)
    settings = {"block_size": 7, "markov_rank": 8, "mask_token_id": 3, "aux_hidden_state_layer_ids": [1, 2, 4]}
    settings |= {"draft_vocab_size": VOCAB, "enable_confidence_head": False}
    theirs = DSparkDraftModel(DSparkSpeculatorConfig(transformer_layer_config=layer, **settings)).eval()
    for weight in theirs.parameters():
        weight.data = 0.3 * torch.randn_like(weight) + (weight.dim() == 1)
    theirs.save_pretrained(folder)

    # Their cross-entropy takes the target's best token, so the row is the target's own.
    features, last = 5 * torch.randn(40, 3 * WIDTH), torch.randn(40, WIDTH)
    p = theirs.verifier_lm_head(theirs.verifier_norm(last)).softmax(-1)
    ids = p.argmax(-1).roll(1)
    labels = torch.where((torch.arange(40) > 5) & (torch.arange(40) < 30), ids, -100)
    batch = Batch([Row.of(ids.numpy(), labels.numpy(), "")], 1.0, torch.device("cpu"))
    config = dspark.Config(anchors=12)
    blocks = dspark.draw_blocks(config, batch.rows[0], 7, epoch=0)
    anchors = torch.from_numpy(blocks.anchors), torch.ones(12, dtype=torch.bool)
    eager = resolve_loss_config('{"ce": 0.1, "tv": 1.8}', "eager")  # their `tv` is half the L1 distance
    inputs = (
        features[None],
        ids[None],
        (labels != -100).roll(-1)[None],
        last[None],
        torch.zeros(1, 40, dtype=torch.long),
    )
    with (
        mock.patch.object(dflash, "select_anchors", return_value=anchors),
        mock.patch.object(core, "compute_metrics", wraps=core.compute_metrics) as metrics,
    ):
        their_loss = theirs(*inputs, loss_config=eager, tv_loss_fn=eager["tv"][0], max_anchors=12)[1]

    stated, tensors = read_files(folder, folder)
    target = mock.Mock(embed=theirs.embed_tokens, head_matrix=theirs.lm_head.weight, vocabulary_digest=None)
    target.read_files.return_value = flat_settings(stated), tensors
    target.model.config.get_text_config.return_value = layer
    target.states.return_value, target.chunk.return_value = {"features": features, "last": p[labels != -100]}, 2**20
    target.distributions = lambda rows, places: rows[places]
    ours = dspark.make_draft(config, *dspark.read_draft(config, target, str(folder)))
    with mock.patch.object(dspark, "slot_losses", wraps=dspark.slot_losses) as losses:
        our_sum = dspark.compute_loss(config, mock.Mock(wraps=ours, module=ours), target, batch, epoch=0)[0]
    counted = torch.from_numpy(blocks.weights.flatten() > 0)
    logits = (losses.call_args.args[1] - metrics.call_args.args[0][0, counted]).abs().max()
    return float(logits), abs(float(our_sum / counted.sum() / their_loss) - 1)  # they divide by the slots, unweighted


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        logits, loss = dspark_differences(Path(folder))
    print(f"DSpark: logits differ by {logits:.1e}, and the loss by {loss:.1e}")
    if not max(logits, loss) < 1e-4:
        raise SystemExit("That is more than rounding.")
    for norms in ([], ["fc_norm", "norm_output"], ["norm_before_fc", "norm_before_residual", "norm_output"]):
        with tempfile.TemporaryDirectory() as folder:
            most = difference(norms, Path(folder))
        print(f"{', '.join(norms) or 'no further norms'}: logits differ by {most:.1e}")
        if not most < 1e-4:
            raise SystemExit("That is more than rounding.")


if __name__ == "__main__":
    main()
