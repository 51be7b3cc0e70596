"""The EAGLE-3 authors' training algorithm, written plainly: the target's logits for the whole row, and at each unroll
step a T x T block of scores and the draft's logits at every position.

It stands in for speculators, whose trainer needs an accelerator. It borrows the recipe's layers, start and loss mask,
so that the first losses can be compared. Unlike the authors' trainer, it normalises the teacher only once a row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks.peers import DEVICE, read_flags, report_trained, train_row_by_row
from common import ranks
from recipes.eagle_draft import STEP_WEIGHT, Config, Draft, derive_draft_config


def unrolled_loss(draft: Draft, target: Any, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        output = target(input_ids=ids, output_hidden_states=True, use_cache=False)
        features = torch.cat([output.hidden_states[tap][0] for tap in draft.taps], dim=-1)
        trained = labels[0] != -100
        counted = trained & torch.isin(output.logits[0].argmax(-1), draft.vocabulary)
        teacher = output.logits[0].index_select(1, draft.vocabulary).float().softmax(-1)
        del output
    length, steps = ids.shape[1], Config.ttt_steps
    tokens, counted, teacher = F.pad(ids[0], (0, steps)), F.pad(counted, (0, steps)), F.pad(teacher, (0, 0, 0, steps))
    causal = torch.full((length, length), -torch.inf, device=DEVICE, dtype=features.dtype).triu(1)
    state, keys, values, total = draft.fc(features), [], [], torch.zeros((), device=DEVICE)
    for step in range(steps):
        shifted = slice(1 + step, 1 + step + length)
        positions = torch.arange(length, device=DEVICE) + step
        projected = draft.midlayer.project(target.get_input_embeddings()(tokens[shifted]), state, positions)
        query, key, value = (x.transpose(0, 1) for x in projected)
        keys.append(key.repeat_interleave(len(query) // len(key), dim=0))
        values.append(value.repeat_interleave(len(query) // len(value), dim=0))
        query = query * query.shape[-1] ** -0.5
        scores = [query @ keys[0].mT + causal, *((query * own).sum(-1, keepdim=True) for own in keys[1:])]
        shares = torch.cat(scores, dim=-1).softmax(-1, dtype=torch.float32).to(query.dtype)
        attended = shares[..., :length] @ values[0]
        for index, own in enumerate(values[1:]):
            attended = attended + shares[..., length + index, None] * own
        state = draft.midlayer.finish(state, attended.transpose(0, 1))
        log_q = draft.lm_head(draft.norm(state)).float().log_softmax(-1)
        total = total - STEP_WEIGHT**step * ((teacher[shifted] * log_q).sum(-1) * counted[shifted]).sum()
    return total / trained.sum()


def main() -> None:
    import deepspeed

    flags, rows = read_flags()
    ranks.connect(even_alone=True)
    target = AutoModelForCausalLM.from_pretrained(flags.model, dtype=flags.dtype, device_map=DEVICE).eval()
    original = Config(model=flags.model, draft_norms="none").choose_automatic_values()
    settings = derive_draft_config(original, target.config, None)
    seen = {label for row in rows for label in row["labels"]} | {target.config.eos_token_id}
    by_priority = sorted(range(settings["vocab_size"]), key=lambda token: token not in seen)
    torch.manual_seed(Config.seed)
    draft = Draft(settings, sorted(by_priority[: settings["draft_vocab_size"]])).to(DEVICE)
    draft.lm_head.weight.data.copy_(target.get_output_embeddings().weight[draft.vocabulary])
    report_trained(flags.output_dir, draft.parameters())
    config = {"train_batch_size": 1, "gradient_clipping": 0.5, "zero_optimization": {"stage": 2}}
    config["bf16"] = {"enabled": flags.dtype == torch.bfloat16}
    optimizer = torch.optim.AdamW(draft.parameters(), 1e-4, betas=(0.9, 0.95), weight_decay=0, fused=True)
    engine = deepspeed.initialize(model=draft, optimizer=optimizer, config=config)[0]

    def step(ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = unrolled_loss(draft, target.requires_grad_(False), ids, labels)
        engine.backward(loss)
        engine.step()
        return loss

    train_row_by_row(flags.output_dir, rows, step)


if __name__ == "__main__":
    main()
