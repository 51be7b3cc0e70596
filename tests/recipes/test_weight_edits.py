"""Edits that touch the weights or the data reach the result: on two ranks, under ZeRO-3, and over a resume."""

import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, TrainerCallback

from common import UserError
from common.checkpoint import Checkpoint
from llm_recipes import new
from tests import reference
from tests.harness import command, refused, run
from tests.reference import assert_same_run, assert_same_weights, chat_rows, mean_loss, stock_model, with_adapter
from tests.tiny import make_pairs, make_tokenizer, write_jsonl

STEPS, RATE = 4, 3e-3
SETTINGS = {"max_steps": STEPS, "learning_rate": RATE}
ZERO3 = {"deepspeed": "ds_configs/zero3.json"}
LOOP = "    for step in run.steps():\n"


def copy_of(recipe, folder, *changes, edit=None):
    path = folder / f"mine_{len(list(folder.glob('mine_*')))}.py"
    new.copy_recipe(recipe, str(path), edit)
    source = path.read_text()
    for old, changed in changes:
        assert old in source, old
        source = source.replace(old, changed)
    path.write_text(source)
    return path


@pytest.fixture
def everywhere(model_of, pairs, tmp_path):
    """Runs a copy alone, and holds against that a run that changes its engine at each of two resumes."""

    def everywhere(path, **flags):
        flags = {"model": model_of("mixtral"), **pairs, **SETTINGS, "lora_r": 4, "weight_decay": 0.1} | flags
        alone = run(path, output_dir=tmp_path / "alone", **flags)
        flags |= {"output_dir": tmp_path / "two", "ranks": 2}
        run(path, stop_after_steps=1, ep_size=2 if flags["model"] == model_of("mixtral") else None, **flags)
        run(path, stop_after_steps=3, **flags, **ZERO3)
        run(path, **flags)
        shutil.rmtree(tmp_path / "two" / "final")  # as if killed after the last checkpoint
        (tmp_path / "two" / "completed").unlink()
        two = run(path, **flags, **ZERO3)
        assert_same_run(two, alone)
        assert_same_weights(two, alone)
        assert [line["step"] for line in two.metrics] == list(range(STEPS + 1))
        return two

    return everywhere


@pytest.fixture
def start_of(model_of, pairs, tmp_path):
    """The result of a copy that takes no real step."""

    def start_of(path, **flags):
        flags = {"model": model_of("mixtral"), **pairs, "lora_r": 4} | flags
        return run(path, output_dir=tmp_path / "start", learning_rate=0, max_steps=1, **flags).final

    return start_of


@pytest.fixture(scope="module")
def preferences(tmp_path_factory):
    rows = [
        {"prompt": row["prompt"], "chosen": row["response"], "rejected": other["response"] + "!"}
        for row, other in zip(make_pairs(9), make_pairs(9, 5), strict=True)
    ]
    folder = tmp_path_factory.mktemp("preferences")
    files = {"data": write_jsonl(folder / "a.jsonl", rows), "eval_data": write_jsonl(folder / "b.jsonl", rows[:3])}
    return rows, files | {"accept": "held_out_leak"}


def texts_of(row):
    prompt = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
    return prompt, {key: f"{row[key]}<|im_end|>" for key in ("chosen", "rejected")}


def trl_series(kind, config, model, steps, folder, **settings):
    logs = []

    class OnOurSteps(kind):
        def _prepare_dataset(self, dataset, *args):
            return dataset

        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(steps, batch_size=None, collate_fn=self.data_collator)

    class Log(TrainerCallback):
        def on_log(self, *args, **kwargs):
            logs.append(kwargs["logs"])

    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
    arguments = config(folder, lr_scheduler_type="constant", **SETTINGS, **settings)
    data, tokenizer = Dataset.from_list(steps[0]), make_tokenizer()
    OnOurSteps(model, args=arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Log()]).train()
    return {key: [log[key] for log in logs[:STEPS]] for key in ("loss", "grad_norm")}


def assert_series(result, expected):
    for key, values in expected.items():
        assert result.series(f"train/{key}") == pytest.approx(values, rel=1e-4), key


@pytest.mark.parametrize(("recipe", "bits"), [("qlora_moe", 4), ("coder_sft", None)])
def test_dpo_after_a_first_stage_equals_trl(recipe, bits, preferences, model_of, pairs, tmp_path):
    from trl import DPOConfig, DPOTrainer

    flags = {"model": model_of(), **pairs, **SETTINGS}
    first = run("coder_sft", "--use_lora", modules_to_save="none", output_dir=tmp_path / "first", **flags)
    model = with_adapter(stock_model(model_of(), bits), first.final)
    rows, files = preferences
    flags |= files | {"init_adapter": first.folder, "weight_decay": 0, "lr_scheduler_type": "constant"}
    path = copy_of(recipe, tmp_path, edit="dpo")
    run(path, output_dir=tmp_path / "run", stop_after_steps=2, **flags)
    shutil.rmtree(first.folder)
    result = run(path, output_dir=tmp_path / "run", ranks=2, **flags, **ZERO3)

    encode = make_tokenizer().encode
    ids = [
        {"prompt_ids": encode(prompt)} | {f"{key}_ids": encode(text) for key, text in answers.items()}
        for prompt, answers in map(texts_of, rows)
    ]
    assert result.series("train/loss")[0] == pytest.approx(math.log(2))
    assert_series(
        result, trl_series(DPOTrainer, DPOConfig, model, reference.steps_of(ids, STEPS, 42), tmp_path / "trl")
    )
    assert not (result.final / "state").exists()


@pytest.mark.parametrize("recipe", ["qlora_moe", "coder_sft"])
@pytest.mark.parametrize("use_lora", [False, True])
def test_any_result_of_coder_sft_starts_dpo(recipe, use_lora, preferences, model_of, pairs, tmp_path):
    base = model_of(tie_word_embeddings=True)
    first = run("coder_sft", model=base, use_lora=use_lora, output_dir=tmp_path / "first", **pairs, **SETTINGS)
    flags = {"init_adapter" if use_lora else "model": first.final, **pairs, **preferences[1], **SETTINGS}
    losses = run(copy_of(recipe, tmp_path, edit="dpo"), output_dir=tmp_path / "run", **flags).series("eval/loss")
    assert losses[0] == pytest.approx(math.log(2)) and losses[-1] < 0.68


def test_distill_without_a_teacher_stays_near_its_first_stage(model_of, pairs, tmp_path):
    flags = {"model": model_of(), **pairs, **SETTINGS}
    first = run("coder_sft", "--use_lora", bits=4, output_dir=tmp_path / "first", **flags)
    path = copy_of("qlora_moe", tmp_path, edit="distill")
    result = run(path, init_adapter=first.folder, output_dir=tmp_path / "run", **flags)
    before, after = (with_adapter(stock_model(model_of(), 4), own.final) for own in (first, result))
    divergences = []
    for ids, labels in chat_rows(pairs["eval_data"]):
        log_p, log_q = (model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1) for model in (before, after))
        divergences.append((log_p.exp() * (log_p - log_q)).sum(-1)[torch.tensor(labels[1:]) != -100])
    found = result.series("eval/kl")
    assert [found[0], found[-1]] == pytest.approx([0, torch.cat(divergences).mean().item()], rel=1e-3, abs=1e-6)


def test_reward_equals_trl_and_loads_as_a_classifier(
    everywhere, start_of, preferences, model_of, tmp_path, monkeypatch
):
    from trl import RewardConfig, RewardTrainer

    def classifier(adapter):
        model = AutoModelForSequenceClassification.from_pretrained(model_of(), num_labels=1, pad_token_id=1)
        model.model = stock_model(model_of(), 4).model
        return PeftModel.from_pretrained(model, adapter, is_trainable=True)

    def held_out_loss(model):
        scores = [[model(torch.tensor([row[key]])).logits[0, 0] for key in row] for row in ids[:3]]
        return sum(-F.logsigmoid(chosen - rejected).item() for chosen, rejected in scores) / 3

    (rows, files), encode = preferences, make_tokenizer().encode
    ids = [
        {f"{key}_ids": encode(f"{prompt}{text}\n") for key, text in answers.items()}
        for prompt, answers in map(texts_of, rows)
    ]
    path = copy_of("qlora_moe", tmp_path, edit="reward")
    result = everywhere(path, model=model_of(), weight_decay=0, **files)
    model = classifier(start_of(path, model=model_of(), **files))
    steps = reference.steps_of(ids, STEPS, 42)
    assert_series(result, trl_series(RewardTrainer, RewardConfig, model, steps, tmp_path / "trl"))
    assert held_out_loss(classifier(result.final)) == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)

    command("export", result.folder, format="merged", dtype="fp32", output_dir=tmp_path / "merged")
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    monkeypatch.chdir(model_of().parent)  # a result has only the name of a local base
    stock = AutoModelForSequenceClassification.from_pretrained(result.final, num_labels=1)
    assert held_out_loss(merged) == pytest.approx(held_out_loss(stock), rel=1e-4)


def assert_stock_libraries_get_the_held_out_loss(result, base, pairs):
    model = with_adapter(stock_model(base, 4), result.final)
    loss = mean_loss(model, chat_rows(pairs["eval_data"])).item()
    assert loss == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)


def test_the_result_of_ema_is_the_average(everywhere, start_of, model_of, pairs, tmp_path):
    path = copy_of("qlora_moe", tmp_path, edit="ema")
    result = everywhere(path, ema_decay=0.6, save_steps=1, keep_checkpoints=4)
    name = "model.layers.0.self_attn.q_proj.lora_B"
    steps = range(1, STEPS + 1)
    expected = sum(0.4 * 0.6 ** (STEPS - n) * Checkpoint(result.folder / f"checkpoint-{n}").read(name) for n in steps)
    torch.testing.assert_close(reference.final_tensors(result)[f"base_model.model.{name}.weight"], expected)
    torch.testing.assert_close(load_file(result.final / "state" / "ema.safetensors")[name], expected)
    assert_stock_libraries_get_the_held_out_loss(result, model_of("mixtral"), pairs)


FREEZE = """        for name, weight in model.lm.named_parameters():
            if "lora_" in name and ".layers.0." in name and step in (2, 3):
                weight.requires_grad_(step == 3)
"""


def test_freezing_at_the_start_and_for_a_while_is_as_in_plain_torch(everywhere, start_of, model_of, pairs, tmp_path):
    call = "    add_adapters(lm, config, adapters)\n"
    for_good = "    lm.model.layers[1].self_attn.requires_grad_(False)\n"
    path = copy_of("qlora_moe", tmp_path, (call, call + for_good), (LOOP, LOOP + FREEZE))
    result = everywhere(path)
    model = with_adapter(stock_model(model_of("mixtral"), 4), start_of(path))
    model.base_model.model.model.layers[1].self_attn.requires_grad_(False)
    steps = reference.steps_of(chat_rows(pairs["data"]), STEPS, seed=42)

    def loss_of(model, rows):
        for name, weight in model.named_parameters():
            if "lora_" in name and ".layers.0." in name:
                weight.requires_grad_(rows is not steps[1])
        return mean_loss(model, rows)

    held_out = chat_rows(pairs["eval_data"])
    assert_same_run(result, reference.train(model, steps, held_out, [RATE] * STEPS, weight_decay=0.1, loss_of=loss_of))
    assert_stock_libraries_get_the_held_out_loss(result, model_of("mixtral"), pairs)


@pytest.mark.parametrize(
    ("recipe", "place", "flags"),
    [
        ("coder_sft", "        self.run.start_step(state.global_step + 1)\n", {"use_lora": True}),
        ("zero_lora", LOOP, {"lora_dim": 4, "zero_stage": 2}),
        ("lit_lora_pretrain", LOOP, {"warmup_steps": 0}),
    ],
)
def test_under_each_engine_a_copy_freezes_adds_a_module_and_calls_the_model(
    recipe, place, flags, model_of, pairs, tmp_path
):
    names = "        run = self.run\n        step, model = run.step, run.model\n" * (recipe == "coder_sft")
    calls = """        ids = torch.tensor([[5, 6, 7]])
        best = model.lm(input_ids=ids).logits[0, -1].argmax()
        assert best == model.lm.generate(ids, max_new_tokens=2, do_sample=False)[0, 3] or config.lora_dropout
        getattr(model, "reshard", list)()
"""
    own = "    lm = empty_model(config" + (", quantization_of(config))\n" if recipe == "coder_sft" else ")\n")
    head = "    lm.value = torch.nn.Linear(64, 1)\n    lm.register_buffer('calls', torch.tensor(3))\n"
    engine = "model" if recipe == "coder_sft" else "engine"
    loss = f"{engine}(lambda m: m(batch) + m.lm.value(m.hidden_states(batch)[batch.label_positions])[:, 0] ** 2)"
    if recipe == "lit_lora_pretrain":  # FSDP's root cannot be entered twice
        loss = loss.replace("m(batch)", "m.forward(batch)")
    changes = (place, place + names + FREEZE + calls.replace(" or config.lora_dropout", "")), (own, own + head)
    path = copy_of(recipe, tmp_path, *changes, (f"= {engine}(batch)", f"= {loss}"))
    flags |= {
        "model": model_of(),
        "lora_dropout": 0,
        "gradient_checkpointing": True,
        "save_steps": 1,
        **pairs,
        **SETTINGS,
    }
    alone = run(path, output_dir=tmp_path / "alone", keep_checkpoints=4, **flags | {"zero_stage": None})
    run(path, output_dir=tmp_path / "two", ranks=2, stop_after_steps=2, **flags)
    two = run(path, output_dir=tmp_path / "two", ranks=2, **flags)
    assert_same_run(two, alone)
    assert_same_weights(two, alone)

    first, second, third = (Checkpoint(tmp_path / "alone" / f"checkpoint-{step}") for step in (1, 2, 3))
    name = "model.layers.0.self_attn.q_proj.lora_B"
    assert torch.equal(first.read(name), second.read(name)) and not torch.equal(second.read(name), third.read(name))
    assert not torch.equal(first.read("value.weight"), second.read("value.weight"))
    saved = {key.removeprefix("base_model.model."): x for key, x in reference.final_tensors(two).items()}
    assert saved["value.weight"].shape == (1, 64) and saved["calls"] == 3


def test_a_frozen_weight_of_the_base_can_be_unfrozen_or_changed(model_of, pairs, tmp_path):
    changes = """        if step == 2:
            model.lm.model.norm.requires_grad_(True)
            model.lm.model.layers[0].input_layernorm.weight.data *= 1.5
"""
    path = copy_of("qlora_moe", tmp_path, (LOOP, LOOP + changes))
    flags = {"model": model_of(), **pairs, **SETTINGS}
    alone = run(path, output_dir=tmp_path / "alone", **flags)
    run(path, output_dir=tmp_path / "two", ranks=2, stop_after_steps=2, **flags)
    assert_same_run(two := run(path, output_dir=tmp_path / "two", ranks=2, **flags), alone)
    assert not reference.final_tensors(two)["base_model.model.model.norm.weight"].equal(
        stock_model(model_of()).model.norm.weight
    )
    assert_stock_libraries_get_the_held_out_loss(two, model_of(), pairs)
    assert "Have it train in build_model" in refused(path, output_dir=tmp_path / "zero", **flags, **ZERO3)


def test_notes_keep_their_keys_and_added_groups_their_weights_over_a_resume(model_of, pairs, tmp_path):
    changes = """        counts = run.notes.setdefault("counts", {})
        counts[1] = counts.get(1, 0) + 1
        if step == 1:
            norms = [block.input_layernorm.weight.requires_grad_(True) for block in model.blocks()]
            optimizer.add_param_group({"params": norms, "weight_decay": 0.5})
        run.metrics.log(step, {"count": counts[1], "groups": len(optimizer.param_groups)})
"""
    path = copy_of("qlora_moe", tmp_path, (LOOP, LOOP + changes))
    flags = {"model": model_of(), "output_dir": tmp_path / "run", **pairs, **SETTINGS}
    run(path, stop_after_steps=2, **flags)
    result = run(path, **flags)
    assert result.series("count") == list(range(1, STEPS + 1)) and result.series("groups") == [2] * STEPS


@pytest.mark.parametrize(
    ("recipe", "flags"), [("qlora_moe", {}), ("qlora_moe", ZERO3), ("lit_lora_pretrain", {"warmup_steps": 0})], ids=str
)
def test_a_group_keeps_a_rate_of_its_own(recipe, flags, model_of, pairs, tmp_path):
    adapters = 'weights[0]["params"]'  # A and B alternate
    groups = f'[{{"params": {adapters}[::2]}}, {{"params": {adapters}[1::2], "lr": 16 * config.learning_rate}}]'
    path = copy_of(recipe, tmp_path, ("(config.optim)(weights,", f"(config.optim)({groups},"))
    run(path, model=model_of(), output_dir=tmp_path / "run", **pairs, **SETTINGS | {"max_steps": 1}, **flags)
    moved = Checkpoint(tmp_path / "run" / "checkpoint-1").read("model.layers.0.mlp.up_proj.lora_B")
    assert moved.abs().max() == pytest.approx(16 * RATE, rel=1e-3)  # from zero, Adam's first step is the rate


def test_routers_train_if_build_model_unfreezes_them_at_its_very_end(everywhere, model_of, pairs, tmp_path):
    change = "    for router in model.routers():\n        router.requires_grad_(True)\n"
    result = everywhere(copy_of("qlora_moe", tmp_path, ("    return model\n", change + "    return model\n")))
    trained = reference.final_tensors(result)["base_model.model.model.layers.0.mlp.gate.weight"]
    assert (trained - stock_model(model_of("mixtral")).model.layers[0].mlp.gate.weight).abs().max() > RATE
    assert_stock_libraries_get_the_held_out_loss(result, model_of("mixtral"), pairs)


def test_after_a_reset_the_optimiser_takes_a_first_step_under_each_engine(everywhere, tmp_path):
    name = "model.layers.0.self_attn.q_proj.lora_B"
    reset = f"        if step == 3:\n            run.reset_optimizer([{name!r}])\n"
    everywhere(copy_of("qlora_moe", tmp_path, (LOOP, LOOP + reset)), weight_decay=0, save_steps=1)
    before, after = (Checkpoint(tmp_path / "alone" / f"checkpoint-{step}").read(name) for step in (2, 3))
    assert (after - before).abs().quantile(0.1) == pytest.approx(RATE, rel=1e-2)


def test_what_a_recipe_does_after_its_last_step_reaches_every_export(model_of, pairs, tmp_path):
    end = "    run.finish("
    path = copy_of("zero_lora", tmp_path, (end, "    run.model.lm.model.norm.weight.data.fill_(2)\n" + end))
    result = run(path, model=model_of(), output_dir=tmp_path / "run", zero_stage=1, **pairs, **SETTINGS)
    command("export", result.folder, format="merged", output_dir=tmp_path / "out")
    for folder in (result.final, tmp_path / "out"):
        assert (load_file(folder / "model.safetensors")["model.norm.weight"] == 2).all()
        assert "changed the weights after that" in (folder / "README.md").read_text()


def test_what_could_not_reach_the_result_is_refused_before_training(model_of, pairs, tmp_path):
    made = "    model = FastLM(lm, config)\n"
    for change, words in (
        ("    lm.model.norm = torch.nn.Sequential(lm.model.norm)\n", "moved or removed model.norm.weight"),
        ("    model.head = torch.nn.Linear(2, 2)\n", "Make it model.lm.head"),
    ):
        path = copy_of("qlora_moe", tmp_path, (made, made + change))
        assert words in refused(path, model=model_of(), output_dir=tmp_path / "run", **pairs)
        assert not (tmp_path / "run").exists()


def test_rows_are_weighted_by_a_column(everywhere, start_of, model_of, pairs, tmp_path):
    rows = [row | {"weight": number % 3 * 0.75} for number, row in enumerate(make_pairs(10))]
    held_out = [row | {"weight": "1"} for row in make_pairs(3, seed=1)]
    files = {"data": write_jsonl(tmp_path / "a.jsonl", rows), "eval_data": write_jsonl(tmp_path / "b.jsonl", held_out)}
    path = copy_of(
        "qlora_moe",
        tmp_path,
        ("prepare_data(config, tokenizer)", 'prepare_data(config, tokenizer, columns=("weight",))'),
        ("token_losses.sum()", '(batch.row_sums(token_losses) @ batch.columns["weight"])'),
    )
    result = everywhere(path, **files)
    model = with_adapter(stock_model(model_of("mixtral"), 4), start_of(path, **files))
    (step,) = reference.steps_of(list(zip(chat_rows(files["data"]), rows, strict=True)), 1, seed=42)
    counts = [sum(label != -100 for label in labels) for (_, labels), _ in step]
    total = sum(mean_loss(model, [ids]).item() * row["weight"] * n for (ids, row), n in zip(step, counts, strict=True))
    assert result.series("train/loss")[0] == pytest.approx(total / sum(counts), rel=1e-4)
    assert_stock_libraries_get_the_held_out_loss(result, model_of("mixtral"), pairs)
    assert "line 1: this recipe needs a number in the column 'weight'" in refused(
        path, model=model_of(), **pairs, cwd=tmp_path
    )


def test_new_lists_its_edits_and_minds_another_common(tmp_path):
    with pytest.raises(UserError, match="qlora_moe has distill, dpo, ema, grpo, muon, reward, stock"):
        new.copy_recipe("qlora_moe", str(tmp_path / "a"), "x")
    (tmp_path / "common").mkdir()
    (tmp_path / "common" / "__init__.py").touch()
    with pytest.raises(UserError, match="a folder of its own"):
        new.copy_recipe("qlora_moe", str(tmp_path / "a"))
    new.copy_recipe("qlora_moe", str(tmp_path / "experiments" / "a"))
