"""Rows that are made inside a step: the grpo edit, and the variations on it that the docs show."""

import json
import re

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

from llm_recipes import new
from tests import reference
from tests.harness import ROOT, refused, run
from tests.reference import assert_same_weights, stock_model, with_adapter
from tests.tiny import make_pairs, make_tokenizer, write_jsonl

STEPS, RATE, ANSWERS = 3, 3e-3, 3
REWARDS = """
import os

def vowels(answer, expected, row):
    assert expected == "" and row["prompt"]
    vowels.calls += 1
    assert vowels.calls <= int(os.environ.get("MOST_CALLS", 1000))
    return sum(letter in "aeiouAEIOU" for letter in answer) + len(answer) / row["scale"]

vowels.calls = 0

def nothing(answer, expected, row):
    return 0
"""
RECORD = """
import json, fast_lm
sample = fast_lm.AnswerSampler.sample
def recorded(self, *arguments):
    groups = sample(self, *arguments)
    if len(groups[0]) > 1:
        print("ANSWERS", json.dumps([[x.prompt, x.tokens, x.score] for answers in groups for x in answers]))
    return groups
fast_lm.AnswerSampler.sample = recorded
"""


@pytest.fixture
def grpo(model_of, tmp_path):
    """Runs the edit on prompts alone."""
    path = new.copy_recipe("qlora_moe", str(tmp_path / "my_grpo.py"), "grpo")
    (tmp_path / "rewards.py").write_text(REWARDS)
    prompts = [{"prompt": row["prompt"], "scale": 50} for row in make_pairs(15)]
    usual = {
        "model": model_of("mixtral"), "data": write_jsonl(tmp_path / "prompts.jsonl", prompts), "eval_fraction": 0.2,
        "reward": f"{tmp_path}/rewards.py:vowels", "num_generations": ANSWERS, "max_new_tokens": 24, "dtype": "fp32",
        "global_batch_size": 3, "max_steps": STEPS, "learning_rate": RATE, "lora_r": 4, "weight_decay": 0,
    }  # fmt: skip

    def grpo(name, launch=run, **flags):
        return launch(path, output_dir=tmp_path / name, **usual | flags)

    grpo.path = path
    return grpo


def test_grpo_equals_trl_on_two_ranks_and_over_a_failed_reward(grpo, model_of, tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    start = grpo("start", learning_rate=0, max_steps=1)
    alone = grpo("alone", micro_batch_size=2, generation_batch_size=4, before=RECORD)
    failed = grpo("two", refused, ranks=2, ep_size=2, env={"MOST_CALLS": str(3 + 2 * 3 * ANSWERS)})
    assert "vowels fails on this row" in failed and "Step 2 is saved" in failed
    two = grpo("two", ranks=2)
    for key in ("train/loss", "train/grad_norm", "train/reward", "train/tokens", "eval/reward"):
        assert two.series(key) == pytest.approx(alone.series(key), rel=1e-4, abs=1e-7), key
    assert_same_weights(two, alone)
    assert "took the held-out reward from" in two.output

    steps = [json.loads(line) for line in re.findall(r"ANSWERS (.*)", alone.output)]
    tokenizer, logs, waiting = make_tokenizer(), [], list(steps)
    answers = [answer for step in steps for answer in step]
    assert all(tokenizer.decode(prompt).endswith("<|im_start|>assistant\n") for prompt, _, _ in answers)
    assert len({tuple(tokens) for _, tokens, _ in answers}) == len(answers) == STEPS * 3 * ANSWERS
    assert len({len(tokens) for _, tokens, _ in answers}) > 1, "some answers must stop, and others be cut"

    def rollout(prompts, trainer):
        prompt_ids, completion_ids, scores = map(list, zip(*waiting.pop(0), strict=True))
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None, "scores": scores}

    class Log(TrainerCallback):
        def on_log(self, *args, **kwargs):
            logs.append(kwargs["logs"])

    config = GRPOConfig(
        tmp_path / "trl", use_cpu=True, bf16=False, report_to="none", save_strategy="no", router_aux_loss_coef=0,
        max_steps=STEPS, learning_rate=RATE, lr_scheduler_type="constant", logging_steps=1, num_generations=ANSWERS,
        per_device_train_batch_size=3 * ANSWERS,
    )  # fmt: skip
    GRPOTrainer(
        with_adapter(stock_model(model_of("mixtral"), 4), start.final), lambda scores, **_: scores, config,
        Dataset.from_list([{"prompt": "unused"}] * 9), processing_class=tokenizer, callbacks=[Log()],
        rollout_func=rollout,
    ).train()  # fmt: skip
    for key in ("loss", "grad_norm", "reward"):
        assert alone.series(f"train/{key}") == pytest.approx([log[key] for log in logs[:STEPS]], rel=1e-4, abs=1e-7)
    assert any(abs(loss) > 1e-3 for loss in alone.series("train/loss"))


def test_a_run_that_could_learn_nothing_is_refused(grpo, tmp_path):
    assert "15 rows have none" in grpo("run", refused, reward="exact")
    assert "nothing was learned" in grpo("run", refused, reward=f"{tmp_path}/rewards.py:nothing", max_steps=1)
    assert "no room for a prompt" in grpo("run", refused, max_length=25)
    assert "needs a prompt" in grpo("run", refused, data=write_jsonl(tmp_path / "text.jsonl", [{"text": "a b"}]))


def with_documented_changes(path, *numbers):
    changes = re.findall(r"(?s)```diff\n(.*?)```", (ROOT / "docs" / "own_answers.md").read_text())
    source = new.apply_diff(path.read_text(), "".join(f"@@\n{changes[number]}" for number in numbers))
    path.write_text(source.replace("from fast_lm import ", "from fast_lm import load_teacher, "))


def test_rejection_sampling_of_the_docs_is_cross_entropy_on_the_rewarded_answers(grpo, model_of, tmp_path):
    with_documented_changes(grpo.path, 0, 1)
    (tmp_path / "rare.py").write_text("def has_e(answer, expected, row):\n    return 'e' in answer\n")
    result = grpo("run", reward=f"{tmp_path}/rare.py:has_e", learning_rate=0, max_steps=5, before=RECORD)
    model, expected = stock_model(model_of("mixtral"), 4), []
    for line in re.findall(r"ANSWERS (.*)", result.output):
        rows = [(prompt + tokens, [-100] * len(prompt) + tokens) for prompt, tokens, score in json.loads(line) if score]
        expected.append(reference.mean_loss(model, rows).item() if rows else 0)
    assert 0 in expected and any(expected)
    assert result.series("train/loss") == pytest.approx(expected, rel=1e-4)


def test_distillation_of_the_docs_is_the_reverse_kl_on_the_sampled_answers(grpo, model_of):
    with_documented_changes(grpo.path, 1, 2, 3, 4, 5)
    grpo.path.write_text(grpo.path.read_text().replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(model_of())))
    result = grpo("run", max_steps=1, before=RECORD.replace("len(groups[0]) > 1", "self.run.step"))
    models, total, count = (stock_model(model_of("mixtral"), 4), stock_model(model_of())), 0, 0
    for prompt, tokens, _ in json.loads(re.findall(r"ANSWERS (.*)", result.output)[0]):
        logits = (model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] for model in models)
        total += torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in logits)).sum()
        count += len(tokens)
    assert result.series("train/loss") == pytest.approx([total.item() / count], rel=1e-4)
