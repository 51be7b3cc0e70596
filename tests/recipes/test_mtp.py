"""The mtp edit, against transformers' own MTP module."""

import re
import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from common.data import Batch, Row
from common.flags import Flags
from fast_lm.drafts import MtpHead
from fast_lm.weights.reader import Weights
from tests.decoders import make_with_mtp, rows_of
from tests.harness import ROOT, command, refused, run
from tests.reference import assert_same_run, assert_same_weights, chat_rows
from tests.tiny import make_fp8, make_pairs, write_jsonl

SCRIPT = ROOT / "examples" / "eagle_draft" / "mtp.py"


def stock_with_head(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    config = model.config.get_text_config()
    config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = 1, ["full_attention"], ["sparse"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{config.num_hidden_layers}\..*"]
    return model, MtpModel.from_pretrained(model)


@torch.no_grad()
def drafted_logits(model, head, ids, last, steps):
    """The head's logits for the tokens after ids[last + 1], as an engine drafts them if each guess is right."""
    states = model.get_decoder()(input_ids=torch.tensor([ids[: last + 1]])).last_hidden_state
    logits = []
    for step in range(steps):
        tokens = torch.tensor([ids[1 : last + 2 + step]])
        output = head.forward_layer(0, states, 1 + torch.arange(tokens.shape[1])[None], None, input_ids=tokens)
        states = torch.cat([states, output[:, -1:]], dim=1)
        logits.append(head.shared_head(output[0, -1]))
    return torch.stack(logits)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "glm4_moe", "glm4_moe_lite"])
@torch.no_grad()
def test_the_logits_of_training_and_of_decoding_equal_those_of_transformers(model_type, tmp_path):
    folder, script = make_with_mtp(tmp_path, model_type), runpy.run_path(str(SCRIPT))
    script["Draft"].unroll.__globals__["QUERIES_AT_A_TIME"] = 16
    target = script["open_target"](script["Config"](model=str(folder), dtype="fp32"))
    target.loaded().check()
    draft, rows = script["Draft"](target, MtpHead(target).loaded()), rows_of()
    batch = Batch([Row.of(np.array(row), np.array(row), "test") for row in rows], 1.0, torch.device("cpu"))
    features, embedded = target.states(batch, draft.taps)["features"], target.embed(batch.input_ids)
    logits = draft.lm_head(draft.unroll(batch, features, embedded, 3)[0]).split([len(row) - 1 for row in rows], dim=1)

    model, head = stock_with_head(folder)
    for row, last in ((0, 0), (0, 33), (1, 15), (2, 16)):
        found = torch.stack([logits[row][step, last + step] for step in range(3)])
        torch.testing.assert_close(found, drafted_logits(model, head, rows[row], last, 3), rtol=0, atol=1e-4)
    cache = []
    state, first = draft.decode(embedded[1:21], draft.fuse(features[:20]), cache)
    decoded = torch.cat([first, draft.decode(embedded[21:22], state, cache)[1]])
    torch.testing.assert_close(decoded, drafted_logits(model, head, rows[0], 19, 2), rtol=0, atol=1e-4)


def test_a_glm_on_two_ranks_and_over_a_resume_and_its_merged_result(pairs, tmp_path):
    base = make_with_mtp(tmp_path / "base", "glm4_moe")
    tuning = {"lora_targets": "q_proj,lm_head", "max_steps": 2, "learning_rate": 1e-2}
    tuned = run("lit_lora_pretrain", model=base, output_dir=tmp_path / "tuned", **pairs, **tuning)
    flags = {"model": tuned.folder, "regenerate": False, "max_steps": 3, "learning_rate": 3e-3, "max_new_tokens": 8}
    flags |= pairs
    alone = run(SCRIPT, output_dir=tmp_path / "alone", **flags)
    flags |= {"output_dir": tmp_path / "two", "ranks": 2, "micro_batch_size": 1}
    run(SCRIPT, stop_after_steps=2, **flags)
    assert "Only its own recipe" in command("chat", tmp_path / "two", expect=2)
    two = run(SCRIPT, **flags)
    assert_same_run(two, alone)
    assert_same_weights(two, alone)

    command("merge", tuned.folder, output_dir=tmp_path / "merged")
    merged, result = (load_file(folder / "model.safetensors") for folder in (tmp_path / "merged", alone.final))
    changed = {key for key in merged if not torch.equal(merged[key], result[key])}
    in_head = {key for key in merged if key.startswith("model.layers.4.")}
    assert changed == {key for key in in_head if not re.search(r"mlp\.(experts|gate)\.|embed_tokens", key)}
    assert torch.equal(result["model.layers.4.shared_head.head.weight"], result["lm_head.weight"])

    model, head = stock_with_head(alone.final)
    losses = []
    for ids, labels in chat_rows(pairs["eval_data"]):
        with torch.no_grad():
            output = model(input_ids=torch.tensor([ids]), output_hidden_states=True)
            positions, tokens = torch.arange(1, len(ids))[None], torch.tensor([ids[1:]])
            states = head.forward_layer(0, output.hidden_states[-1][:, :-1], positions, None, input_ids=tokens)
        each = -(output.logits[0, 1:].softmax(-1) * head.shared_head(states[0]).log_softmax(-1)).sum(-1)
        losses.append(each[torch.tensor(labels[1:]) != -100])
    assert torch.cat(losses).mean().item() == pytest.approx(alone.series("eval/ploss_0")[-1], rel=1e-4)


def test_an_fp8_model_keeps_its_format_in_bf16_training(pairs, tmp_path):
    make_fp8(make_with_mtp(tmp_path / "base", "glm4_moe"), tmp_path / "fp8", tmp_path / "twin", with_mtp=False)
    flags = pairs | {"dtype": "bf16", "regenerate": False, "max_steps": 3, "learning_rate": 1e-2}
    result = run(SCRIPT, model=tmp_path / "fp8", output_dir=tmp_path / "run", **flags)
    key = "model.layers.4.eh_proj.weight"
    before, after = (Weights(Flags(model=str(folder))) for folder in (tmp_path / "fp8", result.final))
    assert after.dtypes == before.dtypes
    (shard,) = (result.folder / "checkpoint-3").glob("*.safetensors")
    update = load_file(shard)["layer.eh_proj.weight/weight"] - before.stored(key)
    assert ((after.stored(key) - before.stored(key)) * update).sum() / update.square().sum() > 0.9


def tune_away_and_back(folder, last_steps=8, **changes):
    """Teaches a tiny Qwen3.5 an answer and fits its head to that; then tunes it to another answer, and its head again.
    Returns both runs of the edit, and the flags with which to measure them."""
    prompts = [{"prompt": row["prompt"]} for row in make_pairs(24)]
    both = {"data": write_jsonl(folder / "prompts.jsonl", prompts), "dtype": "fp32", "max_new_tokens": 24}
    flags = both | {"eval_fraction": 0.25, "global_batch_size": 4, "micro_batch_size": 4, "max_steps": 8}
    flags |= {"learning_rate": 5e-3, "eval_steps": 8, "save_steps": 8}

    def teach(name, model, answer, **more):
        data = write_jsonl(folder / f"{name}.jsonl", [row | {"response": answer} for row in prompts])
        tuning = {"dtype": "fp32", "global_batch_size": 2, "max_steps": 20, "learning_rate": 1e-2, "eval_steps": 20}
        return run("coder_sft", model=model, data=data, output_dir=folder / name, **tuning | more)

    base = teach("base", make_with_mtp(folder / "random", "qwen3_5_text", **changes), "the quick brown fox")
    first = run(SCRIPT, model=base.final, output_dir=folder / "first", **flags)
    tuned = teach("tuned", first.final, "A LAZY DOG JUMPS", use_lora=True, modules_to_save="lm_head", bits=8)
    return (
        first,
        run(SCRIPT, model=tuned.folder, output_dir=folder / "second", **flags | {"max_steps": last_steps}),
        both,
    )


def test_a_qwen_that_was_tuned_away_from_its_head_wins_acceptance_back(tmp_path):
    first, second, _ = tune_away_and_back(tmp_path)
    base, old, new = map(float, re.findall(r"(?m)^  (\d\.\d+)  th", second.output))
    assert base == pytest.approx(first.series("test/acceptance_length")[-1], abs=1e-3)
    assert old + 1 < min(base, new)


def test_a_head_that_has_become_worse_is_written_only_if_accepted(pairs, tmp_path):
    gets_worse = """
import fast_lm.drafts, torch
lengths = [3, 2]
fast_lm.drafts.replay = lambda *_: torch.tensor([lengths.pop(0), 1.0])
"""
    flags = pairs | {"model": make_with_mtp(tmp_path / "base", "glm4_moe"), "output_dir": tmp_path / "run"}
    flags |= {"regenerate": False, "max_steps": 1, "micro_batch_size": 4}
    assert "is 2.000 at best, and the old head's 3.000" in refused(SCRIPT, before=gets_worse, **flags)
    assert not (tmp_path / "run" / "final").exists()
    assert (run(SCRIPT, accept="worse_head", **flags).final / "model.safetensors").exists()


def test_a_model_without_a_head_is_refused(model_of, pairs, tmp_path):
    assert "MTP heads are read for" in refused(SCRIPT, model=model_of(), output_dir=tmp_path / "run", **pairs)
    assert "have no MTP head" in refused(SCRIPT, model=model_of("glm4_moe"), output_dir=tmp_path / "run", **pairs)
