"""What is served is what was trained: merges, exported templates and commands, and true scores."""

import json
import shlex
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from common.files import read_json
from common.flags import Flags
from fast_lm.inference.samples import Asker, Question
from fast_lm.weights.reader import Weights
from tests import published
from tests.decoders import make_decoder
from tests.harness import ROOT, command, refused, run
from tests.reference import chat_rows, mean_loss, stock_model
from tests.tiny import CHATML, make_fp8, make_pairs, make_tokenizer, write_jsonl


def tensors_of(folder):
    return {key: x for path in sorted(folder.glob("*.safetensors")) for key, x in load_file(path).items()}


def same_bytes(first, second):
    return torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))


def share_present(base, merged, exact):
    """From decoded weights alone."""
    before, after, wanted = (Weights(Flags(model=str(folder))) for folder in (base, merged, exact))
    names = [name for name in before.shapes if before.has(name)]
    update, change = (
        torch.cat([(own.read(name).float() - before.read(name).float()).flatten() for name in names])
        for own in (wanted, after)
    )
    return (update @ change / (update @ update)).item()


@pytest.fixture
def scores(pairs, tmp_path):
    def scores(path, *words, **flags):
        command("eval", path, *words, **{"data": pairs["eval_data"], "output": tmp_path / "scores.json"} | flags)
        return read_json(tmp_path / "scores.json")

    return scores


@pytest.mark.parametrize("lora_dim", [4, 0], ids=["merge", "full"])
def test_a_tiny_update_survives_bf16_repeatably(lora_dim, model_of, pairs, tmp_path):
    base = shutil.copytree(model_of(), tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    flags = pairs | {"model": base, "lora_dim": lora_dim, "max_steps": 2, "dtype": "bf16"}
    result = run("zero_lora", output_dir=tmp_path / "run", learning_rate=2e-4 if lora_dim else 2e-5, **flags)
    output = command("export", result.folder, format="merged", output_dir=tmp_path / "merged")
    command("export", result.folder, format="merged", output_dir=tmp_path / "exact", dtype="fp32")
    before, merged, exact = (tensors_of(folder) for folder in (base, tmp_path / "merged", tmp_path / "exact"))

    share = share_present(base, result.final, tmp_path / "exact")
    assert share == pytest.approx(1, abs=0.05)
    assert f"hold {share:.1%} of the update" in output
    key = "model.layers.0.mlp.up_proj.weight"
    assert (exact[key].bfloat16() == before[key]).float().mean() > 0.7  # what the nearest value would have lost
    assert (result.final / "model.safetensors").read_bytes() == (tmp_path / "merged/model.safetensors").read_bytes()
    assert same_bytes(merged["lm_head.weight"], before["lm_head.weight"]) == bool(lora_dim)


def fp8_with_ragged_blocks(model_of, folder):
    make_fp8(model_of("deepseek_v3"), folder / "published", folder / "twin", block=(24, 40))
    return folder / "published"


def in_format(write):
    def make(model_of, folder):
        method = published.FORMATS[write]
        return published.publish(model_of("mixtral"), folder, method, lambda key: "xperts" in key and write)[0]

    return make


def gpt_oss(model_of, folder):
    return published.publish_gpt_oss(make_decoder(folder / "source", "gpt_oss"), folder)[0]


@pytest.mark.parametrize(
    "make",
    [fp8_with_ragged_blocks, in_format(published.int4), in_format(published.nvfp4_modelopt), gpt_oss],
    ids=["deepseek_v3", "int4", "nvfp4", "gpt_oss"],
)
def test_a_merge_has_the_bases_own_format(make, model_of, pairs, tmp_path):
    base = make(model_of, tmp_path)
    result = run("qlora_moe", model=base, output_dir=tmp_path / "run", max_steps=2, learning_rate=3e-3, **pairs)
    command("merge", result.folder, output_dir=tmp_path / "merged", accept="lossy_export")
    command("merge", result.folder, output_dir=tmp_path / "exact", dtype="fp32", accept="lossy_export")
    before, after = tensors_of(base), tensors_of(tmp_path / "merged")
    assert {k: (x.shape, x.dtype) for k, x in after.items()} == {k: (x.shape, x.dtype) for k, x in before.items()}
    assert read_json(tmp_path / "merged/config.json") == read_json(base / "config.json")
    changed = [key for key in before if not same_bytes(before[key], after[key])]
    assert any("experts" in key for key in changed)
    assert not [
        key for key in changed if "scale" in key or "norm" in key or (make is not gpt_oss and ".3." in key[:16])
    ]
    assert share_present(base, tmp_path / "merged", tmp_path / "exact") == pytest.approx(1, abs=0.1)


def test_the_plan_for_a_merge_of_deepseek_v3_is_about_its_download(shared, tmp_path):
    shutil.copyfile(shared / "configs/DeepSeek-V3.json", tmp_path / "config.json")
    plan = run("qlora_moe", "--dry_run", model=tmp_path, plan_gpus=8, output_dir=tmp_path / "plan").plan
    assert plan["bytes_on_disk"]["merge"] == pytest.approx(688.6e9, rel=0.02)


def test_an_export_measures_its_gain_and_stops_if_it_has_lost_it(model_of, pairs, tmp_path):
    held_out = write_jsonl(tmp_path / "held_out.jsonl", make_pairs(12, seed=5))
    flags = pairs | {"model": model_of(), "eval_data": held_out, "max_steps": 12, "learning_rate": 0.01}
    result = run("qlora_moe", output_dir=tmp_path / "run", **flags)
    trained = result.series("eval/loss")[-1]

    output = command("merge", result.folder, "--onto_quantized", dtype="fp32", output_dir=tmp_path / "as_trained")
    assert mean_loss(stock_model(tmp_path / "as_trained"), chat_rows(held_out)).item() == pytest.approx(trained, 1e-4)
    assert f"trained {trained:.4f}, exported {trained:.4f}. It keeps 100% of the gain" in output

    for fault, words in [
        ("m.round_to = lambda x, dtype, _: (0 * x).to(dtype)", "of the held-out gain|of the update"),
        ("f = m.merge_lora; m.merge_lora = lambda b, d, u, s, t: f(b, d, u, s / 4, t)", "of the held-out gain"),
    ]:
        broken = {"before": f"import fast_lm.export.merged as m; {fault}", "output_dir": tmp_path / "out"}
        output = command("merge", result.folder, expect=2, **broken)
        assert any(own in output.partition("error:")[2] for own in words.split("|"))
        assert not (tmp_path / "out").exists()
    command("merge", result.folder, accept="lossy_export", **broken)


def test_an_engine_gets_the_runs_prompt_and_rope(scores, model_of, pairs, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ tone }}" + CHATML)
    rope = '{"rope_type": "linear", "factor": 4.0}'
    flags = {"system_prompt": "Be brief.", "chat_template_kwargs": '{"tone": "dry"}', "rope_scaling": rope}
    flags |= {"chat_template": tmp_path / "own.jinja", "model": model_of(), "max_steps": 1, "use_lora": True}
    result = run("coder_sft", output_dir=tmp_path / "run", **flags, **pairs)
    command("export", result.folder, format="merged", output_dir=tmp_path / "merged")
    output = command("export", result.folder, format="vllm", output_dir=tmp_path / "vllm")

    found = scores(result.folder, "--base", max_new_tokens=1)
    asked = [{"role": "user", "content": make_pairs(1, seed=1)[0]["prompt"]}]
    for folder in (result.final, tmp_path / "merged", tmp_path / "vllm"):
        sent = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            asked, tokenize=False, add_generation_prompt=True
        )
        assert sent == found["samples"][0]["prompt"]
        assert sent.startswith("dry<|im_start|>system\nBe brief.")
    assert "brief" not in scores(tmp_path / "merged", system_prompt="", max_new_tokens=1)["samples"][0]["prompt"]

    words = shlex.split(output.partition("Serve it: ")[2])
    assert json.loads(words[words.index("--hf-overrides") + 1])["rope_parameters"].items() >= json.loads(rope).items()
    assert words[words.index("--chat-template") + 1] == str(tmp_path / "vllm/chat_template.jinja")
    unscaled = run("coder_sft", output_dir=tmp_path / "unscaled", **flags | {"rope_scaling": None}, **pairs)
    assert found["base"]["loss"] == pytest.approx(unscaled.series("eval/loss")[0], rel=1e-5)
    assert found["base"]["loss"] != pytest.approx(result.series("eval/loss")[0], rel=1e-4)


def test_sglang_is_refused_what_it_would_skip(pairs, tmp_path):
    result = run(
        "qlora_moe", model=make_decoder(tmp_path / "base", "gpt_oss"), output_dir=tmp_path / "run", max_steps=1, **pairs
    )
    assert "SGLang cannot" in command("export", result.folder, format="sglang", output_dir=tmp_path / "out", expect=2)


def test_a_reward_model_is_read_at_the_token_that_was_trained(model_of, tmp_path):
    base = shutil.copytree(model_of(pad_token_id=1), tmp_path / "base")
    make_tokenizer(CHATML.replace("<|im_end|>\n", "<|im_end|>")).save_pretrained(base)
    command("new", "qlora_moe", "mine", edit="reward", cwd=tmp_path)
    rows = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no way"} for n in range(5)]
    flags = {
        "data": write_jsonl(tmp_path / "a.jsonl", rows[:4]),
        "eval_data": write_jsonl(tmp_path / "b.jsonl", rows[4:]),
    }
    result = run(tmp_path / "mine.py", model=base, output_dir=tmp_path / "run", max_steps=3, dtype="fp32", **flags)
    command("export", result.folder, "--onto_quantized", format="merged", dtype="fp32", output_dir=tmp_path / "merged")
    assert "pad_token_id" in command("export", result.folder, format="peft", output_dir=tmp_path / "peft", expect=2)

    model, tokenizer = (
        own.from_pretrained(tmp_path / "merged") for own in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    chats = [[{"role": "user", "content": "4?"}, {"role": "assistant", "content": text}] for text in ("yes", "no way")]
    chosen, rejected = model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]
    loss = -torch.nn.functional.logsigmoid(chosen - rejected).item()
    assert loss == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)


def test_eval_cuts_nothing_and_leaves_out_trained_rows(scores, model_of, tmp_path):
    rows = [{"prompt": f"{n}?", "response": f"First 3, and {'then ' * 20}{n}"} for n in range(6)]
    flags = {"data": write_jsonl(tmp_path / "a.jsonl", rows[:4]), "max_length": 48, "max_steps": 1, "dtype": "fp32"}
    flags |= {"model": model_of(), "eval_data": write_jsonl(tmp_path / "b.jsonl", rows[4:])}
    result = run("coder_sft", output_dir=tmp_path / "run", **flags)
    found = scores(result.folder, data=write_jsonl(tmp_path / "all.jsonl", rows), max_length=40, max_new_tokens=1)
    assert [sample["expected"] for sample in found["samples"]] == [row["response"] for row in rows[4:]]
    assert found["loss"] == pytest.approx(
        mean_loss(stock_model(result.final), chat_rows(flags["eval_data"])).item(), 1e-4
    )
    assert "--accept held_out_leak" in command("eval", result.folder, data=flags["data"], expect=2)
    assert scores(result.folder, data=flags["data"], accept="held_out_leak", max_new_tokens=1)["rows"] == 4
    assert "cuts the answer" in refused("coder_sft", output_dir=tmp_path / "scored", eval_score="number", **flags)


THINKS = CHATML.replace(
    "{{ m.content }}", "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)


@pytest.mark.parametrize("markers", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_only_the_answer_behind_a_finished_thought_is_scored(markers):
    opens, closes = markers
    tokenizer = make_tokenizer(THINKS.replace("<think>", opens).replace("</think>", closes))
    asker = Asker(tokenizer, [1], Flags(), "exact")
    for expected in ("12", f"{opens}3 x 4{closes}12"):
        question = Question("here", tokenizer.encode("assistant\n"), tokenizer.encode(expected), True, 9, True)
        assert asker.judge(question, f"{opens}4 + 8{closes}12", False)["exact_match"]
        assert asker.judge(question, "12", False)["exact_match"]
        unfinished = asker.judge(question, f"{opens}12", True)
        assert (unfinished["answer"], unfinished["unfinished_thought"], unfinished["exact_match"]) == ("", True, False)


def test_eval_sends_a_prompt_that_opens_a_thought(scores, model_of, tmp_path):
    base = shutil.copytree(model_of(), tmp_path / "base")
    make_tokenizer(THINKS.replace("assistant\n{% endif", "assistant\n<think>{% endif")).save_pretrained(base)
    found = scores(
        base,
        data=write_jsonl(tmp_path / "a.jsonl", [{"prompt": "3 x 4?", "response": "12"}]),
        score="number",
        max_new_tokens=2,
    )
    assert found["samples"][0]["prompt"].endswith("assistant\n<think>")
    assert (found["samples"][0]["expected"], found["score"]) == ("12", 0)


def test_a_hook_in_the_recipe_stops_eval(model_of, pairs, tmp_path):
    hook = "    lm.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output / 2)\n"
    line = "    model = FastLM(lm, config)\n"
    (tmp_path / "mine.py").write_text((ROOT / "recipes/qlora_moe.py").read_text().replace(line, hook + line))
    result = run(tmp_path / "mine.py", model=model_of(), output_dir=tmp_path / "run", max_steps=1, **pairs)
    for folder in (result.folder, result.folder / "checkpoint-1"):
        assert "--accept other_model" in command("eval", folder, data=pairs["eval_data"], expect=2)
    assert "--accept other_model" in command("merge", result.folder, expect=2)
    command("eval", result.folder, data=pairs["eval_data"], score="none", accept="other_model")


@pytest.mark.parametrize(
    "settings",
    [
        LoraConfig(use_dora=True),
        LoraConfig(init_lora_weights="pissa"),
        LoraConfig(target_modules=["embed_tokens", "q_proj"]),
        IA3Config(),
        PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    ],
    ids=["dora", "pissa", "embedding", "ia3", "prompt"],
)
def test_eval_takes_any_adapter_that_peft_loads(settings, scores, model_of, pairs, tmp_path):
    model = get_peft_model(stock_model(model_of()), settings)
    for weight in model.parameters():
        weight.data += weight.requires_grad * 0.05 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model = PeftModel.from_pretrained(stock_model(model_of()), tmp_path / "adapter")
    rows = chat_rows(pairs["eval_data"])
    total = sum(len(own) - own.count(-100) for _, own in rows)
    losses = [
        model(input_ids=torch.tensor([x]), labels=torch.tensor([y])).loss * (len(y) - y.count(-100)) for x, y in rows
    ]

    found = scores(tmp_path / "adapter", "--base", max_new_tokens=3, dtype="fp32")
    assert found["loss"] == pytest.approx(sum(losses).item() / total, rel=1e-4)
    assert found["base"]["loss"] == pytest.approx(mean_loss(stock_model(model_of()), rows).item(), rel=1e-4)
    if settings.is_prompt_learning:
        assert "cannot merge" in command("merge", tmp_path / "adapter", output_dir=tmp_path / "merged", expect=2)
    else:
        command("merge", tmp_path / "adapter", output_dir=tmp_path / "merged")
        assert mean_loss(stock_model(tmp_path / "merged"), rows).item() == pytest.approx(found["loss"], rel=1e-4)
