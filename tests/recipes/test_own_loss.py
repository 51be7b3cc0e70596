"""Losses on logits, and the edits in examples/ as `llm-recipes new` applies them."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import TrainerCallback

from common.run.curves import panels_of
from llm_recipes import new
from tests import reference
from tests.decoders import make_decoder
from tests.harness import ROOT, refused, run
from tests.reference import assert_same_run, assert_same_weights, chat_rows, stock_model, with_adapter
from tests.tiny import make_pairs, make_tokenizer, write_jsonl

STEPS, RATE = 4, 3e-3
SETTINGS = {"max_steps": STEPS, "learning_rate": RATE, "lora_r": 4}
SMOOTHED = """
def smoothed(logits, targets):
    loss = torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)
    return loss + 0.01 * logits.logsumexp(-1) ** 2, {"accuracy": logits.argmax(-1) == targets}
"""


def edit(recipe, folder, call):
    source = (ROOT / "recipes" / f"{recipe}.py").read_text().replace("# ---- config", SMOOTHED)
    source, count = re.subn(r"token_losses = (engine|model)\(batch\)", f"token_losses = {call}", source)
    assert count == 1
    (folder / "mine.py").write_text(source)
    return folder / "mine.py"


def summed(per_token):
    def loss_of(model, rows):
        total = 0
        for ids, labels in rows:
            ids, labels = torch.tensor([ids]), torch.tensor(labels[1:])
            total += per_token(model(input_ids=ids).logits[0, :-1], labels.clamp(min=0), ids)[labels != -100].sum()
        return total / sum(label != -100 for _, labels in rows for label in labels)

    return loss_of


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("qlora_moe", {"lora_r": 4}),
        ("coder_sft", {}),
        ("zero_lora", {"zero_stage": 3, "seed": 42}),
        ("lit_lora_pretrain", {"use_lora": False, "seed": 42}),
    ],
)
def test_a_loss_on_soft_capped_logits_under_each_engine(recipe, flags, pairs, tmp_path):
    base = make_decoder(tmp_path / "base", "gemma2", final_logit_softcapping=1.5)
    flags |= {"model": base, "output_dir": tmp_path / "run", **pairs, "max_steps": 1, "learning_rate": 0, "ranks": 2}
    small_chunks = "import fast_lm.ops.cross_entropy as ops; ops.CHUNK_LOGITS['cpu'] = 32 * 272"
    result = run(edit(recipe, tmp_path, r"\1(batch, smoothed)"), before=small_chunks, **flags)
    model = with_adapter(stock_model(base, 4), result.final) if recipe == "qlora_moe" else stock_model(base)
    rows, scope = chat_rows(pairs["data"]), {"torch": torch}
    exec(SMOOTHED, scope)
    (step,) = reference.steps_of(rows, 1, 42)
    expected = reference.train(model, [step], step, [0], loss_of=summed(lambda x, y, _: scope["smoothed"](x, y)[0]))
    for key in ("train/loss", "train/grad_norm"):
        assert result.series(key) == pytest.approx(expected[key], rel=1e-4)
    accuracy = summed(lambda x, y, _: x.argmax(-1) == y)(model, step).item()
    assert result.series("train/accuracy") == pytest.approx([accuracy]) and "accuracy" in panels_of(
        {"": result.metrics}
    )


@pytest.mark.parametrize(
    ("recipe", "inner"),
    [("coder_sft", "self.model"), ("zero_lora", "engine.module"), ("lit_lora_pretrain", "engine.module")],
)
def test_going_around_the_engine_is_an_error(recipe, inner, model_of, pairs, tmp_path):
    mine = edit(recipe, tmp_path, f"{inner}.hidden_states(batch).sum(-1)")
    assert "engine(batch, loss_function)" in refused(
        mine, model=model_of(), output_dir=tmp_path / "run", ranks=2, **pairs
    )


@pytest.fixture
def example(model_of, pairs, tmp_path):
    """Runs an example alone, and checks it against a run on two ranks that is resumed. Returns it, and its start."""

    def example(name, tolerance=reference.FP32, **flags):
        new.copy_recipe("qlora_moe", str(path := tmp_path / f"my_{name}.py"), name)
        diff = new.edits_of(ROOT / "recipes" / "qlora_moe.py")[name].read_text()
        assert len(re.findall(r"(?m)^[+-](?!\+\+|--)", diff)) <= 60
        flags = {"model": model_of("mixtral"), **pairs, **SETTINGS} | flags
        start = run(path, output_dir=tmp_path / "start", **flags | {"learning_rate": 0, "max_steps": 1})
        alone = run(path, output_dir=tmp_path / "alone", micro_batch_size=3, **flags)
        run(path, output_dir=tmp_path / "two", ranks=2, ep_size=2, stop_after_steps=2, **flags)
        assert_same_run(two := run(path, output_dir=tmp_path / "two", ranks=2, **flags), alone, tolerance)
        assert_same_weights(two, alone)
        return two, with_adapter(
            stock_model(model_of("mixtral"), 4), start.final
        ) if "add_tokens" not in flags else None

    return example


def test_dpo_equals_trl(example, model_of, tmp_path):
    from trl import DPOConfig, DPOTrainer

    rows = [
        row | {"chosen": row.pop("response"), "rejected": other["response"] + "!"}
        for row, other in zip(make_pairs(9), make_pairs(9, 5), strict=True)
    ]
    rows = [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in rows]
    sharegpt = [
        {"conversations": [{"from": "human", "value": row["prompt"]}]}
        | {key: {"from": "gpt", "value": row[key]} for key in ("chosen", "rejected")}
        for row in rows
    ]
    data, held_out = (
        write_jsonl(tmp_path / "pairs.jsonl", rows[:5] + sharegpt[5:]),
        write_jsonl(tmp_path / "held.jsonl", sharegpt[:3]),
    )
    # Only on its training rows does a random model gain a margin.
    result, model = example("dpo", data=data, eval_data=held_out, weight_decay=0, accept="held_out_leak")
    tokenizer, logs = make_tokenizer(), []

    def ids_of(row):
        prompt = tokenizer.encode(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        return {"prompt_ids": prompt} | {
            f"{key}_ids": tokenizer.encode(f"{row[key]}<|im_end|>") for key in ("chosen", "rejected")
        }

    steps = [[ids_of(row) for row in step] for step in reference.steps_of(rows, STEPS, seed=42)]

    class OnOurSteps(DPOTrainer):
        def _prepare_dataset(self, dataset, *args):
            return dataset

        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(steps, batch_size=None, collate_fn=self.data_collator)

    class Log(TrainerCallback):
        def on_log(self, *args, **kwargs):
            logs.append(kwargs["logs"])

    settings = {
        "max_steps": STEPS,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "beta": 0.1,
    }
    config = DPOConfig(
        tmp_path / "trl",
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        router_aux_loss_coef=0,
        **settings,
    )
    OnOurSteps(
        model, args=config, train_dataset=Dataset.from_list(steps[0]), processing_class=tokenizer, callbacks=[Log()]
    ).train()
    for ours, theirs in (("loss", "loss"), ("grad_norm", "grad_norm"), ("margin", "rewards/margins")):
        assert result.series(f"train/{ours}") == pytest.approx(
            [log[theirs] for log in logs[:STEPS]], rel=1e-4, abs=1e-5 * (ours == "margin")
        )
    assert result.plan["rows"] == 9 and result.series("eval/accuracy")[0] == 0 < result.series("eval/margin")[-1]
    assert "needs the columns" in refused(
        tmp_path / "my_dpo.py", model=model_of(), data=write_jsonl(tmp_path / "sft.jsonl", make_pairs(3)), cwd=tmp_path
    )


@pytest.mark.parametrize("with_teacher", [True, False])
def test_distill_equals_full_logits(with_teacher, example, model_of, pairs):
    folder = model_of("granitemoe", vocab_size=280) if with_teacher else model_of("mixtral")
    result, model = example("distill", teacher=folder if with_teacher else None, temperature=2, kl_weight=0.7)
    teacher = stock_model(folder, None if with_teacher else 4).requires_grad_(False)

    def per_token(logits, targets, ids):
        p = (teacher(input_ids=ids).logits[0, :-1, :272] / 2).softmax(-1)
        kl = F.kl_div((logits / 2).log_softmax(-1), p, reduction="none").sum(-1)
        return 0.7 * 4 * kl + 0.3 * F.cross_entropy(logits, targets, reduction="none")

    steps = reference.steps_of(chat_rows(pairs["data"]), STEPS, seed=42)
    expected = reference.train(
        model, steps, chat_rows(pairs["eval_data"]), [RATE] * STEPS, weight_decay=0.01, loss_of=summed(per_token)
    )
    assert_same_run(result, expected)
    assert result.series("eval/kl")[-1] > 0


def test_muon_is_torchs_on_each_expert_and_resumes_beside_adamw(example, tmp_path):
    # Newton-Schulz magnifies rounding up to 3.4445^5 = 485 times, and a sum in another order differs by about 1e-6.
    result, _ = example("muon", {"loss": 1e-4, "norm": 1e-3}, add_tokens="red")
    fields = {
        key.split("/")[1] for key in json.loads((result.folder / "checkpoint-4/checkpoint.json").read_text())["tensors"]
    }
    assert {"momentum", "exp_avg"} <= fields
    muon = __import__("runpy").run_path(str(tmp_path / "my_muon.py"))["Muon"]
    for shape in ((3, 4, 24), (3, 24, 4)):
        stack, singles = torch.zeros(shape), [torch.zeros(shape[1:]) for _ in range(3)]
        optimizers = muon([stack], 0.1, 0.1), torch.optim.Muon(singles, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
        for seed in range(3):
            stack.grad = (
                torch.randn(shape, generator=torch.manual_seed(seed)) * torch.tensor([1, 1e3, 1e-3])[:, None, None]
            )
            for single, grad in zip(singles, stack.grad, strict=True):
                single.grad = grad.clone()
            for optimizer in optimizers:
                optimizer.step()
        assert (stack - torch.stack(singles)).norm() < 0.03 * stack.norm()  # torch's works in bf16


@pytest.mark.parametrize("name", ["dpo", "distill", "muon", "reward", "ema"])
def test_an_example_runs_on_its_sample(name, model_of, tmp_path):
    new.copy_recipe("qlora_moe", str(tmp_path / "mine"), name)
    assert "Done:" in run(tmp_path / "mine.py", model=model_of("mixtral"), max_steps=1, cwd=tmp_path).output
