"""--init_adapter, --add_tokens, --mix and --eval_samples, and the knobs that the recipes share."""

import json
import shutil
from collections import Counter

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, get_scheduler

from common.data import load_tokenizer, prepare_data
from common.errors import UserError
from common.parser import parse
from common.run.metrics import read_metrics
from recipes import coder_sft, zero_lora
from tests import reference
from tests.decoders import make_decoder
from tests.harness import command, refused, run
from tests.reference import assert_same_weights, chat_rows, mean_loss, stock_model, with_adapter
from tests.tiny import make_pairs, make_tokenizer, tuning_flags, write_jsonl

LORA = {
    "qlora_moe": {},
    "coder_sft": {"use_lora": True, "modules_to_save": "none"},
    "zero_lora": {"only_optimize_lora": True},
    "lit_lora_pretrain": {},
}
QUICK = {"max_steps": 3, "learning_rate": 1e-2, "lora_r": 4, "lora_dropout": 0, "warmup_steps": 0}


@pytest.mark.parametrize(
    ("recipe", "family", "first", "second"),
    [
        ("qlora_moe", "mixtral", {"use_rslora": True, "system_prompt": "Be brief", "prompt_format": "plain"}, {}),
        ("coder_sft", "granitemoe", {"use_lora": True}, {"deepspeed": "zero3.json"}),
        ("zero_lora", "llama", {}, {"zero_stage": 2}),
        ("lit_lora_pretrain", "llama", {"add_tokens": "blue one"}, {"add_tokens": "<unused>"}),
    ],
)
def test_a_second_stage_begins_at_the_first_ones_loss(recipe, family, first, second, model_of, pairs, tmp_path):
    model = model_of(family, vocab_size=272 if family != "llama" else 259)
    one = run(recipe, model=model, output_dir=tmp_path / "one", **pairs, **QUICK, **first)
    flags = {"init_adapter": one.folder, "output_dir": tmp_path / "two", "max_steps": 2, **pairs, **second}
    two = run(recipe, ranks=2, stop_after_steps=1, **flags)
    before, after = one.series("eval/loss")[0], one.series("eval/loss")[-1]
    # One more token in the softmax costs a little.
    assert two.series("eval/loss")[0] == pytest.approx(after, rel=1e-2 if "add_tokens" in second else 1e-5)
    assert after < 0.95 * before
    shutil.rmtree(one.folder)
    output = run(recipe, **flags).output
    assert "Done:" in output and "has changed" not in output


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoe", {"target_modules": ["q_proj", "lm_head"], "use_rslora": True, "alpha_pattern": {"q_proj": 3}}),
        ("granitemoe", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen3_moe", {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("llama", {"target_modules": ["up_proj"], "trainable_token_indices": [5, 87]}),
    ],
)
def test_an_adapter_of_stock_peft_is_trained_further(family, settings, model_of, pairs, tmp_path):
    torch.manual_seed(0)
    model = get_peft_model(stock_model(model_of(family)), LoraConfig(r=2, lora_alpha=5, **settings)).eval()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "peft")
    held_out = chat_rows(pairs["eval_data"])
    flags = {"init_adapter": tmp_path / "peft", "output_dir": tmp_path / "run", "max_steps": 2, **pairs}
    run("coder_sft", stop_after_steps=1, **flags)
    result = run("coder_sft", **flags)
    assert result.series("eval/loss")[0] == pytest.approx(mean_loss(model, held_out).item(), rel=1e-5)
    reloaded = with_adapter(stock_model(model_of(family)), result.final)
    assert result.series("eval/loss")[1] == pytest.approx(mean_loss(reloaded, held_out).item(), rel=1e-5)


@pytest.mark.parametrize("rows", [260, 320])
def test_a_stock_adapter_with_a_resized_vocabulary(rows, model_of, pairs, tmp_path):
    (tokenizer := make_tokenizer()).add_tokens(["XX"])
    (base := stock_model(model_of())).resize_token_embeddings(rows)
    settings = LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"], init_lora_weights=False
    )
    (model := get_peft_model(base, settings).eval()).save_pretrained(tmp_path / "peft")
    tokenizer.save_pretrained(tmp_path / "peft")
    command("export", tmp_path / "peft", "--format", "merged", "--dtype", "fp32", "--output_dir", tmp_path / "merged")
    ids = torch.tensor([[5, 259, 7]])
    torch.testing.assert_close(stock_model(tmp_path / "merged")(ids).logits[..., :260], model(ids).logits[..., :260])
    assert "cannot be left out" in refused(
        "coder_sft", init_adapter=tmp_path / "peft", modules_to_save="none", cwd=tmp_path, **pairs
    )


def test_samples_stay_within_a_table_of_positions(pairs, tmp_path):
    model = make_decoder(tmp_path / "base", "gpt2", n_positions=80)
    result = run(
        "qlora_moe", model=model, output_dir=tmp_path / "run", max_steps=1, max_length=80, eval_samples=3, **pairs
    )
    assert result.series("eval/exact_match") == [0, 0]


def test_what_a_second_stage_cannot_follow_is_refused(model_of, pairs, tmp_path):
    for name, more in (("plain", {}), ("dora", {"use_dora": True})):
        get_peft_model(stock_model(model_of()), LoraConfig(r=2, target_modules=["q_proj"], **more)).save_pretrained(
            tmp_path / name
        )
    flags = {"output_dir": tmp_path / "run", **pairs}
    assert "has rank 2" in refused("qlora_moe", init_adapter=tmp_path / "plain", lora_r=8, **flags)
    assert "use_dora" in refused("qlora_moe", init_adapter=tmp_path / "dora", **flags)
    assert "has no adapter" in refused("qlora_moe", init_adapter=model_of(), **flags)
    assert "as --init_adapter" in refused(
        "coder_sft", model=model_of(), resume_from_checkpoint=tmp_path / "plain", **flags
    )


@pytest.mark.parametrize(
    ("recipe", "family", "flags"),
    [
        ("qlora_moe", "mixtral", {"ranks": 2, "ep_size": 2}),
        ("coder_sft", "llama", {"ranks": 2, "deepspeed": "zero3.json", **LORA["coder_sft"]}),
        ("coder_sft", "granitemoe", {"use_lora": True, "max_steps": 99}),  # its logits are scaled down
    ],
)
def test_an_added_token_is_learned_and_reloads_in_stock_peft(recipe, family, flags, model_of, tmp_path):
    data, model = (
        write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"{n}", "response": "<go>"} for n in range(4)]),
        model_of(family, vocab_size=259, tie_word_embeddings=family != "llama"),
    )
    flags |= {
        "data": data,
        "eval_data": data,
        "accept": "held_out_leak",
        "add_tokens": "<go>,<other>",
        "dtype": "fp32",
        "eval_samples": 2,
        "lr_scheduler_type": "constant",
        "eval_steps": 99,
    }
    flags = QUICK | {"max_steps": 24, "lora_alpha": 4} | flags
    result = run(recipe, model=model, output_dir=tmp_path / "run", **flags)
    assert result.series("eval/exact_match") == [0, 1]
    tokenizer = AutoTokenizer.from_pretrained(result.final)
    assert tokenizer.encode("<go><other>") == [259, 260]
    prompts = [tokenizer.encode(f"<|im_start|>user\n{n}<|im_end|>\n<|im_start|>assistant\n") for n in range(4)]
    rows = [(ids + [259, 1], [-100] * len(ids) + [259, 1]) for ids in prompts]

    def loss_in(bits):
        base = stock_model(model, bits)
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        return mean_loss(PeftModel.from_pretrained(base, result.final).eval(), rows).item()

    as_trained, loss = loss_in(4 if recipe == "qlora_moe" else None), loss_in(None)  # a merge is unquantised
    assert as_trained == pytest.approx(result.series("eval/loss")[-1], rel=1e-4, abs=1e-6)
    command("merge", result.folder, "--dtype", "fp32")
    assert mean_loss(stock_model(result.folder / "merged"), rows).item() == pytest.approx(loss, rel=1e-4, abs=1e-6)


def test_each_data_set_has_its_share_of_a_mixture(model_of, tmp_path):
    files = [
        str(write_jsonl(tmp_path / f"{name}.jsonl", make_pairs(count, count))) for name, count in (("a", 10), ("b", 30))
    ]

    def epoch(number, **flags):
        flags = tuning_flags(model=str(model_of()), mix=files, eval_fraction=0, cache_dir=str(tmp_path), **flags)
        train = prepare_data(flags, load_tokenizer(flags)).train
        return [row.origin for start in range(0, 40, 7) for row in train.shuffled(1, number, start, start + 7)]

    assert len(set(epoch(0))) == 40 and sorted(epoch(0)) == sorted(epoch(1)) and epoch(0) != epoch(1)
    drawn = Counter(origin for number in range(3) for origin in epoch(number, mix_weights="3,1"))
    assert Counter(("a.jsonl" in origin, times) for origin, times in drawn.items()) == {(True, 9): 10, (False, 1): 30}
    with pytest.raises(UserError, match="needs 2 numbers"):
        epoch(0, mix_weights="3")


@pytest.mark.parametrize(
    ("recipe", "family", "flags"),
    [
        ("qlora_moe", "mixtral", {"ep_size": 2}),
        ("coder_sft", "llama", {}),
        ("zero_lora", "llama", {"zero_stage": 3}),
        ("lit_lora_pretrain", "llama", {}),
    ],
)
def test_samples_are_stock_answers_and_change_no_step(recipe, family, flags, model_of, pairs, tmp_path):
    flags |= (
        pairs | QUICK | LORA[recipe] | {"model": model_of(family), "ranks": 2, "lora_dropout": 0.1, "eval_steps": 9}
    )
    flags |= {
        "data": None,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0.5,
        "grad_clip": 0.5,
        "lora_targets": "all-linear",
    }
    mix = ["--mix", pairs["data"], write_jsonl(tmp_path / "more.jsonl", make_pairs(5, 7)), "--mix_weights", "3,1"]
    plain = run(recipe, *mix, output_dir=tmp_path / "plain", **flags)
    result = run(recipe, *mix, output_dir=tmp_path / "run", eval_samples=3, **flags)
    assert_same_weights(result, plain, exact=True)
    assert result.series("train/lr") == [0, 5e-3, 1e-2] and len(result.series("eval/exact_match")) == 2 + (
        recipe == "lit_lora_pretrain"
    )
    model, tokenizer = stock_model(model_of(family), 4 if recipe == "qlora_moe" else None), make_tokenizer()
    model = model if recipe == "zero_lora" else with_adapter(model, result.final)
    samples = [x for x in read_metrics(result.folder, "samples.jsonl") if x["step"] == 3 * (recipe != "zero_lora")]
    for sample, row in zip(samples, map(json.loads, pairs["eval_data"].open()), strict=True):
        ids = torch.tensor([tokenizer.encode(sample["prompt"])])
        answer = model.generate(input_ids=ids, max_new_tokens=2 * len(row["response"]) + 16, do_sample=False)
        assert sample["expected"] == row["response"] and sample["prompt"].endswith("assistant\n")
        assert sample["answer"] == tokenizer.decode(answer[0, ids.shape[1] :]).removesuffix("<|im_end|>")


def test_a_schedule_and_rslora_equal_the_libraries(model_of, pairs, tmp_path):
    flags = {"model": model_of("mixtral"), "use_rslora": True, "lr_scheduler_type": "cosine", **pairs, **QUICK}
    start = run("qlora_moe", output_dir=tmp_path / "start", **flags | {"learning_rate": 0, "max_steps": 1})
    result = run("qlora_moe", output_dir=tmp_path / "run", **flags | {"warmup_steps": 1, "max_steps": 4})
    scheduler = get_scheduler("cosine", torch.optim.SGD([torch.zeros(1)], 1e-2), 1, 4)
    rates, steps = (
        [1e-2 * scheduler.lr_lambdas[0](step) for step in range(4)],
        reference.steps_of(chat_rows(pairs["data"]), 4, 42),
    )
    model = with_adapter(stock_model(model_of("mixtral"), 4), start.final)
    assert model.peft_config["default"].use_rslora
    reference.assert_same_run(
        result, reference.train(model, steps, chat_rows(pairs["eval_data"]), rates, weight_decay=0.01)
    )


def test_8_bit_adam_resumes_on_split_experts_and_is_refused_where_it_cannot(model_of, pairs, tmp_path):
    flags = {"model": model_of("mixtral"), "optim": "paged_adamw_8bit", **pairs, **QUICK, "lora_r": 16}
    alone = run("qlora_moe", output_dir=tmp_path / "alone", **flags)
    run("qlora_moe", output_dir=tmp_path / "run", ranks=2, stop_after_steps=1, **flags)
    run("qlora_moe", output_dir=tmp_path / "run", stop_after_steps=2, **flags)
    reference.assert_same_run(
        run("qlora_moe", output_dir=tmp_path / "run", ranks=2, **flags), alone, {"loss": 1e-3, "norm": 1e-2}
    )
    assert any(
        key.endswith("absmax1")
        for key in json.loads((alone.folder / "checkpoint-3/checkpoint.json").read_text())["tensors"]
    )
    for recipe, more in (
        ("coder_sft", {"deepspeed": "zero2.json"}),
        ("zero_lora", {"zero_stage": 2}),
        ("lit_lora_pretrain", {"force_fsdp": True}),
    ):
        assert "splits the optimiser's state" in refused(recipe, output_dir=tmp_path / recipe, **flags, **more)


def test_surprises_are_said(model_of, pairs, tmp_path, capsys):
    assert parse(zero_lora.Config, "--data a --data b --lora_r 8 --lora_dim 8".split()).data == "b"
    assert "a is not read" in capsys.readouterr().out
    with pytest.raises(UserError, match="--lora_r and --lora_dim are the same setting"):
        parse(zero_lora.Config, "--lora_r 8 --lora_dim 4".split())
    with pytest.raises(UserError, match="same setting"):
        parse(coder_sft.Config, "--grad_clip 2 --max_grad_norm 1".split(), coder_sft.TrainingArguments)
    flags = {"model": model_of(), "output_dir": tmp_path, **pairs}
    assert "does not use --lora_dropout" in run("coder_sft", "--dry_run", lora_dropout=0.2, **flags).output
    assert "same setting" in refused("coder_sft", warmup_ratio=0.1, warmup_steps=3, **flags)


@pytest.mark.parametrize(
    ("recipe", "gpus", "gib"), [("coder_sft", 1, 24), ("coder_sft", 8, 80), ("zero_lora", 1, 40), ("coder_sft", 1, 16)]
)
def test_the_plans_advice_makes_the_run_fit(recipe, gpus, gib, shared, tmp_path):
    shutil.copy(shared / "configs" / "Llama-3.1-8B.json", tmp_path / "config.json")
    flags = {"model": tmp_path, "plan_gpus": gpus, "gpu_memory_gb": gib, "output_dir": tmp_path / "plan"}
    advice = run(recipe, "--dry_run", **flags).output.partition("The run does not fit. It fits with: ")[2]
    assert advice and run(recipe, "--dry_run", *advice.splitlines()[0].split(), **flags).plan["fits"]


def test_a_callbacks_metric_chooses_the_best_model(model_of, pairs, tmp_path):
    method = "lambda self, args, state, control, metrics, **_: metrics.update(score=-abs(state.global_step - 2))"
    callback = f"type('Score', (TrainerCallback,), dict(on_evaluate={method}))()"
    (tmp_path / "mine.py").write_text(
        open(coder_sft.__file__).read().replace("callbacks=[]", f"callbacks=[{callback}]")
    )
    flags = {"model": model_of(), "max_steps": 3, "eval_steps": 1, "load_best_model_at_end": True, **pairs}
    result = run(tmp_path / "mine.py", output_dir=tmp_path / "run", metric_for_best_model="score", **flags)
    assert result.series("eval/score") == [-2, -1, 0, -1] and (result.folder / "completed").read_text() == "2\n"
    assert "'score'" in refused(
        tmp_path / "mine.py", output_dir=tmp_path / "other", metric_for_best_model="f1", **flags
    )
