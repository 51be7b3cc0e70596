"""A run with default flags learns, or stops before its weights load."""

import json
import re
import runpy
import shlex
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from common.checkpoint import Checkpoint
from common.checks import CHECKS
from common.parser import parse
from common.run.choices import lora_rate
from common.run.resolve import resolve
from tests.harness import ROOT, command, refused, run
from tests.reference import chat_rows, final_tensors, mean_loss, stock_model
from tests.resumable import RECIPES
from tests.tiny import make_pairs, write_jsonl


def settings_of(result):
    return json.loads((result.folder / "run.json").read_text())["settings"]


def test_the_rate_falls_with_alpha_and_with_the_width():
    assert lora_rate(16, 4096) == 2.2e-4
    assert lora_rate(64, 1024) == lora_rate(16, 4096) < lora_rate(16, 1024)


def test_a_dry_run_shows_all_stops_after_its_preview_and_a_run_records_what_was_accepted(model_of, tmp_path):
    rows = [*make_pairs(3), {"prompt": "a", "response": "b" * 600}, {"prompt": "a", "response": "b", "choices": ["c"]}]
    flags = {"model": model_of(), "data": write_jsonl(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "run"}
    flags |= {"lora_r": 4, "max_steps": 2, "eval_fraction": 0}
    output = refused("coder_sft", "--dry_run", **flags)
    assert output.index("[[") < output.index("error:")
    assert "beyond the 512" in output
    assert re.search(r"--max_length \d+ keeps 99%", output)
    assert output.strip().endswith("--accept long_rows,unused_columns,unused_lora_flags")

    assert "Starting" not in refused("coder_sft", accept="long_rows,unused_columns", **flags)
    run("coder_sft", accept="long_rows,unused_columns,unused_lora_flags", stop_after_steps=1, **flags)
    assert "Done" in run("coder_sft", **flags).output  # a stored run needs no flag
    assert len(json.loads((tmp_path / "run" / "run.json").read_text())["accepted"]) == 3


def test_rows_that_do_not_fit_stop_the_run_and_name_a_length(model_of, tmp_path):
    rows = [*make_pairs(150), {"prompt": "a", "response": "b" * 2_000_000}]
    flags = {"model": model_of(max_position_embeddings=2**22), "data": write_jsonl(tmp_path / "rows.jsonl", rows)}
    flags |= {"eval_fraction": 0, "gpu_memory_gb": 5, "output_dir": tmp_path / "run"}
    length = re.search(r"do not fit. --max_length (\d+) keeps 99%", refused("coder_sft", "--dry_run", **flags))[1]
    assert run("coder_sft", "--dry_run", max_length=length, **flags).plan["fits"]


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [("qlora_moe", {}), ("coder_sft", {"use_lora": True}), ("zero_lora", {"lora_dim": 4}), ("lit_lora_pretrain", {})],
)
def test_default_lora_has_its_own_rate_a_small_batch_and_no_embedding(recipe, flags, model_of, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", make_pairs(110))
    flags |= {"model": model_of(), "data": data, "num_epochs": 1, "output_dir": tmp_path / "run"}
    result = run(recipe, stop_after_steps=1, **flags)
    settings = settings_of(result)
    assert settings["learning_rate"] == lora_rate(settings["lora_alpha"], stock_model(model_of()).config.hidden_size)
    assert settings["lora_alpha"] >= 8
    assert 50 <= result.plan["steps"] <= 110
    assert settings.get("warmup_steps", 0) <= result.plan["steps"] / 10
    names = Checkpoint(result.folder / "checkpoint-1").fields
    assert all("lora_" in name and "lm_head" not in name for name in names)
    assert settings_of(run(recipe, stop_after_steps=2, **flags)) == settings | {"stop_after_steps": 2}


@pytest.mark.parametrize("given", [None, 2e-3])
@pytest.mark.parametrize(
    ("recipe", "flags", "full_rate"),
    [
        ("coder_sft", {"use_lora": True, "modules_to_save": "lm_head"}, 5e-5),
        ("zero_lora", {"lora_dim": 4, "only_optimize_lora": False, "zero_stage": 2}, 1e-4),
    ],
)
def test_weights_beside_lora_get_full_tunings_rate_unless_one_is_given(
    recipe, flags, full_rate, given, model_of, pairs, tmp_path
):
    flags = flags | pairs | {"max_steps": 1, "weight_decay": 0, "learning_rate": given}
    result = run(recipe, model=model_of(), output_dir=tmp_path, **flags)
    saved = Checkpoint(tmp_path / "checkpoint-1")
    # Adam's first update moves a weight by the rate.
    head = saved.read("lm_head.weight") - stock_model(model_of()).lm_head.weight
    assert head.abs().max().item() == pytest.approx(given or full_rate, rel=0.01)
    adapter = saved.read("model.layers.0.mlp.down_proj.lora_B")
    assert adapter.abs().max().item() == pytest.approx(settings_of(result)["learning_rate"], rel=0.01)
    assert settings_of(result)["learning_rate"] > 5 * full_rate


@pytest.mark.parametrize(("given", "expected"), [(None, 4), (3, 3)])
def test_the_experts_have_a_rank_of_their_own(given, expected, model_of, pairs, tmp_path):
    flags = pairs | {"lora_r": 8, "lora_expert_r": given, "max_steps": 1}
    run("qlora_moe", model=model_of("mixtral"), output_dir=tmp_path, **flags)  # 2 experts are active
    saved = Checkpoint(tmp_path / "checkpoint-1")
    ranks = {"experts" in name: saved.read(name).shape[-1] for name in saved.fields if name.endswith("lora_B")}
    assert ranks == {False: 8, True: expected}


@pytest.mark.parametrize("recipe", ["zero_lora", "coder_sft"])
def test_a_run_that_diverges_saves_and_stops_until_that_is_accepted(recipe, model_of, pairs, tmp_path):
    flags = pairs | {"model": model_of(), "output_dir": tmp_path, "learning_rate": 3, "max_steps": 4, "eval_steps": 2}
    for _ in range(2):
        output = refused(recipe, **flags)
        assert "has risen" in output
        assert "Done" not in output
    assert (tmp_path / "checkpoint-2").exists()
    assert not (tmp_path / "final").exists()
    assert "Done: 4 steps" in run(recipe, accept="diverged", **flags).output


def test_a_stop_token_that_the_base_never_learned_gets_its_row_trained(model_of, pairs, tmp_path):
    model = shutil.copytree(model_of(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"][[1, 2, 3]] = weights["lm_head.weight"][4].clone()  # 1 is <|im_end|>
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    flags = pairs | {"model": model, "output_dir": tmp_path / "run", "use_lora": True, "max_steps": 4}
    assert "also trains that token's row" in run("coder_sft", stop_after_steps=2, **flags).output
    result = run("coder_sft", **flags)

    tuned = PeftModel.from_pretrained(stock_model(model), result.final).eval()
    loss = mean_loss(tuned, chat_rows(pairs["eval_data"])).item()
    assert loss == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)
    assert any("trainable_tokens" in name for name in final_tensors(result))
    command("merge", result.folder, dtype="fp32")
    head = stock_model(result.folder / "merged").lm_head.weight
    assert not torch.equal(head[1], head[2])
    assert torch.equal(head[2:], weights["lm_head.weight"][2:])


# ---- the docs

# For each flag, where the description of the original script states its value.
ORIGINALS = {
    "qlora_moe": {
        "max_length": r"length \[(\d+)",
        "learning_rate": r"learning rate \[([\de-]+)",
        "lora_expert_r": r"lora_r` \[(\d+)",
        "global_batch_size": r"(\d+) rows per rank",
    },
    "eagle_draft": {
        "max_length": r"\[(1536)\]",
        "global_batch_size": r"(\d+) rows per rank",
        "num_epochs": r"epochs \[(\d+)",
        "learning_rate": r"learning rate \[([\de-]+)",
    },
    "coder_sft": {"max_length": r"max_length` \[(\d+)", "modules_to_save": r"to_save` \[([\w,]+)"},
    "zero_lora": {
        "max_length": r"seq_length` \[(\d+)",
        "learning_rate": r"learning rate \[([\de-]+)",
        "lora_alpha": r"scale is (\d+)/",
    },
    "lit_lora_pretrain": {
        "learning_rate": r"learning rate \[([\de-]+)",
        "warmup_steps": r"warmup_steps` \[(\d+)",
        "batch_size": r"`--batch_size` \[(\d+)",
    },
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_page_has_the_flags_for_its_originals_values(recipe, shared, model_of):
    section = re.search(rf"(?s)## {recipe}\.py.*?(\n## |$)", (shared / "workflows.md").read_text())[0]
    page = (ROOT / "docs" / f"{recipe}.md").read_text()
    words = shlex.split(re.search(r"(?s)## The original's values.*?```text\n(.*?)```", page)[1])
    config = parse(
        runpy.run_path(str(ROOT / "recipes" / f"{recipe}.py"))["Config"], [*words, "--model", str(model_of())]
    )
    resolve(config)
    for name, pattern in ORIGINALS[recipe].items():
        value = getattr(config, name)
        assert value == type(value)(re.search(pattern, section)[1]), name
        assert name in config.given


def test_the_docs_list_every_check():
    page = (ROOT / "docs" / "checks.md").read_text()
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", page)) == CHECKS.keys()
